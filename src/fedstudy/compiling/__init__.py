"""Numba, with a cache that loads quickly, and the vector instructions that compiled code may use."""
