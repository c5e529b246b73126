"""Read-only analyses of kernels."""
