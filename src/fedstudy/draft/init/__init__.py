"""`fedstudy init` drafts a study from the data alone."""
