"""Checks a study against its data before anything is trained."""
