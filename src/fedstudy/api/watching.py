"""What a run tells its watcher, and how it is cancelled."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol

from fedstudy.consortium.jobs import Recorder, recorded
from fedstudy.cores import job_count
from fedstudy.problems import RunError, counted, listing
from fedstudy.report.notebook.shown_results import Results
from fedstudy.runner.illustration import EMBEDDING
from fedstudy.runner.planning.plan import Plan
from fedstudy.runner.selection_run import candidate_names
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.shared_document import without_sources
from fedstudy.study.study import Study
from fedstudy.transport import HUB


@dataclass(frozen=True)
class Planned:
    """The study has been checked against its data, and training is about to start."""

    arms: dict[str, list[str]]  # each variant's embedding, candidates and arms, as `Progress` names them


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
    hung: tuple[str, ...] = ()  # those that are connected, and have done no work on their task for about 20 seconds

    @property
    def busy(self) -> tuple[str, ...]:
        """Those that are working on their task."""
        return () if self.hub_is_down else tuple(one for one in self.sites if one not in (*self.offline, *self.hung))

    @property
    def trouble(self) -> str:
        """Says whom the run is waiting for that is not working, or nothing."""
        if self.hub_is_down:
            return "the hub, which is not running"
        kinds = (self.offline, "is offline", "are offline"), (self.hung, "seems to hang", "seem to hang")
        each = (f"{listing(who, len(who))}, which {many if who[1:] else one}" for who, one, many in kinds if who)
        return ", and for ".join(each)


@dataclass(frozen=True)
class Unapproved:
    """The run is waiting for these hospitals to approve the study."""

    sites: tuple[str, ...]


@dataclass(frozen=True)
class Queued:
    """The run is waiting for the hub, which other runs are using or have asked for first."""

    ahead: int


@dataclass(frozen=True)
class Finished:
    """The results and the report have been written. This is the last event."""

    results: Results


Event = Planned | Remark | Progress | Waiting | Unapproved | Queued | Finished


class Cancel(Protocol):
    """Stops a run once it is set. A `threading.Event` will do."""

    def is_set(self) -> bool: ...


class CancelledError(RunError):
    """The run was cancelled. Running it again resumes it from the last whole round."""


def _as_state(event: Event, doing: str) -> dict[str, object]:
    """Returns what an event changes in a run's record. `doing` is its detail from before any wait."""
    match event:
        case Unapproved(sites):
            return {"state": "awaiting approvals", "detail": f"Waiting for {listing(sites)} to approve."}
        case Queued(ahead):
            return {"state": "queued", "detail": f"Behind {counted(ahead, 'other run')}."}
        case Progress(_, arm, _, overall):
            return {"detail": f"{arm.capitalize()}." if arm == EMBEDDING else f"Training {arm}.", "done": overall}
        case Waiting(_, offline, _, hung):
            busy = f" Busy: {listing(event.busy)}." * bool(event.busy)
            detail = f"Waiting for {event.trouble}." if event.trouble else doing + busy
            return {"detail": detail, "busy": list(event.busy), "hung": list(hung), "offline": list(offline)}
    return {}


@dataclass
class Watcher:
    """Turns what happens in a run into events, and stops the run when it is cancelled."""

    on_event: Callable[[Event], None]
    cancel: Cancel
    recorder: Recorder | None = None
    last: Event | None = None
    doing: str = ""

    def record(self, stack: ExitStack, home: Path, study: Study, out: Path, real: bool) -> Recorder:
        document = without_sources(study.document) if real else study.document
        self.recorder = stack.enter_context(recorded(home, study.name, study.digest(), document, out, real))
        return self.recorder

    def tell(self, event: Event) -> None:
        if self.recorder and not (isinstance(self.last, Waiting) and self.last.sites):
            self.doing = self.recorder.job.detail
        if self.recorder and (fields := _as_state(event, self.doing)):
            self.recorder.note(**fields)
        self.last = event
        self.on_event(event)

    def is_cancelled(self) -> bool:
        return self.cancel.is_set() or bool(self.recorder and self.recorder.is_set())

    def stop_if_cancelled(self) -> None:
        if self.is_cancelled():
            if self.recorder:
                self.recorder.note(state="cancelled", detail="")
            raise CancelledError("Stopped.")

    def waiting(self, sites: tuple[str, ...], absent: tuple[str, ...], hung: tuple[str, ...]) -> None:
        self.tell(Waiting(sites, () if absent == (HUB,) else absent, hub_is_down=absent == (HUB,), hung=hung))

    def unapproved(self, sites: tuple[str, ...]) -> None:
        self._still(Unapproved(sites))

    def queued(self, ahead: int) -> None:
        self._still(Queued(ahead))

    def _still(self, event: Event) -> None:
        if event != self.last:
            self.tell(event)
        self.stop_if_cancelled()

    def train(self, plan: Plan, out: Path, beside: Collection[str], predictions: Path | None = None) -> None:
        arms = {
            one.name: [
                *[EMBEDDING] * one.embeds,
                *chain(*candidate_names(one)),
                *one.arms,
                *["effect"] * bool(one.effect),
            ]
            for one in plan.study.variants
        }
        shares = {(variant, arm): 0.0 for variant in arms for arm in arms[variant]}

        def advance(variant: str, arm: str, done: float) -> None:
            shares[variant, arm] = done
            self.tell(Progress(variant, arm, done, sum(shares.values()) / len(shares)))
            self.stop_if_cancelled()

        for remark in plan.remarks:
            self.tell(Remark(remark))
        self.tell(Planned(arms))
        self.stop_if_cancelled()
        run_plan(plan, out, advance, beside, predictions, job_count())
