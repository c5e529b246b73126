"""Keeps whole compiled graphs on disk."""
