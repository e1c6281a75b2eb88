"""Outcomes that are a number or a count."""
