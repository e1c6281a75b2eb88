"""`fedstudy demo` writes a study with its data."""
