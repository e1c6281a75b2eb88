"""The one way to check and to run a study, and what a run tells its watcher. The command line is a view of it."""

import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fedstudy.federation.cancel import cancellable
from fedstudy.models.cores import using_jobs
from fedstudy.models.imaging.device import AUTO, using_device
from fedstudy.problems import Problem, RunError, StudyError, counted
from fedstudy.report.notebook.shown_results import Results, load_results
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.claim import reopen
from fedstudy.runner.patient_folder import require_apart
from fedstudy.runner.planning.deployment import deployed
from fedstudy.runner.planning.given_frames import Frames
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import Plan, plan, plan_deployed, plan_file
from fedstudy.runner.selection_run import candidate_names
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.loading.load import Written, load_study
from fedstudy.study.study import Study
from fedstudy.transport import HUB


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


class Checked(NamedTuple):
    """What `check` found. The lists of summaries have one entry for each variant."""

    study: Study
    summaries: list[SiteSummary]
    rehearsals: list[SiteSummary]  # as real hospitals with the default policy would answer
    remarks: list[str]

    def __repr__(self) -> str:
        """A notebook shows this, so it is each site's size and the notices, in place of every field."""
        lines = [f'"{self.study.name}" can be run.', *self.remarks]
        for summary in self.summaries:
            prefix = f"{summary.variant.name}, " * (len(self.summaries) > 1)
            lines += [f"{prefix}{name}: {counted(site.people, 'patient')}" for name, site in summary.sites.items()]
            lines += [one.text if one.site in one.text else f"{one.site}: {one.text}" for one in notices(summary)]
        return "\n".join(dict.fromkeys(lines))


def check(study: Study | Written, changes: Mapping[str, Any] | None = None, *, data: Frames | None = None) -> Checked:
    """Reads all of a study's data and trains nothing. Raises StudyError with every problem at once."""
    _refuse_late_changes(study, changes)
    plan = _simulated(study, changes or {}, data)
    rehearsals = [sites.rehearse(one) for sites, one in zip(plan.simulations, plan.summaries, strict=True)]
    return Checked(plan.study, plan.summaries, rehearsals, plan.remarks)


def run(
    study: Study | Written,
    out: str | Path,
    *,
    data: Frames | None = None,
    predictions: str | Path | None = None,
    hub: str | Path | None = None,
    wait: float | None = None,
    device: str = AUTO,
    jobs: int | None = None,
    changes: Mapping[str, Any] | None = None,
    beside: Collection[str] = (),
    on_event: Callable[[Event], None] | None = None,
    cancel: Cancel | None = None,
) -> Results:
    """Runs a study, or resumes what `out` holds, and writes the report.

    `data` is a DataFrame in place of the file of [source], or a dict of them in place of the files of [sites].
    `predictions` is a folder apart from `out`, in which simulated sites write their patients' test predictions.
    With `hub`, it runs across that hub's hospitals, each of which may be offline for `wait` seconds at a time.
    `device` is where simulated sites run networks for images, and `jobs` is the most trials that train at once.
    Those two hold for the whole process. `changes` replaces values of a study file, as `--set` does. `beside` names
    your own files that `out` may hold already.

    `on_event` is called on this thread with each event. Without it, remarks become warnings. Once `cancel` is set,
    the run stops within a round and raises CancelledError. Reading the data is not interrupted.

    Raises StudyError if the study, its data or `out` is wrong, and RunError if the run stopped part-way.
    """
    _refuse_late_changes(study, changes)
    if hub is not None and data is not None:
        raise StudyError(Problem("data", "Real hospitals read their own data.", "Remove `data`, or `hub`."))
    if hub is not None and predictions is not None:
        remedy = "A hospital can keep its own, with `fedstudy site approve --predictions`."
        raise StudyError(Problem("--predictions", "Real hospitals' predictions never reach the hub.", remedy))
    if apart := None if predictions is None else Path(predictions):
        require_apart(apart, Path(out))
    out, watcher, changes = Path(out), _Watcher(on_event or _warn, cancel or threading.Event()), changes or {}
    try:
        with using_device(device), using_jobs(jobs), cancellable(watcher.cancel.is_set):
            if hub is None:
                watcher.train(_simulated(study, changes, data), out, beside, apart)
            elif not reopen(out, study := study if isinstance(study, Study) else load_study(study, changes)):
                with deployed(study, Path(hub), wait, watcher.waiting, watcher.stop_if_cancelled) as deployment:
                    watcher.train(plan_deployed(deployment), out, beside)
            elif on_event:
                on_event(Remark("This run is complete, so no hospital was asked again."))
    except RunError:
        # Simulated sites give up a cancelled task as real ones do, by failing.
        watcher.stop_if_cancelled()
        raise

    from fedstudy.report.page import write_report  # slow to import, and a mistake in the study should be told at once

    results = load_results(out)
    write_report(results)
    watcher.tell(Finished(results))
    return results


def _refuse_late_changes(study: Study | Written, changes: Mapping[str, Any] | None) -> None:
    if changes and isinstance(study, Study):
        raise TypeError("`changes` is for a study file. Give it to load_study instead.")


def _simulated(study: Study | Written, changes: Mapping[str, Any], data: Frames | None) -> Plan:
    return plan(study, data) if isinstance(study, Study) else plan_file(study, changes, data)


def _warn(event: Event) -> None:
    if isinstance(event, Remark):
        warnings.warn(event.text, stacklevel=4)  # the line that called `run`


@dataclass(frozen=True)
class _Watcher:
    """Turns what happens in a run into events, and stops the run when it is cancelled."""

    tell: Callable[[Event], None]
    cancel: Cancel

    def stop_if_cancelled(self) -> None:
        if self.cancel.is_set():
            raise CancelledError("Stopped.")

    def waiting(self, sites: tuple[str, ...], absent: tuple[str, ...]) -> None:
        self.tell(Waiting(sites, () if absent == (HUB,) else absent, hub_is_down=absent == (HUB,)))

    def train(self, plan: Plan, out: Path, beside: Collection[str], predictions: Path | None = None) -> None:
        arms = {
            one.name: [*chain(*candidate_names(one)), *one.arms, *["effect"] * bool(one.effect)]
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
        run_plan(plan, out, advance, beside, predictions)
