"""A treatment's effect, by inverse probability weights from a propensity model that is fitted across sites."""
