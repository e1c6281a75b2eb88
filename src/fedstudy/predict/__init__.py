"""Saves models, and uses them on new patients."""
