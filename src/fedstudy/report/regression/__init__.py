"""The sections that show a regression: its coefficients, and the analyses that are built on it."""
