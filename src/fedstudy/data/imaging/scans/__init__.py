"""Decodes 3D scans and their masks."""
