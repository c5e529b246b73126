"""Runs compiled programs: on a GPU, or in the TTIR interpreter."""
