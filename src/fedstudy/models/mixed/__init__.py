"""Regressions whose sites differ at random: in their intercepts, or in the slopes that `meta` pools."""
