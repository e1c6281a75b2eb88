"""Commands, progress bars and error display."""
