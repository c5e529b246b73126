"""Program files. docs/deployment.md describes each format, which every release must read."""
