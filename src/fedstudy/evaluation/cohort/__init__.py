"""Describes each site's patients, under disclosure control."""
