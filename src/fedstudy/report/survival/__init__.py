"""The sections that only a study of the time to an event has."""
