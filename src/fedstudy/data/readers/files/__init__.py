"""The file formats in which hospitals keep tables."""
