"""Prepares and augments pictures and scans."""
