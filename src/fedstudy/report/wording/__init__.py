"""The words and choices that depend on what a study predicts."""
