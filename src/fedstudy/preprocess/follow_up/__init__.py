"""Times to an event: the common grid, sums over risk sets, and baseline hazards."""
