"""The regressions that differ only in their likelihood."""
