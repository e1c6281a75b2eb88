"""The owner of patient data. Bytes come in, bytes go out, and nothing else crosses."""

import hmac
import json
import traceback
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from fedstudy.data.codes import code
from fedstudy.data.cohort import Cohort
from fedstudy.data.records import Part, Rows
from fedstudy.data.schema import Schema
from fedstudy.data.splits import Trial
from fedstudy.federation.store import Store
from fedstudy.federation.task import Failure, NotFiniteError, Sums, Task
from fedstudy.federation.wire import Message, WireError, decode, encode
from fedstudy.seeds import generator
from fedstudy.settings import Settings

T = TypeVar("T")


class Holdings(Protocol):
    @property
    def cohort(self) -> Cohort: ...

    @property
    def place(self) -> int | None: ...

    def rows(self, trial: Trial, part: Part) -> Rows: ...


@dataclass(frozen=True)
class Terms:
    """A site's own copy of the study. A task names an arm, so it cannot bring settings of its own."""

    schema: Schema
    seed: int
    arms: Mapping[str, Settings]
    tasks: Collection[type[Task[Any]]]
    secret: bytes = b""  # of a real site. Without it, simulated noise repeats from the seed


class Site:
    def __init__(self, name: str, holdings: Holdings, terms: Terms, store: Store) -> None:
        self.name, self.schema, self.seed, self.store = name, terms.schema, terms.seed, store
        self.place = holdings.place  # among the training sites
        self._holdings, self._terms = holdings, terms
        self._remembered: dict[str, tuple[Hashable, object]] = {}

    @property
    def cohort(self) -> Cohort:
        return self._holdings.cohort

    def rows(self, trial: Trial, part: Part) -> Rows:
        return self._holdings.rows(trial, part)

    def rng(self, trial: Trial, *purpose: object) -> np.random.Generator:
        return generator(self.seed, trial.draw, code(self.name), *purpose)

    def noise_key(self, *purpose: object) -> bytes:
        """32 bytes that a repeated task gets again, and that the hub cannot work out for a real site."""
        return hmac.digest(self._terms.secret, json.dumps([self.seed, code(self.name), *purpose]).encode(), "sha256")

    def arm(self, name: str, kind: type[T]) -> T:
        """An arm's settings, as the kind that the asking layer knows."""
        arm = self._terms.arms[name]
        if not isinstance(arm, kind):
            raise TypeError(f"Arm {name} is no {kind.__name__}")
        return arm

    def remember(self, slot: str, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` gives, kept until the slot is asked for another key. Memory so stays flat."""
        if slot not in self._remembered or self._remembered[slot][0] != key:
            self._remembered.pop(slot, None)
            self._remembered[slot] = (key, build())
        return cast(T, self._remembered[slot][1])

    def handle(self, request: bytes) -> bytes:
        return encode(self._reply(request))

    def _reply(self, request: bytes) -> Message:
        try:
            task = decode(request, self._terms.tasks)
        except WireError:
            self._log_error()
            return Failure(code="unknown-task")
        try:
            reply: Message = task.run(self)
            # Checked before it leaves, so that one bad part cannot spoil a total.
            if isinstance(reply, Sums) and not reply.finite():
                raise NotFiniteError
        except NotFiniteError:
            return Failure(code="not-finite")
        except Exception:
            self._log_error()
            return Failure(code="error")
        return reply

    def _log_error(self) -> None:
        self.store.folder.mkdir(parents=True, exist_ok=True)
        with (self.store.folder / "errors.log").open("a", encoding="utf-8") as log:
            traceback.print_exc(file=log)
