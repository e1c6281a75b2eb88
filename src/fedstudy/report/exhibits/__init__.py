"""The numbered tables and figures of a paper. None grows with the number of sites."""
