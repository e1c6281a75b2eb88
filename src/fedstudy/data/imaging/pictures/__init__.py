"""Decodes 2D pictures."""
