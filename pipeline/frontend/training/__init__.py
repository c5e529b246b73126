"""Splits a joint graph into its forward and its backward."""
