"""Builds the `arith` code of ops, indices and masks."""
