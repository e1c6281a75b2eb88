"""Figures by round, for the training curves."""

from collections.abc import Collection

import numpy as np

from fedstudy.arrays import Mask, State


def extended(history: State, figures: State, active: Mask) -> State:
    """Adds one round to arrays [round, trial]. A trial that had stopped gets NaN."""
    latest = {name: np.where(active, values, np.nan)[None] for name, values in figures.items()}
    return {name: np.concatenate([history[name], row]) if history else row for name, row in latest.items()}


def part_of(figure: str) -> str:
    return figure.partition("/")[0]


def of_parts(figures: State, parts: Collection[str]) -> State:
    """Puts NaN in place of the other parts' figures."""
    return {name: own if part_of(name) in parts else np.full(own.shape, np.nan) for name, own in figures.items()}
