"""The method `meta`: each site fits alone, and the estimates are pooled."""
