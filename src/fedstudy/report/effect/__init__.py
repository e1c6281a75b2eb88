"""The report of a treatment's effect."""
