"""How well a site can be told from its images."""
