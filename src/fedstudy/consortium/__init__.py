"""The hub's side of working together: proposals, the sites' states, the queue of runs, and results that go back."""
