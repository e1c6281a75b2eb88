"""Differential privacy, and the hiding of small counts."""
