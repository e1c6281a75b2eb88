"""Writes study files for people to edit: init and demo."""
