"""Which patients limit what can be learnt of an outcome, and what to call them in a notice."""

from collections.abc import Sequence

import numpy as np

from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import listing


def limiting(outcome: Outcome, counts: Sequence[int]) -> int:
    """Returns the stratum whose size says how much can be learnt, given each one's count."""
    if outcome.kind == "class":
        return int(np.flatnonzero(np.equal(counts, min(counts)))[-1])
    # Ordered classes share their slopes, so a rare one costs little. The best cut has this many on its smaller side.
    return int(np.argsort(counts, kind="stable")[-2]) if outcome.kind == "ordinal" else len(counts) - 1


def needed(outcome: Outcome, holds: Sequence[bool]) -> list[int]:
    """Returns the strata that are lacking, and without which a model can be neither trained nor tested."""
    if outcome.kind == "class" or (outcome.kind == "ordinal" and sum(holds) < 2):
        return [at for at, held in enumerate(holds) if not held]
    return [] if holds[-1] or outcome.kind == "ordinal" else [len(holds) - 1]


def of_strata(outcome: Outcome, strata: Sequence[int]) -> str:
    """Returns the words, with a space before them, that follow "patients" or "records"."""
    if outcome.kind == "survival":
        return " with the event"
    names = listing([f'"{outcome.strata[at]}"' for at in strata], last="or")
    return f" of class {names}" if len(outcome.strata) > 1 else ""
