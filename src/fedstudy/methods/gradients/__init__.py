"""Fits a penalised regression where no sums of products may leave, or where they would be too many."""
