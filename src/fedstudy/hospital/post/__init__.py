"""What passes between a hub and a site outside a run: proposals, decisions and results."""
