"""Starts a network's head from the exact fit on its own embeddings: linear probing (Kumar et al. 2022)."""
