"""Splines and interactions for every regression, with their joint tests and effect curves."""
