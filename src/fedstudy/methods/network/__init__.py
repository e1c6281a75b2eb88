"""Methods that train a network in rounds."""
