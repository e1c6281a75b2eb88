"""Figures by round, for the training curves."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from fedstudy.arrays import Mask, State
from fedstudy.federation.failure import SiteError
from fedstudy.problems import RunError


def extended(history: State, figures: State, active: Mask) -> State:
    """[round, trial] arrays with one more round. A trial that had stopped gets NaN."""
    latest = {name: np.where(active, values, np.nan)[None] for name, values in figures.items()}
    return {name: np.concatenate([history[name], row]) if history else row for name, row in latest.items()}


def part_of(figure: str) -> str:
    return figure.partition("/")[0]


def of_parts(figures: State, parts: Collection[str]) -> State:
    """With NaN in place of the other parts' figures."""
    return {name: own if part_of(name) in parts else np.full(own.shape, np.nan) for name, own in figures.items()}


@contextmanager
def during(arm: str, round_number: int) -> Iterator[None]:
    """Says where in the study a site failed."""
    try:
        yield
    except SiteError as error:
        if error.code == "lost":  # which the run mends by itself
            raise
        raise RunError(f"Arm {arm}, round {round_number}: {error} The model from before that round is kept.") from error
