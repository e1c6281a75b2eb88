"""The penalties on a regression's likelihood, and the choice of their size."""
