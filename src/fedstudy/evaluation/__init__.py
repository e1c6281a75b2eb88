"""Scores predictors, and compares arms."""
