"""The arithmetic of networks for tables, which Numba compiles on first use."""
