"""What the two groups are compared by, for each kind of outcome."""
