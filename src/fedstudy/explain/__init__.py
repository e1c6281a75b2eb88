"""Explains trained models."""
