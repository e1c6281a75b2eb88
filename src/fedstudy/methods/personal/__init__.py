"""Methods that train together, and leave each site a model of its own."""
