"""Checks with z3 that what a pass made of a kernel means what the kernel meant.

The checker reads the IR for itself. What it takes from the compiler's analyses is only ever a hint
of where to look: a wrong hint fails a proof, and cannot make one.
"""
