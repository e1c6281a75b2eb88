"""What a run finds, and the folder that holds it."""
