"""Shares a simulation's arms and candidates with worker processes, since small sites' work is mostly Python's.

A worker only fills checkpoints. The run still goes through every assignment itself, and finds the work done, as it
does when it resumes. So a worker that fails costs only time, and the run then meets the error and tells it.
"""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

from fedstudy.cores import lent
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.failure import RefusedError
from fedstudy.problems import RunError
from fedstudy.runner.batches import BATCH_BYTES, trial_bytes
from fedstudy.runner.planning.simulation import Simulation
from fedstudy.runner.work.variant_work import Assignment, VariantWork
from fedstudy.runner.work.worker import Worker
from fedstudy.runner.work.worker_messages import OpenVariant, SentCohort
from fedstudy.study.study import Study

_PATIENCE = 1.0  # seconds. A worker takes longer than that to start, so shorter work gets none
_MOST_BYTES = 4_000_000_000  # for all workers together
_IDLE_BYTES = 300_000_000  # a worker's libraries
_NEARLY = 0.99  # an arm is done only once the run has read its result

OnProgress = Callable[[str, str, float], None]  # is called with the variant, the arm and the share that is done


class Workers:
    """The run takes assignments from the front of a queue. Each worker has a thread here, which takes from the back."""

    def __init__(self, study: Study, progress: OnProgress, jobs: int) -> None:
        """`jobs` is the most processes, the run's own among them."""
        self._study, self._progress, self._jobs = study, progress, jobs
        self._changed = threading.Condition()  # guards all below
        self._queue = deque[Assignment]()
        self._work: VariantWork | None = None
        self._threads: list[threading.Thread] = []
        self._workers: list[Worker] = []
        self._busy = set[Worker]()
        self._room, self._run_is_busy, self._closed = 0, True, False
        self._news = SimpleQueue[tuple[str, str, float] | None]()  # None is for an assignment that has come back
        self._back = deque[Assignment]()

    def advance(self, variant: str, arm: str, done: float) -> None:
        """Tells the workers' progress and then the run's own, all on the run's thread."""
        while not self._news.empty():
            self._tell(self._news.get())
        self._progress(variant, arm, done)

    def share(self, work: VariantWork, assignments: list[Assignment]) -> Iterator[Assignment]:
        """Yields each assignment once: either for the run to do, or after a worker has had it."""
        with self._changed:
            wanted = min(self._jobs, len(assignments)) - 1
            self._work, self._room = work, min(wanted, _room_for(work)) if wanted > 0 else 0
            self._queue += assignments
            for place in range(len(self._threads), self._room):
                self._threads.append(threading.Thread(target=self._keep_busy, args=[place], daemon=True))
                self._threads[-1].start()
            self._changed.notify_all()
        for _ in assignments:
            yield self._next()

    def _next(self) -> Assignment:
        while True:
            with self._changed:
                ready = self._back or self._queue
                self._run_is_busy = bool(ready)
                self._deal_cores()
                if ready:
                    return ready.popleft()
            with suppress(Empty):
                self._tell(self._news.get(timeout=0.2))
            try:
                stop_if_cancelled()
            except RefusedError:
                raise RunError("Stopped.") from None

    def _tell(self, news: tuple[str, str, float] | None) -> None:
        if news:
            self._progress(*news)

    def _deal_cores(self) -> None:
        """Gives each busy process an even share of the cores for its threads."""
        each = max(self._jobs // max(len(self._busy) + self._run_is_busy, 1), 1)
        lent.elsewhere = each * len(self._busy)
        for worker in self._busy:
            worker.leave_cores(self._jobs - each)

    def _keep_busy(self, place: int) -> None:
        """Starts a worker once there has been work for it for a while, and feeds it until either end stops."""

        def is_wanted() -> bool:
            return self._closed or (bool(self._queue) and place < self._room)

        with self._changed:
            self._changed.wait_for(is_wanted)
            self._changed.wait_for(lambda: self._closed, _PATIENCE)
            self._changed.wait_for(is_wanted)
            if self._closed:
                return
            self._workers.append(worker := Worker())
        opened, is_alive = None, True
        while is_alive:
            with self._changed:
                self._changed.wait_for(is_wanted)
                if self._closed or not (work := self._work):
                    return
                if assignment := self._queue.pop() if work is opened else None:
                    self._busy.add(worker)
                    self._deal_cores()
            is_alive = self._assign(worker, work, assignment) if assignment else worker.ask(self._opening(work))
            opened = work

    def _assign(self, worker: Worker, work: VariantWork, assignment: Assignment) -> bool:
        name = work.summary.variant.name
        try:
            return worker.ask(assignment, lambda news: self._news.put((name, news.arm, min(news.done, _NEARLY))))
        finally:
            with self._changed:
                self._busy.remove(worker)
                self._back.append(assignment)
                self._deal_cores()
            self._news.put(None)

    def _opening(self, work: VariantWork) -> OpenVariant:
        sites = work.sites
        assert isinstance(sites, Simulation)
        return OpenVariant(
            document=json.dumps(self._study.document, default=str),
            study=self._study.digest(),
            variant=work.summary.variant.name,
            cohorts={name: SentCohort.of(cohort) for name, cohort in sites.cohorts.items()},
            undealt=sites.undealt,
            folder=str(work.folder.absolute()),
            predictions=str(sites.held_out.folder.absolute()) if sites.held_out else None,
            jobs=self._jobs,
        )

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self._workers:
            worker.kill()
        for thread in self._threads:
            thread.join()
        for worker in self._workers:
            worker.close()
        lent.elsewhere = 0


def _room_for(work: VariantWork) -> int:
    """Returns how many workers memory allows. Large sites need none, since their threads keep the cores busy."""
    summary, sites = work.summary, work.sites
    if not isinstance(sites, Simulation) or not summary.variant.is_plain or sites.are_large:
        return 0
    trials = len(summary.variant.evaluation.trials())
    each = max(trial_bytes(summary, arm) for variant in summary.variant.possible for arm in variant.arms.values())
    return _MOST_BYTES // (_IDLE_BYTES + max(each, min(each * trials, BATCH_BYTES)))
