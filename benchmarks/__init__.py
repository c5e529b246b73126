"""Benchmarks against eager PyTorch and TorchInductor: `benchmarks.kernels`, `benchmarks.sweep`."""
