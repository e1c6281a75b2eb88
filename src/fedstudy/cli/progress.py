"""Progress with time left, and whom a run waits for: bars on a terminal, plain lines in a log."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as rich
from rich.console import Console

from fedstudy.problems import RunError, listing
from fedstudy.runner.selection_run import candidate_names
from fedstudy.runner.variant_run import Progress
from fedstudy.study.study import Study
from fedstudy.transport import HUB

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
        self._arm = self.bars.add_task("", total=1, visible=False, waiting="")
        self._done: dict[tuple[str, str], float] = {}
        self._training: tuple[str, str] | None = None
        self._offline: tuple[str, ...] = ()
        self._last_line = time.monotonic()

    def progress(self, study: Study) -> Progress:
        self._done = {
            (variant.name, arm): 0.0 for variant in study.variants for arm in (*candidate_names(variant), *variant.arms)
        }
        self.bars.reset(self._study, total=len(self._done), visible=True, waiting="")
        several = len(study.variants) > 1
        return lambda variant, arm, done: self._advance(f"{arm} ({variant})" if several else arm, (variant, arm), done)

    def say(self, text: str) -> None:
        self._line(text)

    def waiting(self, sites: tuple[str, ...], offline: tuple[str, ...]) -> None:
        self.bars.update(self._study, waiting=f", waiting for {listing(sites)}" if sites else "")
        if offline and offline != self._offline:
            why = (
                "which is not running" if offline == (HUB,) else f"which {'is' if len(offline) == 1 else 'are'} offline"
            )
            self._line(f"Waiting for {listing(offline, most=len(offline))}, {why}.")
        elif sites and not offline and self._due():
            self._line(f"Waiting for {listing(sites)} to finish a task.")
        self._offline = offline

    def _advance(self, name: str, arm: tuple[str, str], done: float) -> None:
        if self._training != arm:
            self._training = arm
            self.bars.reset(self._arm, description=name, visible=True, waiting="")
        self._done[arm] = done
        self.bars.update(self._arm, completed=done)
        self.bars.update(self._study, completed=sum(self._done.values()))
        if self._due() or (self.bars.disable and done == 1):
            study = self.bars.tasks[0]
            left = f", about {timedelta(seconds=study.time_remaining)} left" if study.time_remaining else ""
            self._line(f"{name}: {done:.0%}. Study: {study.percentage:.0f}%{left}")

    def _due(self) -> bool:
        return self.bars.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES

    def _line(self, text: str) -> None:
        self.bars.console.out(text, highlight=False)
        self._last_line = time.monotonic()


@contextmanager
def progress_display() -> Iterator[Display]:
    """SIGTERM stops a run as Ctrl-C does."""
    display, before = Display(), signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with display.bars:
            yield display
    except KeyboardInterrupt:
        raise RunError("Stopped.") from None
    finally:
        signal.signal(signal.SIGTERM, before)
