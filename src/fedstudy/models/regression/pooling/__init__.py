"""Pools a regression's fits on the completed sets of a multiple imputation."""
