"""Turns a results folder into one page and its figures."""
