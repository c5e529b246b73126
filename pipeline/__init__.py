"""A compiler for PyTorch programs: MLIR from the graph down to Triton IR."""
