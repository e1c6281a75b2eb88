"""The sections that describe a study's patients and their data."""
