"""A hospital's console."""
