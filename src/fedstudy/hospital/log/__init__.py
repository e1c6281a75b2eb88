"""The audit log, and the ways to read it."""
