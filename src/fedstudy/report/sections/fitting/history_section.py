"""Training curves, from history.csv."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedstudy.arrays import Floats
from fedstudy.methods.method import ALL
from fedstudy.methods.network.ensemble import TUNING
from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.view import Arm, View, groups_of, site_name
from fedstudy.report.words import metric_name

_TRIAL = ["repeat", "fold", "seed"]


def training_curves(view: View) -> Iterator[Picture]:
    history = view.tables.history
    tuned = history["part"].str.startswith(TUNING)
    yield from _curves(view, history[~tuned], tuning=False)
    yield from _curves(view, history[tuned], tuning=True)


def _curves(view: View, history: pd.DataFrame, tuning: bool) -> Iterator[Picture]:
    last_rounds = history.groupby(["method", "site", *_TRIAL])["round"].max()
    first_stops = last_rounds.groupby(["method", "site"]).min().to_dict()
    for (part, metric), table in groups_of(history, "part", "metric").items():
        drawn = set(table["site"])
        sites, cut = canvas.first_panels([site for site in (ALL, *view.training) if site in drawn], "history.csv")
        series = groups_of(table[table["site"].isin(sites)], "site", "method")
        arms = [arm for name, arm in view.arms.items() if any((site, name) in series for site in sites)]
        title = "Training " if part.endswith("train") else "Validation "
        title += "loss" if metric == "loss" else metric_name(metric)
        figure, grid = canvas.panels([site_name(site) for site in sites], "Epoch", title, arms, height=110, gap=42)
        stopped = False
        for site, axes in zip(sites, grid, strict=True):
            axes.locator_params(axis="y", nbins=4)
            axes.locator_params(axis="x", nbins=4, integer=True, steps=[1, 2, 5, 10])
            for arm in (arm for arm in arms if (site, arm.name) in series):
                rounds, means = mean_by_round(series[site, arm.name])
                # A site may sit rounds out, so a shared model's stop is read from its overall rows.
                stop = first_stops.get((arm.name, ALL)) or first_stops[arm.name, site]
                kept = view.record.kept_epochs[arm.name]
                shared = arm.settings["method"]["type"] == "ensemble" and not tuning
                epoch = kept.get(ALL, 0) if shared else kept.get(site, kept.get(ALL, 0))
                _curve(axes, arm, rounds, means, stop, epoch, arm.settings["method"]["epochs"] if tuning else np.inf)
                stopped |= stop < rounds[-1]
            axes.set_xlim(left=0)
        caption = "The mean over trials. The mark is at the epoch whose model was kept (the median over trials)."
        if part == "train" and any(arm.settings["method"].get("participation", 1) < 1 for arm in arms):
            caption += " A site that sits a round out keeps its last value."
        if stopped:
            caption += (
                " A line turns faint where the first trial stopped. From there a stopped trial counts with its"
                " last value, since a mean of only those still running would favour the ones that improved."
            )
        yield canvas.finished(
            figure, f"{part}-{metric}", title + " while the copies are fine-tuned" * tuning, caption + cut
        )


def mean_by_round(rows: pd.DataFrame) -> tuple[Floats, Floats]:
    """The rounds, and the mean over trials. A trial that stopped, or sat a round out, keeps its last value."""
    means = rows.pivot(index="round", columns=_TRIAL, values="value").ffill().mean(axis=1)
    return means.index.to_numpy(dtype=float), means.to_numpy()


def _curve(axes: Axes, arm: Arm, rounds: Floats, means: Floats, stop: int, kept: int, most: float) -> None:
    epochs = np.minimum(rounds * arm.settings["training"]["local_epochs"], most)
    look: dict[str, Any] = canvas.line(arm) | {"marker": ""}
    axes.plot(epochs[rounds <= stop], means[rounds <= stop], **look)
    if stop < rounds[-1]:
        axes.plot(epochs[rounds >= stop], means[rounds >= stop], alpha=0.45, **look)
    axes.plot(kept, np.interp(kept, epochs, means), **canvas.point(arm))
