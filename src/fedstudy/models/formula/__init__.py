"""A model that was made elsewhere, and is known by its printed formula or by a column of its risks."""
