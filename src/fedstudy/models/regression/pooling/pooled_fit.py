"""Makes one fit of those on a trial's completed sets, which then predicts, is saved and is reported as any other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Array, Floats, State, stack
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.coefficients import Quantity
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.pooling.rubin import Pooling
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.fitted import StrataCounts

_IN_ALL = ("converged", "done")  # any other mark holds if it does in one set
_DIRECTIONS = ("basis", "unknown", "penalised_basis")  # eigenvectors have no mean


@dataclass(frozen=True)
class _Spread(TypedState):
    between: Floats  # [parameter, parameter]: the covariance of the sets' estimates
    imputations: Array


def pooled_fit(states: Sequence[State]) -> State:
    """Applies Rubin's rules. Every figure becomes its mean, and the covariance gains the spread between the sets."""
    fits, sets = [Newton.of(state) for state in states], stack(states)
    pooled = {name: _mean(name, array) for name, array in sets.items()}
    weakest = min(range(len(fits)), key=lambda at: fits[at].rank)
    pooled |= {name: states[weakest][name] for name in _DIRECTIONS}
    away = np.array([fit.flat for fit in fits]) - Newton.of(pooled).flat
    between = away.T @ away / max(len(fits) - 1, 1)
    total = pooled["covariance"] + (1 + 1 / len(fits)) * between
    return pooled | {"covariance": total} | _Spread(between, np.array(len(fits))).arrays()


def _mean(name: str, sets: Array) -> Array:
    if (sets == sets[0]).all():
        return np.asarray(sets[0])
    if sets.dtype.kind == "f":
        return np.asarray(sets.mean(axis=0))
    return np.asarray(sets.min(axis=0) if name in _IN_ALL else sets.max(axis=0))


def pooling_of(
    quantities: Sequence[Quantity], total: Floats, df: float, state: State, outcome: Outcome, preprocessing: State
) -> Pooling | None:
    """Returns how these quantities varied over the completed sets, if the fit had several.

    `total` is their covariance, and `df` the model's own degrees of freedom, which may be infinite.
    """
    spread = _Spread.find(state)
    if not spread or spread.imputations == 1 or not quantities:
        return None
    fit = Newton.of(state)
    contrasts = np.array([0 * fit.flat if one.contrast is None else one.contrast for one in quantities])
    # A survival model learns from its events, and cluster-robust errors rest on the patients.
    units = min(float(StrataCounts.of(preprocessing).seen[outcome.guarded].sum()), float(fit.patients))
    complete_df = df if np.isfinite(df) else units - fit.rank
    return Pooling(total, contrasts @ spread.between @ contrasts.T, int(spread.imputations), max(complete_df, 1))
