"""Matches controls to cases in compiled code. Import it late, since Numba is slow to load."""
