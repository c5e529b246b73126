"""What a pass is, and how passes run."""
