"""A reader turns one kind of source into records."""
