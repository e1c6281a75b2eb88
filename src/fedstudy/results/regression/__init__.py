"""The result tables of regressions and of a treatment's effect."""
