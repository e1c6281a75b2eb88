"""Reads a site's records, and splits them."""
