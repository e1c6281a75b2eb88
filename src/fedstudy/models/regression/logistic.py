"""Logistic regression, which is with the other families."""

from fedstudy.models.regression.families.logistic import Logistic

__all__ = ["Logistic"]
