"""An example plug-in for fedstudy. pyproject.toml lists its parts as entry points."""
