"""Makes PyTorch trace what eager does."""
