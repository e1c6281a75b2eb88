"""Preprocessing that is fitted from sums over training rows."""
