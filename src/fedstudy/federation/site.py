"""What a task may use at a site: its patients, its copy of the study, its random numbers and its store."""

import hmac
import json
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np

from fedstudy.codes import code
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.cohort.splits import Splitting, Trial
from fedstudy.data.memory import Memory
from fedstudy.data.records import Part, Rows
from fedstudy.data.schema import Schema
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.limits import Limits
from fedstudy.federation.store import Store
from fedstudy.files import folder_name
from fedstudy.seeds import generator
from fedstudy.settings import Settings

T = TypeVar("T")


class SiteData(Protocol):
    @property
    def cohort(self) -> Cohort: ...

    @property
    def place(self) -> int | None: ...

    @property
    def splitting(self) -> Splitting: ...

    def rows(self, trial: Trial, part: Part) -> Rows: ...

    def seed_of(self, place: int | None) -> int: ...


@dataclass(frozen=True)
class StudyCopy:
    """A site's own copy of the study. A task only names an arm, so it cannot bring settings of its own."""

    schema: Schema
    seed: int
    arms: Mapping[str, Settings]
    pictures: Path  # the folder under which a site writes its galleries. No reply ever holds one
    limits: Limits = field(default_factory=Limits)
    secret: bytes = b""  # a real site has one. Without it, simulated noise repeats from the seed
    rehearsal: bool = False  # a simulated site keeps a real one's limits, and its sums count as masked
    # Is given each column's values, and says whether exact cross products have never left on any others.
    first_products: Callable[[Mapping[str, bytes]], bool] = lambda columns: True


@dataclass(frozen=True)
class _SomeColumns:
    """A site's rows with only some of their columns. The cohort stays whole."""

    whole: SiteData
    places: list[int]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def rows(self, trial: Trial, part: Part) -> Rows:
        rows = self.whole.rows(trial, part)
        return replace(rows, features=rows.features[:, self.places])


class Site:
    def __init__(self, name: str, site_data: SiteData, terms: StudyCopy, store: Store) -> None:
        self.name, self.schema, self.seed, self.store = name, terms.schema, terms.seed, store
        self.place = site_data.place  # its position among the training sites
        self.splitting = site_data.splitting
        self.limits, self.pictures = terms.limits, terms.pictures / folder_name(name)
        self.rehearses, self.is_real = terms.rehearsal, bool(terms.secret)
        self.first_products = terms.first_products
        self._site_data, self._terms = site_data, terms
        self.remember = Memory().remember

    @property
    def cohort(self) -> Cohort:
        return self._site_data.cohort

    def rows(self, trial: Trial, part: Part) -> Rows:
        # Every long task asks for rows trial by trial.
        stop_if_cancelled()
        return self._site_data.rows(trial, part)

    def seed_of(self, place: int | None) -> int:
        """Returns the study's seed mixed with a site's salt. Only the pool holds other sites' rows."""
        return self._site_data.seed_of(place)

    def rng(self, trial: Trial, *purpose: object) -> np.random.Generator:
        return generator(self.seed_of(self.place), trial.draw, code(self.name), *purpose)

    def noise_key(self, *purpose: object) -> bytes:
        """Returns 32 bytes that a repeated task gets again, and that the hub cannot work out for a real site."""
        return hmac.digest(self._terms.secret, json.dumps([self.seed, code(self.name), *purpose]).encode(), "sha256")

    def arm(self, name: str, kind: type[T]) -> T:
        """Returns an arm's settings, as the class that the caller's layer knows."""
        arm = self._terms.arms[name]
        if not isinstance(arm, kind):
            raise TypeError(f"Arm {name} is no {kind.__name__}")
        return arm

    def seeing(self, schema: Schema) -> "Site":
        """Returns this site as an arm sees it that has only the columns of this schema. It has its own memory."""
        if schema.columns is self.schema.columns:
            return self
        names, key = list(self.schema.columns), tuple(schema.columns)
        other = copy(self)
        other.schema, other.remember = schema, self.remember(f"seeing {key}", None, Memory).remember
        other._site_data = cast(SiteData, _SomeColumns(self._site_data, [names.index(name) for name in key]))
        return other

    def afresh(self) -> Self:
        """Returns this site with a memory of its own, for tasks that take turns with those of another lane."""
        other = copy(self)
        other.remember = Memory().remember
        return other

    def with_arm(self, name: str, arm: Settings) -> "Site":
        """Returns this site with one more arm, for tasks that another task runs. Store and memory are shared."""
        other = copy(self)
        other._terms = replace(self._terms, arms={**self._terms.arms, name: arm})
        return other
