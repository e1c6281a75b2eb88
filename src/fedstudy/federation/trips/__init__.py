"""Lets independent work share its round trips to real sites."""
