"""Frozen networks, which turn each image into a row of features for the models for tables."""
