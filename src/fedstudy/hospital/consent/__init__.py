"""A site's approval of a study, and the text that it approves."""
