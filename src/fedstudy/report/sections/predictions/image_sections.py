"""The sections that show a study's images, and what the models made of some of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedstudy.report import canvas
from fedstudy.report.canvas import Look, Picture
from fedstudy.report.section import Section
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import count

_PLANES = {"From above": ("x", "y"), "From behind": ("x", "z"), "From the right": ("y", "z")}
_AXES = {"x": "left to right", "y": "back to front", "z": "bottom to top"}


def stratum_counts(text: OutcomeText) -> Iterator[Picture]:
    view = text.view
    if not view.schema.named_strata:
        return
    sites, cut = view.largest(list(view.record.sites), "Table 1")
    classes, label = view.outcome.strata, view.schema.label
    counts = [[view.cohort[site, "label", label, name, "count"] for name in classes] for site in sites]
    labels = [canvas.fitted(text.level(name), 130) for name in classes]
    figure, grid = canvas.row_panels(sites, "Records", labels, max(12 * len(labels), 30), size=8)
    most = np.nanmax([1, *np.ravel(counts)])
    for own, axes in zip(counts, grid, strict=True):
        bars = axes.barh(range(len(own)), np.nan_to_num(own), 0.7, color="#74b0d9")
        axes.bar_label(bars, list(map(count, own)), padding=2, size=8)
        axes.set_xlim(0, most * 1.3)
        axes.locator_params(axis="x", nbins=3, integer=True)
    title = text.counts_title
    yield canvas.finished(figure, "classes", title, f"All panels have one scale.{cut}")


def tumour_positions(text: OutcomeText) -> Iterator[Picture]:
    view, title = text.view, "Tumour positions" + (text.strata and f" by {text.strata}")
    if not view.album.positions:
        return
    looks = {text.level(name): Look(name, at).hollow for at, name in enumerate(view.outcome.strata)}
    figure, grid = canvas.panels(list(_PLANES), "", keys=looks)
    for (across, up), axes in zip(_PLANES.values(), grid, strict=True):
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        axes.set_xlabel(_AXES[across], size=8, labelpad=1)
        axes.set_ylabel(_AXES[up], size=8, labelpad=1)
        for label, look in enumerate(looks.values()):
            own = [one for one in view.album.positions if one.label == label]
            axes.plot(*([getattr(one, axis) for one in own] for axis in (across, up)), **look)
    caption = (
        "Each mask’s centre, as a share of the way across its own scan. The scans are not registered to an atlas, so "
        "positions compare only where the fields of view are alike."
    )
    yield replace(canvas.finished(figure, "positions", title, caption), shows_patients=True)


class Images(Section):
    id = "images"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.heading = f"The {view.schema.modality.plural}"

    @property
    def applies(self) -> bool:
        return bool(self.view.schema.modality.gallery)

    def draw(self) -> list[Picture]:
        return [*stratum_counts(self.outcome_text), *tumour_positions(self.outcome_text)]


class _Examples(Section):
    """Its id is the topic of its pictures in the galleries."""

    @property
    def applies(self) -> bool:
        return self.id in self.view.album.topics


class TellingImages(_Examples):
    id, heading = "telling", "Which images mattered"


class HeatMaps(_Examples):
    id, heading = "explanations", "Explanations"


class HitsAndMisses(_Examples):
    id, heading = "hits", "Hits and misses"
