"""Progress with time left: bars on a terminal, plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as rich
from rich.console import Console

from fedstudy.experiment.runner import Progress
from fedstudy.problems import RunError
from fedstudy.study.study import Study

_SECONDS_BETWEEN_LINES = 15


class _Bars:
    def __init__(self, study: Study) -> None:
        console = Console(stderr=True)
        self.display = rich.Progress(
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(),
            rich.TaskProgressColumn(),
            rich.TimeRemainingColumn(),
            rich.TextColumn("left"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            speed_estimate_period=300,
        )
        self._several = len(study.variants) > 1
        self._done = {(variant.name, arm): 0.0 for variant in study.variants for arm in variant.arms}
        self._study = self.display.add_task("Study", total=len(self._done))
        self._arm = self.display.add_task("", total=1, visible=False)
        self._training: tuple[str, str] | None = None
        self._last_line = time.monotonic()

    def __call__(self, variant: str, arm: str, done: float) -> None:
        name = f"{arm} ({variant})" if self._several else arm
        if self._training != (variant, arm):
            self._training = (variant, arm)
            self.display.reset(self._arm, description=name, visible=True)
        self._done[variant, arm] = done
        self.display.update(self._arm, completed=done)
        self.display.update(self._study, completed=sum(self._done.values()))
        if self.display.disable and (done == 1 or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            study = self.display.tasks[0]
            left = f", about {timedelta(seconds=study.time_remaining)} left" if study.time_remaining else ""
            self.display.console.out(f"{name}: {done:.0%}. Study: {study.percentage:.0f}%{left}", highlight=False)
            self._last_line = time.monotonic()


@contextmanager
def progress_bars(study: Study) -> Iterator[Progress]:
    bars = _Bars(study)
    try:
        with bars.display:
            yield bars
    except KeyboardInterrupt:
        raise RunError("Stopped.") from None
