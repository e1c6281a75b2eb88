"""Figures about an imaging study's data: its classes at each site, and where its tumours lie."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedstudy.explain.pictures.gallery import Position
from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.view import Arm, View, rows_of
from fedstudy.report.words import count

_PLANES = {"From above": ("x", "y"), "From behind": ("x", "z"), "From the right": ("y", "z")}
_AXES = {"x": "left to right", "y": "back to front", "z": "bottom to top"}


def class_counts(view: View) -> Iterator[Picture]:
    if view.kind == "table":
        return
    labelled = view.tables.cohort[view.tables.cohort["section"] == "label"]
    counts = {(site, name): records for site, name, records in rows_of(labelled, "site", "level", "value")}
    sites, cut = canvas.first_panels(list(view.record.sites), "Table 1")
    labels = [canvas.fitted(name, 130) for name in view.classes]
    figure, grid = canvas.panels(
        sites, "Records", height=max(12 * len(labels), 30), left=max(map(canvas.text_width, labels)), gap=24
    )
    most = np.nanmax([1, *(counts[site, name] for site in sites for name in view.classes)])
    for site, axes in zip(sites, grid, strict=True):
        own = [counts[site, name] for name in view.classes]
        bars = axes.barh(range(len(own)), np.nan_to_num(own), 0.7, color="#74b0d9")
        axes.bar_label(bars, list(map(count, own)), padding=2, size=8)
        axes.set(ylim=(len(own) - 0.4, -0.6), xlim=(0, most * 1.3), yticks=[])
        axes.locator_params(axis="x", nbins=3, integer=True)
        if axes.get_position().x0 == grid[0].get_position().x0:
            axes.set_yticks(range(len(labels)), labels, size=8)
    yield canvas.finished(figure, "classes", "Classes at each site", f"All panels have one scale.{cut}")


def tumour_positions(view: View, positions: Sequence[Position]) -> Iterator[Picture]:
    if not positions:
        return
    looks = {name: canvas.mark(Arm(name, at, {})) for at, name in enumerate(view.classes)}
    figure, grid = canvas.panels(list(_PLANES), "", keys=looks)
    for (across, up), axes in zip(_PLANES.values(), grid, strict=True):
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.set_xlabel(_AXES[across], size=8, labelpad=1)
        axes.set_ylabel(_AXES[up], size=8, labelpad=1)
        for label, look in enumerate(looks.values()):
            own = [one for one in positions if one.label == label]
            axes.plot(*([getattr(one, axis) for one in own] for axis in (across, up)), **look)
    caption = (
        "Each mask’s centre, as a share of the way across its own scan. The scans are not registered to an atlas, so "
        "positions compare only where the fields of view are alike."
    )
    yield canvas.finished(figure, "positions", "Tumour positions by class", caption)
