"""The sections that give a study's results."""
