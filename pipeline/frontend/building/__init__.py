"""What the op rules are written with."""
