"""One site's training rows as the imputation works on them. The pool has its sites' blocks, so it draws as they do."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, rows_of_each
from fedstudy.cores import cached_property
from fedstudy.data.records import Rows
from fedstudy.preprocess.imputation.outcome_predictors import amounts, cause_count
from fedstudy.preprocess.imputation.predictor_layout import ImputationPlan, PredictorLayout, Units

# Gives the secret random numbers of the site in a place, for a purpose.
Streams = Callable[..., np.random.Generator]

# A larger site is dealt into blocks, since every chain holds its own matrix of them.
_NUMBERS_AT_ONCE, _FEWEST_ROWS = 4_000_000, 1_000


@dataclass(frozen=True)
class Block:
    """Some whole patients of one site."""

    features: Floats  # [row, column], with NaN where a value is to be imputed
    matrix: Floats  # [row, predictor], with zeros there
    ids: Ints  # [row]: its patient, rising
    places: Ints  # [row]: its place among all the rows
    events: Floats  # [row, cause]; only a survival study has any cause
    hazards: Floats  # [row, cause]: the cumulative hazard
    rng: Callable[..., np.random.Generator]  # gives secret random numbers for a purpose

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Mask) -> "Block":
        return replace(self, **{one.name: getattr(self, one.name)[rows] for one in fields(self) if one.name != "rng"})

    @cached_property
    def firsts(self) -> Ints:
        """Each patient's first row."""
        return np.flatnonzero(np.diff(self.ids, prepend=-1))

    @cached_property
    def patients(self) -> Ints:
        """Each row's patient, counted from 0."""
        return np.cumsum(np.diff(self.ids, prepend=-1) > 0) - 1

    @property
    def repeats(self) -> bool:
        """Whether some patient has several rows."""
        return len(self.firsts) < len(self)

    @cached_property
    def gaps(self) -> Mask:
        return np.isnan(self.features)

    def by_patient(self, values: Floats | Mask, axis: int = 0) -> Floats:
        """Adds up each patient's rows."""
        values = np.asarray(values, dtype=np.float64)
        return np.add.reduceat(values, self.firsts, axis=axis) if self.repeats else values

    def count(self, marks: Mask) -> Floats:
        """Counts the patients who have a marked row, in each column of `marks`."""
        return np.asarray((self.by_patient(marks) > 0).sum(axis=0), dtype=np.float64)

    def secret_weights(self, number: int, purpose: object) -> Floats:
        """Returns weights [row] with a mean of 1, for the pass of this number.

        One factor changes with the pass, so that no row cancels between two passes. The other stays, so that the mean
        of many passes does not come near the plain sum.
        """
        lasting = self.rng("lasting weights", purpose).uniform(0.25, 1.75, len(self.firsts))
        passing = self.rng("passing weights", purpose, number).uniform(0.7, 1.3, len(self.firsts))
        return np.asarray((lasting * passing)[self.patients])

    def known_of_patient(self, at: int) -> Floats:
        """Returns for each row a value of the column that is recorded in any row of its patient, or NaN."""
        values = self.features[:, at]
        return np.asarray(np.fmax.reduceat(values, self.firsts)[self.patients]) if self.repeats else values


def blocks(layout: PredictorLayout, state: State, rows: Rows, streams: Streams, chains: int) -> Iterator[Block]:
    """Yields the blocks of one trial's rows. With no rows there is one that is empty, whose sums are zeros.

    Before the plan is made, numbers and the outcome's amounts are in their own units.
    """
    schema, plan = layout.schema, ImputationPlan.find(state)
    units = Units.find(state) or Units(state["fill"], np.ones(len(layout.columns)))
    each: list[tuple[int | None, Ints]] = [*rows_of_each(rows.sites)] or [(None, rows.sites)]
    for place, places in each:
        own = rows.take(places)
        outcome = amounts(schema.outcome, state, own)
        hazards = outcome[:, : cause_count(schema.outcome)]
        events = np.eye(len(schema.outcome.strata))[own.labels, 1 : 1 + hazards.shape[1]]
        if plan:
            outcome = (outcome - plan.amount_means) / np.where(plan.amount_units > 0, plan.amount_units, np.inf)
        matrix, key = layout.matrix(units.inputs(schema, own.features), own.labels, outcome), _digest(plan, own)
        whole = Block(own.features, matrix, own.patients, places, events, hazards, streams)
        count = 1 + len(own) // max(_NUMBERS_AT_ONCE // (chains * layout.width), 2 * _FEWEST_ROWS)
        for at in range(count):
            yield replace(whole.take(whole.patients % count == at), rng=partial(streams, place, key, at))


def _digest(plan: ImputationPlan | None, rows: Rows) -> str:
    """Returns a key that changes with the rows here and, once there is a plan, with those at any other site.

    So no site's draws and weights cancel when one run's total is taken from another's.
    """
    digest = hashlib.sha256(str(plan and int(plan.joint_seed)).encode())
    for array in (rows.features, rows.labels, np.zeros(0) if rows.values is None else rows.values):
        digest.update(np.nan_to_num(array.astype(np.float64), nan=np.pi).tobytes())
    return digest.hexdigest()
