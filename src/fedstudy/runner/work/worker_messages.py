"""What passes between a run and its worker processes, down pipes. As at the boundary, no code travels."""

from collections.abc import Iterator
from dataclasses import fields
from typing import IO, Any, Self

import numpy as np

from fedstudy.arrays import State
from fedstudy.data.cohort.admission import Cohort, Exclusions
from fedstudy.data.records import Records
from fedstudy.federation.wire import M, Message, decode, encode

_HEAD = 8  # bytes, which give a message's length


class _Records(Message):
    numbers: State
    ids: list[str] | None

    @classmethod
    def of(cls, records: Records) -> Self:
        arrays = {one.name: array for one in fields(records) if (array := getattr(records, one.name)) is not None}
        ids = arrays.pop("ids", None)
        return cls(numbers=arrays, ids=None if ids is None else ids.tolist())

    def records(self) -> Records:
        held: dict[str, Any] = dict.fromkeys(one.name for one in fields(Records)) | self.numbers
        held["ids"] = None if self.ids is None else np.array(self.ids, dtype=object)
        return Records(**held)


class SentCohort(Message):
    """A simulated site's table as it was read, so that a worker opens no source and sees the very same rows."""

    tables: dict[str, _Records]
    rest: dict[str, Exclusions | str | None]

    @classmethod
    def of(cls, cohort: Cohort) -> Self:
        held = {one.name: getattr(cohort, one.name) for one in fields(cohort)}
        tables = {name: _Records.of(one) for name, one in held.items() if isinstance(one, Records)}
        return cls(tables=tables, rest={name: one for name, one in held.items() if name not in tables})

    def cohort(self) -> Cohort:
        held: dict[str, Any] = self.rest | {name: table.records() for name, table in self.tables.items()}
        return Cohort(**held)


class OpenVariant(Message):
    """Gives a worker all that it needs for one variant's assignments."""

    document: str  # as JSON
    study: str  # its hash, which the worker must find too
    variant: str
    cohorts: dict[str, SentCohort]
    undealt: Exclusions
    folder: str
    predictions: str | None
    jobs: int


class LeaveCores(Message):
    """Tells a worker how many of the run's cores other processes have."""

    cores: int


class Advanced(Message):
    arm: str
    done: float


class Ready(Message):
    """Says that a worker has opened its variant, or finished its assignment."""


def send(pipe: IO[bytes], message: Message) -> None:
    content = encode(message)
    # It is one write, so that two threads' messages cannot mix.
    pipe.write(len(content).to_bytes(_HEAD) + content)
    pipe.flush()


def received(pipe: IO[bytes], *accepted: type[M]) -> Iterator[M]:
    """Yields messages until the other process has gone."""
    while (size := int.from_bytes(pipe.read(_HEAD))) and len(content := pipe.read(size)) == size:
        yield decode(content, accepted)
