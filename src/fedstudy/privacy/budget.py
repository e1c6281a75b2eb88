"""[privacy] dp, and the noise that it asks of a site. Opacus, and so torch, is imported only to work that out."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, NamedTuple, Protocol, Self

from pydantic import Field, model_validator

from fedstudy.settings import Settings

_HIGHEST_ORDER = 63  # of Opacus's Renyi accountant
_SLACK = 0.02  # twice the tolerance of its search


class Schedule(Protocol):
    """The training settings that decide how much noise is needed."""

    @property
    def batch_size(self) -> int: ...

    @property
    def epochs(self) -> int: ...


class Mechanism(NamedTuple):
    """DP-SGD as one site runs it for one model. `steps` is the most that it takes."""

    noise_multiplier: float
    sample_rate: float
    steps: int


class DifferentialPrivacy(Settings):
    """For each patient, with all their records, in each trained model."""

    epsilon: Annotated[float, Field(gt=0, le=1_000)] = 8.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        # What the accountant reports for endless noise.
        floor = math.log1p(-1 / _HIGHEST_ORDER) - math.log(self.delta * _HIGHEST_ORDER) / (_HIGHEST_ORDER - 1)
        least = math.ceil(100 * (max(floor, 0) + _SLACK)) / 100
        if self.epsilon < least:
            raise ValueError(f"The accountant cannot show so small an epsilon at this delta. Give at least {least:g}.")
        return self

    def mechanism(self, patients: int, training: Schedule) -> Mechanism:
        """For a site with so many training patients. No method gives a site more than `training.epochs`."""
        steps = steps_per_epoch(patients, training)
        return _calibrated(self.epsilon, self.delta, 1 / steps, steps * training.epochs)

    def spent(self, mechanisms: Iterable[Mechanism]) -> float:
        """The epsilon, at `delta`, of all these together."""
        times = sorted(Counter(mechanisms).items())
        return _epsilon(tuple(one._replace(steps=one.steps * count) for one, count in times), self.delta)


def steps_per_epoch(patients: int, training: Schedule) -> int:
    """Each takes a patient with one over this probability, as Opacus's own loader does."""
    return -(-patients // training.batch_size)


@lru_cache(maxsize=4_096)
def _calibrated(epsilon: float, delta: float, sample_rate: float, steps: int) -> Mechanism:
    with using_opacus():
        from opacus.accountants.utils import get_noise_multiplier

        noise = get_noise_multiplier(
            target_epsilon=epsilon, target_delta=delta, sample_rate=sample_rate, steps=steps, accountant="rdp"
        )
    return Mechanism(float(noise), sample_rate, steps)


@lru_cache(maxsize=4_096)
def _epsilon(history: tuple[Mechanism, ...], delta: float) -> float:
    with using_opacus():
        from opacus.accountants import RDPAccountant

        accountant = RDPAccountant()
        accountant.history = list(history)
        return float(accountant.get_epsilon(delta))


@contextmanager
def using_opacus() -> Iterator[None]:
    """Without its side effects: an import that sets up the program's logging, and warnings that no user can act on."""
    handlers = list(logging.root.handlers)
    try:
        with warnings.catch_warnings():
            # The bound still holds. It is only looser than another order would give.
            warnings.filterwarnings("ignore", "Optimal order is the")
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            yield
    finally:
        for added in [handler for handler in logging.root.handlers if handler not in handlers]:
            logging.root.removeHandler(added)
