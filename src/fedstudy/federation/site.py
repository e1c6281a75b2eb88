"""The owner of patient data. Bytes come in, bytes go out, and nothing else crosses."""

import hmac
import json
import traceback
from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from fedstudy.codes import code
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.cohort.splits import Splitting, Trial
from fedstudy.data.records import Part, Rows
from fedstudy.data.schema import Schema
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.failure import Failure, RefusedError
from fedstudy.federation.limits import Limits
from fedstudy.federation.memory import Memory as Memory
from fedstudy.federation.secure_sum import Greet, Mask, Masker
from fedstudy.federation.store import Store
from fedstudy.federation.task import NotFiniteError, Sums, Task
from fedstudy.federation.wire import Message, WireError, decode, encode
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
class Terms:
    """A site's own copy of the study. A task names an arm, so it cannot bring settings of its own."""

    schema: Schema
    seed: int
    arms: Mapping[str, Settings]
    tasks: Collection[type[Task[Any]]]
    admit: Callable[["Site", Task[Any]], None]  # raises RefusedError
    sites: Collection[str]
    fewest: Callable[["Site", Task[Any]], int] | None  # sites in a task's total, if sums leave only masked
    pictures: Path  # under which a site writes its galleries. No reply ever holds one
    limits: Limits = field(default_factory=Limits)
    secret: bytes = b""  # of a real site. Without it, simulated noise repeats from the seed
    rehearsal: bool = False  # a simulated site keeps a real one's limits, and its sums count as masked


@dataclass
class Receipt:
    """What a request turned out to be, for the audit log."""

    task: str = ""
    arm: str = ""
    release: str = ""
    masked: bool = False
    held: str = ""  # in plain words


class Site:
    def __init__(
        self, name: str, site_data: SiteData, terms: Terms, store: Store, masker: Masker | None = None
    ) -> None:
        self.name, self.schema, self.seed, self.store = name, terms.schema, terms.seed, store
        self.place = site_data.place  # among the training sites
        self.splitting = site_data.splitting
        self.limits, self.pictures = terms.limits, terms.pictures / folder_name(name)
        self.rehearses, self.is_real = terms.rehearsal, bool(terms.secret)
        self._site_data, self._terms, self._masker = site_data, terms, masker or Masker()
        self.remember = Memory().remember

    @property
    def cohort(self) -> Cohort:
        return self._site_data.cohort

    def rows(self, trial: Trial, part: Part) -> Rows:
        # Every long task asks for rows trial by trial.
        stop_if_cancelled()
        return self._site_data.rows(trial, part)

    def seed_of(self, place: int | None) -> int:
        """The study's seed with a site's salt. Only the pool holds other sites' rows."""
        return self._site_data.seed_of(place)

    def rng(self, trial: Trial, *purpose: object) -> np.random.Generator:
        return generator(self.seed_of(self.place), trial.draw, code(self.name), *purpose)

    def noise_key(self, *purpose: object) -> bytes:
        """32 bytes that a repeated task gets again, and that the hub cannot work out for a real site."""
        return hmac.digest(self._terms.secret, json.dumps([self.seed, code(self.name), *purpose]).encode(), "sha256")

    def arm(self, name: str, kind: type[T]) -> T:
        """An arm's settings, as the kind that the asking layer knows."""
        arm = self._terms.arms[name]
        if not isinstance(arm, kind):
            raise TypeError(f"Arm {name} is no {kind.__name__}")
        return arm

    def with_arm(self, name: str, arm: Settings) -> "Site":
        """The same site, store and memory, for the tasks that one task runs in its turn."""
        other = copy(self)
        other._terms = replace(self._terms, arms={**self._terms.arms, name: arm})
        return other

    def handle(self, request: bytes) -> bytes:
        try:
            return encode(self.answer(request, Receipt()))
        except Exception as error:
            self.store.folder.mkdir(parents=True, exist_ok=True)
            with (self.store.folder / "errors.log").open("a", encoding="utf-8") as log:
                traceback.print_exc(file=log)
            return encode(failure_of(error))

    def answer(self, request: bytes, receipt: Receipt) -> Message:
        """What it raises must not leave the site."""
        terms = self._terms
        accepted: list[type[Message]] = [*terms.tasks, Greet, Mask] if terms.fewest else [*terms.tasks]
        message = decode(request, accepted)
        receipt.task = type(message).__name__
        if isinstance(message, Greet):
            return self._masker.greet()
        task = decode(message.task.tobytes(), terms.tasks) if isinstance(message, Mask) else message
        assert isinstance(task, Task)
        arm = getattr(task, "arm", "")
        receipt.task, receipt.arm = type(task).__name__, arm if arm in terms.arms else ""
        receipt.masked = isinstance(message, Mask)
        receipt.release = task.release if receipt.masked else task.unmasked
        terms.admit(self, task)
        fewest = terms.fewest(self, task) if terms.fewest and receipt.release == "sum" else 0
        if isinstance(message, Mask) and fewest:
            self._masker.admit(self.name, message, terms.sites, fewest)
        elif receipt.masked or fewest > 1:
            raise RefusedError("unmasked")
        reply: Message = task.run(self) if receipt.masked else task.in_clear(self)
        receipt.held = task.held(reply)
        # Checked before it leaves, so that one bad part cannot spoil a total.
        if isinstance(reply, Sums) and not reply.finite():
            raise NotFiniteError
        if isinstance(message, Mask):
            assert isinstance(reply, Sums)
            return self._masker.mask(self.name, message, reply.arrays, task.limbs)
        return reply


def failure_of(error: Exception) -> Failure:
    if isinstance(error, RefusedError):
        return error.failure
    if isinstance(error, NotFiniteError):
        return Failure(code="not-finite")
    return Failure(code="unknown-task" if isinstance(error, WireError) else "error")
