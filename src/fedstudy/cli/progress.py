"""Shows a run's events: as bars with the time left on a terminal, and as plain lines in a log."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as rich
from rich.console import Console

from fedstudy.api import Event, Planned, Progress, Queued, Remark, Unapproved, Waiting
from fedstudy.cli.errors import printable
from fedstudy.cores import job_count
from fedstudy.problems import RunError, counted, listing

_SECONDS_BETWEEN_LINES = 15


class Display:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self.bars = rich.Progress(
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(),
            rich.TaskProgressColumn(),
            rich.TimeRemainingColumn(),
            rich.TextColumn("left{task.fields[waiting]}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            speed_estimate_period=300,
        )
        self._study = self.bars.add_task("Study", total=1, visible=False, waiting="")
        self._arms: dict[str, rich.TaskID] = {}  # those under way, with the one that advanced last at the end
        self._several_variants, self._absence = False, ""
        self._last_line = time.monotonic()

    def show(self, event: Event) -> None:
        match event:
            case Planned(arms):
                self._several_variants = len(arms) > 1
                self.bars.reset(self._study, visible=True, waiting="")
            case Remark(text):
                self._line(printable(text))
            case Progress():
                self._advance(event)
            case Waiting():
                self._wait(event)
            case Unapproved(sites):
                self._line(f"Waiting for {listing(sites, most=len(sites))} to approve the study.")
            case Queued(ahead):
                self._line(f"Waiting for the hub, behind {counted(ahead, 'other run')}.")

    def _wait(self, event: Waiting) -> None:
        sites, absence = event.sites, event.trouble
        self.bars.update(self._study, waiting=f", waiting for {absence or listing(sites)}" if sites else "")
        if absence and absence != self._absence:
            self._line(f"Waiting for {absence}.")
        elif sites and not absence and self._due():
            self._line(f"Waiting for {listing(sites)}, which {'are' if sites[1:] else 'is'} busy with a task.")
        self._absence = absence

    def _advance(self, event: Progress) -> None:
        name = f"{event.arm} ({event.variant})" if self._several_variants else event.arm
        bar = self._arms.pop(name, None) or self.bars.add_task(name, total=1, waiting="")
        self.bars.update(bar, completed=event.done)
        self._arms[name] = bar
        if event.done == 1 or len(self._arms) > job_count():
            self.bars.remove_task(self._arms.pop(name if event.done == 1 else next(iter(self._arms))))
        study = self.bars.tasks[0]
        self.bars.update(self._study, completed=event.overall)
        if self._due() or (self.bars.disable and event.done == 1):
            left = f", about {timedelta(seconds=study.time_remaining)} left" if study.time_remaining else ""
            self._line(f"{name}: {event.done:.0%}. Study: {event.overall:.0%}{left}")

    def _due(self) -> bool:
        return self.bars.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES

    def _line(self, text: str) -> None:
        self.bars.console.out(text, highlight=False)
        self._last_line = time.monotonic()


@contextmanager
def progress_display() -> Iterator[Display]:
    """Shows the bars while the block runs. Within it, SIGTERM stops a run as Ctrl-C does."""
    display, before = Display(), signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with display.bars:
            yield display
    except KeyboardInterrupt:
        raise RunError("Stopped.") from None
    finally:
        signal.signal(signal.SIGTERM, before)
