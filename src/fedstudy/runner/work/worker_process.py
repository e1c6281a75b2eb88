"""A worker process. It plans a variant as the run did, and fills the checkpoints of the assignments that it is sent."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue

from fedstudy import helper_process
from fedstudy.cores import lent, using_jobs
from fedstudy.federation.wire import Message
from fedstudy.predict.held_out import HeldOut
from fedstudy.problems import RunError
from fedstudy.runner.planning.simulation import Simulation
from fedstudy.runner.work.variant_work import Assignment, VariantWork
from fedstudy.runner.work.worker_messages import Advanced, LeaveCores, OpenVariant, Ready, received, send
from fedstudy.study.loading.load import resolve_study


def _work(requests: SimpleQueue[Message]) -> None:
    # Whatever a library prints must not land among the messages.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with ExitStack() as stack:
        while request := requests.get():
            if isinstance(request, OpenVariant):
                stack.enter_context(using_jobs(request.jobs))
                work = _opened(request, lambda arm, done: send(replies, Advanced(arm=arm, done=done)))
            elif isinstance(request, Assignment):
                work.do_apart(request)
            send(replies, Ready())


def _requests() -> Iterator[Message]:
    """Yields what the run asks for. A new share of the cores counts at once, in the middle of an assignment too."""
    accepted: list[type[Message]] = [OpenVariant, Assignment, LeaveCores]
    for message in received(sys.stdin.buffer, *accepted):
        if isinstance(message, LeaveCores):
            lent.elsewhere = message.cores
        else:
            yield message


def _opened(request: OpenVariant, progress: Callable[[str, float], None]) -> VariantWork:
    study = resolve_study(json.loads(request.document), {})
    if study.digest() != request.study:
        raise RunError("A file that the study names has changed since the run began.")
    variant = next(variant for variant in study.variants if variant.name == request.variant)
    cohorts = {name: sent.cohort() for name, sent in request.cohorts.items()}
    held_out = HeldOut(Path(request.predictions)) if request.predictions else None
    sites = Simulation(cohorts, request.undealt, held_out=held_out)
    # They load before it takes an assignment, which the run could finish in that time.
    for library in {library for arm in variant.arms.values() for library in arm.model.libraries}:
        import_module(library)
    return VariantWork(sites.screen(sites.summarise(variant)), sites, Path(request.folder), progress)


if __name__ == "__main__":
    helper_process.serve(_requests(), _work)
