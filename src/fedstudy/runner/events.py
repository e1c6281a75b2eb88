"""What a run tells whoever is watching it, and how they stop it."""

from dataclasses import dataclass
from typing import Protocol

from fedstudy.problems import RunError
from fedstudy.results.results_folder import Results


@dataclass(frozen=True)
class Planned:
    """The study has been checked against its data, and training is about to start."""

    arms: dict[str, list[str]]  # each variant's candidates of [select] and then its arms, as `Progress` names them


@dataclass(frozen=True)
class Remark:
    """Something that the user should know. It may name their files, so the results folder does not store it."""

    text: str


@dataclass(frozen=True)
class Progress:
    """An arm has finished a round, or all its work. Shares run from 0 to 1."""

    variant: str
    arm: str
    done: float  # the share of this arm
    overall: float  # the share of the study, in which every arm counts alike


@dataclass(frozen=True)
class Waiting:
    """The run is waiting for real hospitals. All fields are empty or false when the wait is over."""

    sites: tuple[str, ...]
    offline: tuple[str, ...]  # those of `sites` that are not connected
    hub_is_down: bool


@dataclass(frozen=True)
class Finished:
    """The results and the report have been written. This is the last event."""

    results: Results


Event = Planned | Remark | Progress | Waiting | Finished


class Cancel(Protocol):
    """Stops a run once it is set. A `threading.Event` will do."""

    def is_set(self) -> bool: ...


class CancelledError(RunError):
    """The run was cancelled. Running it again resumes it from the last whole round."""
