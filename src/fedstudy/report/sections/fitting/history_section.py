"""The training curves: each arm's loss and validation figures by epoch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.methods.network.ensemble import TUNING
from fedstudy.report import canvas
from fedstudy.report.canvas import Look, Picture
from fedstudy.report.section import Section
from fedstudy.report.table import groups_of
from fedstudy.report.view import View
from fedstudy.report.words import site_name

_TRIAL = ["repeat", "fold", "seed"]


class TrainingCurves(Section):
    id, heading, reads = "training", "Training curves", "history"

    def draw(self) -> Iterator[Picture]:
        tuned = self.table["part"].str.startswith(TUNING)
        yield from _curves(self.view, self.table[~tuned], tuning=False)
        yield from _curves(self.view, self.table[tuned], tuning=True)


def _curves(view: View, history: pd.DataFrame, tuning: bool) -> Iterator[Picture]:
    last_rounds = history.groupby(["method", "site", *_TRIAL])["round"].max()
    first_stops = last_rounds.groupby(["method", "site"]).min().to_dict()
    for (part, metric), table in groups_of(history, "part", "metric").items():
        drawn = set(table["site"])
        sites, cut = view.largest([site for site in (ALL, *view.training) if site in drawn], "history.csv")
        series = groups_of(table[table["site"].isin(sites)], "site", "method")
        arms = [arm for name, arm in view.arms.items() if any((site, name) in series for site in sites)]
        title = "Training " if part.endswith("train") else "Validation "
        title += "loss" if metric == "loss" else view.title(metric)
        looks = [view.looks[arm.name] for arm in arms]
        figure, grid = canvas.panels([site_name(site) for site in sites], "Epoch", title, looks, height=110, gap=42)
        stopped = False
        for site, axes in zip(sites, grid, strict=True):
            axes.locator_params(axis="y", nbins=4)
            axes.locator_params(axis="x", nbins=4, integer=True, steps=[1, 2, 5, 10])
            for arm in (arm for arm in arms if (site, arm.name) in series):
                rounds, means = mean_by_round(series[site, arm.name])
                # A site may sit rounds out, so a shared model's stop is read from its overall rows.
                stop = first_stops.get((arm.name, ALL)) or first_stops[arm.name, site]
                kept = view.record.kept_epochs[arm.name]
                shared = arm.method.has_votes and not tuning
                epoch = kept.get(ALL, 0) if shared else kept.get(site, kept.get(ALL, 0))
                most = arm.method.epochs_alone(arm) if tuning else np.inf
                epochs = np.minimum(rounds * arm.training.local_epochs, most)
                _curve(axes, view.looks[arm.name], epochs, means, rounds - stop, epoch)
                stopped |= stop < rounds[-1]
            axes.set_xlim(left=0)
        caption = "The mean over trials. The mark is at the epoch whose model was kept (the median over trials)."
        if part == "train" and any(arm.method.samples_sites for arm in arms):
            caption += " A site that sits a round out keeps its last value."
        if stopped:
            caption += (
                " A line turns faint where the first trial stopped. From there a stopped trial counts with its"
                " last value, since a mean of only those still running would favour the ones that improved."
            )
        title += " while the copies are fine-tuned" * tuning
        yield canvas.finished(figure, f"{part}-{metric}", title, caption + cut)


def mean_by_round(rows: pd.DataFrame) -> tuple[Floats, Floats]:
    """Returns the rounds and their means over trials. A trial that stopped, or sat out, keeps its last value."""
    means = rows.pivot(index="round", columns=_TRIAL, values="value").ffill().mean(axis=1)
    return means.index.to_numpy(dtype=float), means.to_numpy()


def _curve(axes: Axes, look: Look, epochs: Floats, means: Floats, past_stop: Floats, kept: int) -> None:
    """Draws a line that turns faint after the first trial has stopped, with a mark at the epoch that was kept."""
    style: dict[str, Any] = look.line | {"marker": ""}
    axes.plot(epochs[past_stop <= 0], means[past_stop <= 0], **style)
    if past_stop[-1] > 0:
        axes.plot(epochs[past_stop >= 0], means[past_stop >= 0], alpha=0.45, **style)
    axes.plot(kept, np.interp(kept, epochs, means), **look.point)
