"""The MLIR dialects: `graph` and `host` around kernels, `kern` and `tt` inside them."""
