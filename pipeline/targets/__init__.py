"""GPU descriptions, Triton's compile step and the cache."""
