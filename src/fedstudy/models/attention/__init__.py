"""Pooling a record's images by learnt attention."""
