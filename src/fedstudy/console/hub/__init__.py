"""The coordinator's console. Without a hub, it drafts, checks and simulates."""
