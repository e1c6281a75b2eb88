"""Tests models where the rows are."""
