"""The outcome that is a time to an event."""
