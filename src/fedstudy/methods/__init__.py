"""The ways a consortium can train, one to a file."""
