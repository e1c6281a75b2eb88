"""Writes study and source files for people to edit: init, harmonise and demo."""
