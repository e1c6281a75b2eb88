"""The sections that look at the test predictions: curves, thresholds, confusion matrices and pictures."""
