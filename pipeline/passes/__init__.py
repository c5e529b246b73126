"""The passes, one to each file or folder. `order` has their order, and `registry` their names."""
