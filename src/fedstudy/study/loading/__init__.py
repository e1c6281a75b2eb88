"""Reads a study file and checks it."""
