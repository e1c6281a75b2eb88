"""Cox's sums where all sites have one baseline, on the common grid of times.

A step of Newton's method takes two totals. The first is of the relative hazards in each risk set and among its events.
It goes back to the sites, which can then sum their part of the gradient and of the second moments over all steps.

The Hessian also needs the risk sets' means of the columns. By step, those would show the record of anyone who is the
only one in their group with some level. So the sites turn them by a secret rotation before they are added.
"""

import hashlib
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np

from fedstudy.arrays import Array, Floats, State
from fedstudy.cores import cached_property
from fedstudy.federation.state import TypedState
from fedstudy.models.regression.derivatives import Derivatives, Point, summed
from fedstudy.models.summed import TrainingRows
from fedstudy.models.survival.common_secret import KEY_BYTES, LEAST_ROWS, KeyHolder, Keys, Rotation
from fedstudy.models.survival.partial_likelihood import Stratum, Ties, information, step_sums
from fedstudy.models.survival.proportional_hazards import TrendSums
from fedstudy.preprocess.follow_up.baseline_hazard import TimeScale
from fedstudy.preprocess.follow_up.group_spread import moved_by_site
from fedstudy.preprocess.follow_up.risk_sets import RiskSets
from fedstudy.preprocess.follow_up.time_grid import TimeGrid

_FEW_STEPS = 5
_LEAST_LINEAR, _MOST_LINEAR = -50.0, 40.0  # beyond these, a sum would not fit in a masked number


class Stage(IntEnum):
    """What the next total is of."""

    KEYS = 0
    SECRET = 1
    RISK_SETS = 2
    DERIVATIVES = 3
    SCORES = 4  # once, after the fit, if errors are robust


@dataclass(frozen=True)
class Exchange(TypedState):
    """What the sites are sent from earlier totals."""

    stage: Array
    public_keys: Keys
    sealed_keys: Keys
    step_totals: Floats  # [cause, as `step_sums` gives them, step]
    turned_means: Floats  # [cause, row, column]. They are zeros, except for the scores

    @classmethod
    def start(cls, grid: TimeGrid, sites: int, causes: int, width: int) -> Self:
        keys, steps = np.zeros((sites, KEY_BYTES), dtype=np.uint8), grid.group_ends.shape[1]
        means = np.zeros((causes, max(2 * steps, LEAST_ROWS), width))
        return cls(np.array(int(Stage.KEYS)), keys, keys, np.zeros((causes, 4, steps)), means)

    def at(self, stage: Stage) -> Self:
        return replace(self, stage=np.array(int(stage)))

    def prepared(self, sums: State) -> Self:
        """Takes in the total of a stage that comes before the derivatives."""
        match Stage(int(self.stage)):
            case Stage.KEYS:
                return replace(self, public_keys=sums["public_keys"].astype(np.uint8)).at(Stage.SECRET)
            case Stage.SECRET:
                return replace(self, sealed_keys=sums["sealed_keys"].astype(np.uint8)).at(Stage.RISK_SETS)
        return replace(self, step_totals=sums["step_totals"]).at(Stage.DERIVATIVES)


def grid_remarks(grids: TimeGrid) -> list[str]:
    """Says where the rules have made a batch's grids much coarser than the times, or have left patients out."""
    remarks, instead = [], 'With baseline = "by-site", the fit uses every patient\'s exact time.'
    if min(grid.groups(grid.kinds - 2).shape[1] for grid in grids.trials()) < _FEW_STEPS:
        remarks.append(
            f"The events fall in under {_FEW_STEPS} steps of the shared grid, and tie within each. {instead}"
        )
    if (least := grids.least_in_kind.max()) > 1:
        remarks.append(
            f"A site with under {least} patients who are censored, enter late or have one kind of event leaves them "
            f"out of the shared baseline's fit, where their sums could be worked out. {instead}"
        )
    return remarks


def risk_set_loss(step_totals: Floats, efron: bool) -> float:
    return sum(Ties.of(own, efron).loss for own in step_totals)


def whole_derivatives(sums: State, loss: float, scored: bool) -> Derivatives:
    """Completes the total of `Shared.derivatives`. Until the scores are summed, the Hessian stands in for them."""
    own, (causes, _, width) = Derivatives.of(sums), sums["means"].shape
    products = np.zeros((causes, width, causes, width))
    for cause, means in enumerate(sums["means"]):
        products[cause, :, cause] = means.T @ means
    hessian = information(own.hessian, products.reshape(own.hessian.shape))
    gradient, meat = own.gradient * (np.diag(hessian) > 0), sums["meat"] if scored else hessian
    return replace(own, loss=np.array(own.loss + loss), gradient=gradient, hessian=hessian, meat=meat)


def whole_trends(sums: State) -> TrendSums:
    """Completes the total of `Shared.trends`."""
    own = TrendSums.of(sums)
    pairs = zip(own.trend_information, sums["means"], sums["trend_means"], strict=True)
    held = [list(map(information, squares, (a.T @ a, a.T @ b, b.T @ b))) for squares, a, b in pairs]
    return replace(own, trend_information=np.array(held))


