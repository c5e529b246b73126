"""Program files. docs/deployment.md describes format 1, which every release must go on reading."""
