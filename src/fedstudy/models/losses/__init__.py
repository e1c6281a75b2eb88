"""What networks and trees minimise, for each kind of outcome."""