@dataclass(frozen=True)
class Shared:
    """One site's rows, or the pool's, at one point. The columns of all sites have one origin."""

    point: Point
    columns: Floats
    rows: TrainingRows
    efron: bool
    grid: TimeGrid
    exchange: Exchange
    offsets: Floats  # [row]: added to the linear predictors

    def preparation(self) -> State:
        """Returns the site's part in a stage that comes before the derivatives."""
        keys, holder = self.exchange.public_keys, self._holder
        match Stage(int(self.exchange.stage)):
            case Stage.KEYS:
                return {"public_keys": holder.offered(len(keys)) if holder else 0 * keys}
            case Stage.SECRET:
                return {"sealed_keys": holder.sealed(keys) if holder else 0 * keys}
        sums = {"step_totals": self._step_sums(self._shown_weights)}
        return sums if self.point.passes else sums | {"first_totals": self._step_sums(self._weights)}

    def derivatives(self) -> State:
        """Returns `Derivatives` without the risk sets' part of the loss and of the Hessian, and the turned means."""
        (causes, width), scores = self.point.parameters.shape, None
        squares = np.zeros((causes, width, causes, width))
        for cause, stratum in enumerate(self._strata):
            squares[cause, :, cause] = stratum.squares()
        if self.exchange.stage == Stage.SCORES:
            each = zip(self._strata, self._rotations, self.exchange.turned_means, strict=True)
            scores = np.hstack([own.scores(turn.turned_back(means)[: len(own.means)]) for own, turn, means in each])
        gradient = np.concatenate([stratum.gradient() for stratum in self._strata])
        loss = sum(stratum.loss_of_events for stratum in self._strata)
        sums = summed(self.rows, loss, gradient, squares.reshape(len(gradient), len(gradient)), scores).arrays()
        return sums | {"means": self._turned([stratum.means for stratum in self._strata])}

    def trends(self, scale: TimeScale) -> State:
        sums, means = TrendSums.none(*self.point.parameters.shape), []
        for cause, stratum in enumerate(self._strata):
            trend = scale.at(cause, self.grid.groups(cause + 1)[1])
            sums.trend_scores[cause] = stratum.gradient(), stratum.gradient(trend)
            sums.trend_information[cause] = [stratum.squares(trend**power) for power in range(3)]
            means.append(stratum.means * trend[stratum.ties.steps_of_means, None])
        plain = self._turned([stratum.means for stratum in self._strata])
        return sums.arrays() | {"means": plain, "trend_means": self._turned(means)}

    def _step_sums(self, weights: Floats) -> Floats:
        sums = np.zeros_like(self.exchange.step_totals)
        for own, sets, linear in zip(sums, self._sets, self._linear, strict=True):
            own[:, : sets.steps] = step_sums(sets, weights, weights * np.exp(linear))
        return sums

    def _turned(self, means: list[Floats]) -> Floats:
        return np.stack([rotation.turned(own) for rotation, own in zip(self._rotations, means, strict=True)])

    @cached_property
    def _rotations(self) -> list[Rotation]:
        """Each cause has its own in each pass. A site with no rows has only zeros to turn."""
        exchange, (causes, rows, _) = self.exchange, self.exchange.turned_means.shape
        secret = self._holder.opened(exchange.public_keys, exchange.sealed_keys) if self._holder else b""
        totals = hashlib.sha256(exchange.step_totals.tobytes()).hexdigest()
        return [Rotation(secret, f"{self.point.passes} {cause} {totals}", rows) for cause in range(causes)]

    @cached_property
    def _holder(self) -> KeyHolder | None:
        if not len(self.columns):
            return None
        return KeyHolder(int(self.rows.sites[0]), hashlib.sha256(self.rows.secret_weights().tobytes()).digest())

    @cached_property
    def _strata(self) -> list[Stratum]:
        weights, each = self._shown_weights, zip(self._sets, self._linear, self.exchange.step_totals, strict=True)
        return [
            Stratum(
                sets, self.columns, weights, own, weights * np.exp(own), Ties.of(totals[:, : sets.steps], self.efron)
            )
            for sets, own, totals in each
        ]

    @cached_property
    def _sets(self) -> list[RiskSets]:
        rows = self.rows
        assert rows.values is not None
        moved = moved_by_site(self.grid, rows.labels, rows.values, rows.patients, rows.sites)
        return self.grid.risk_sets_of(rows.labels, moved)

    @cached_property
    def _linear(self) -> Floats:
        return np.clip(self.point.parameters @ self.columns.T + self.offsets, _LEAST_LINEAR, _MOST_LINEAR)

    @property
    def _weights(self) -> Floats:
        return np.ones(len(self.columns)) if self.rows.weights is None else self.rows.weights

    @property
    def _shown_weights(self) -> Floats:
        return self._weights if self.point.passes else self._weights * self.rows.secret_weights()
