"""The one way to check and to run a study. The command line and the console are views of it."""

import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedstudy.api.watching import (
    Cancel,
    CancelledError,
    Event,
    Finished,
    Planned,
    Progress,
    Queued,
    Remark,
    Unapproved,
    Waiting,
    Watcher,
)
from fedstudy.consortium.approvals import await_approvals
from fedstudy.consortium.feasibility import Feasibility, feasibility
from fedstudy.consortium.jobs import job_of
from fedstudy.consortium.proposals import as_proposed
from fedstudy.consortium.sending_back import send_back
from fedstudy.consortium.turns import turn
from fedstudy.cores import using_jobs
from fedstudy.federation.cancel import cancellable
from fedstudy.federation.failure import REFUSALS
from fedstudy.models.imaging.device import AUTO, using_device
from fedstudy.problems import Problem, RunError, StudyError, counted
from fedstudy.report.notebook.shown_results import Results, load_results
from fedstudy.results.run_record import RECORD
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.claim import reopen
from fedstudy.runner.patient_folder import require_apart
from fedstudy.runner.planning.deployment import deployed
from fedstudy.runner.planning.given_frames import Frames
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import Plan, plan, plan_deployed, plan_file
from fedstudy.study.loading.checks import check_deployable
from fedstudy.study.loading.load import Written, load_study
from fedstudy.study.pinning import pinned
from fedstudy.study.study import Study
from fedstudy.transport import read_hub, require_flare

__all__ = [
    "Cancel", "CancelledError", "Checked", "Event", "Feasibility", "Finished", "Planned", "Progress", "Queued",
    "Remark", "Unapproved", "Waiting", "check", "check_hub", "run",
]  # fmt: skip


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
    await_approvals: bool = False,
    device: str = AUTO,
    jobs: int | None = None,
    changes: Mapping[str, Any] | None = None,
    beside: Collection[str] = (),
    on_event: Callable[[Event], None] | None = None,
    cancel: Cancel | None = None,
    record_in: Path | None = None,
    reporter: Callable[[Path], bool] | None = None,
) -> Results:
    """Runs a study, or resumes what `out` holds, and writes the report.

    `data` is a DataFrame in place of the file of [source], or a dict of them in place of the files of [sites].
    `predictions` is a folder apart from `out`, in which simulated sites write their patients' test predictions.
    With `hub`, it runs across that hub's hospitals, each of which may be offline or hang for `wait` seconds.
    It waits for its turn at the hub, and sends each hospital the results. With `await_approvals`, it first proposes the
    study, and waits until every hospital has approved it.
    `device` is where simulated sites run networks for images, and `jobs` is how many cores to use.
    Those two hold for the whole process. `changes` replaces values of a study file, as `--set` does. `beside` names
    your own files that `out` may hold already.

    `on_event` is called on this thread with each event. Without it, remarks become warnings. Once `cancel` is set,
    the run stops within a round and raises CancelledError. Reading the data is not interrupted. `record_in` is a
    folder in which a simulation keeps its state for a console, as a run across hospitals does in the hub's.
    `reporter` is asked to write the report in this process's place, and says whether it did.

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
    if await_approvals and hub is None:
        raise StudyError(Problem("--await-approvals", "Simulated sites approve nothing.", "Add --hub, or remove it."))
    out, watcher, changes = Path(out), Watcher(on_event or _warn, cancel or threading.Event()), changes or {}
    with ExitStack() as stack:
        try:
            on_device = using_device(device, lambda notice: watcher.tell(Remark(notice)))
            for setting in (on_device, using_jobs(jobs), cancellable(watcher.is_cancelled)):
                stack.enter_context(setting)
            if hub is not None:
                asked = _Asked(wait, await_approvals, beside, bool(on_event))
                _across(_loaded(study, changes), Path(hub), out, watcher, stack, asked)
            else:
                if record_in:
                    watcher.record(stack, record_in, _loaded(study, changes), out, real=False)
                watcher.train(_simulated(study, changes, data), out, beside, apart)
        except RunError:
            # Simulated sites give up a cancelled task as real ones do, by failing.
            watcher.stop_if_cancelled()
            raise

        results = load_results(out)
        if not (reporter and reporter(out)):
            from fedstudy.report.page import write_report  # slow to import, and a mistake should be told at once

            write_report(results)
    watcher.tell(Finished(results))
    return results


def check_hub(
    study: Study | Written, hub: str | Path, changes: Mapping[str, Any] | None = None, *, wait: float = 0
) -> Feasibility:
    """Asks a hub's hospitals whether they are ready for a study, and those that approved it for their sizes."""
    _refuse_late_changes(study, changes)
    return feasibility(_loaded(study, changes), Path(hub), wait)


class _Asked(NamedTuple):
    wait: float | None
    await_approvals: bool
    beside: Collection[str]
    watched: bool


def _across(study: Study, folder: Path, out: Path, watcher: Watcher, stack: ExitStack, asked: _Asked) -> None:
    """Runs what is left of a study across hospitals, and sends the results to those that lack them."""
    study = as_proposed(folder, study, out)
    complete, earlier = reopen(out, study), job_of(folder, out)
    if complete and not (earlier and earlier.owed):
        if asked.watched:
            watcher.tell(Remark("This run is complete, so no hospital was asked again."))
        return
    check_deployable(study)
    require_flare()
    (hub := read_hub(folder)).require(study.sites)
    recorder = watcher.record(stack, hub.folder, study, out, real=True)
    if not complete:
        recorder.note(owed=study.sites)
        if asked.await_approvals:
            # A run that has begun can go on only under the hash that it began with.
            study = await_approvals(hub, study, watcher.unapproved, add_keys=not (out / RECORD).exists())
            recorder.note(study=study.digest())
    connected = partial(deployed, study, folder, asked.wait, watcher.waiting, watcher.stop_if_cancelled)
    with turn(hub, watcher.queued):
        recorder.note(state="running", detail="Checking the study at the sites.")
        if not complete:
            with connected() as deployment:
                watcher.train(plan_deployed(deployment), out, asked.beside)
        recorder.note(detail="Sending the results to the sites.")
        try:
            with connected(only=recorder.job.owed) as deployment:
                failed = send_back(deployment, out, recorder.job.owed)
        except RunError as error:
            watcher.stop_if_cancelled()
            watcher.tell(Remark(f"The run is complete, but not every hospital has its results. {error}"))
            return
    recorder.note(owed=[site for site, error in failed.items() if error.code not in REFUSALS])
    for refusal in failed.values():
        watcher.tell(Remark(f"A hospital did not take the results. {refusal}"))


def _refuse_late_changes(study: Study | Written, changes: Mapping[str, Any] | None) -> None:
    if changes and isinstance(study, Study):
        raise TypeError("`changes` is for a study file. Give it to load_study instead.")


def _loaded(study: Study | Written, changes: Mapping[str, Any] | None) -> Study:
    return pinned(study if isinstance(study, Study) else load_study(study, changes))


def _simulated(study: Study | Written, changes: Mapping[str, Any], data: Frames | None) -> Plan:
    return plan(study, data) if isinstance(study, Study) else plan_file(study, changes, data)


def _warn(event: Event) -> None:
    if isinstance(event, Remark):
        warnings.warn(event.text, stacklevel=5)  # the line that called `run`
