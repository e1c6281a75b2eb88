"""The fitted steps for tables."""
