"""All that depends on what a study predicts."""
