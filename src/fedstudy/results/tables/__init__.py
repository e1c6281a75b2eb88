"""The tables of a results folder."""
