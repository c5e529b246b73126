"""The way in from PyTorch: the `torch.compile` backend, export, and the import of FX graphs."""
