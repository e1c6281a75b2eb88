"""A variant's work in pieces, and the processes that do them side by side in a simulation."""
