"""A site's pictures of one trained model: its surest hits and misses, and explanations of an example of each class."""

from typing import ClassVar

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.evaluation_settings import Explain
from fedstudy.evaluation.scoring.scores import Held, logits_of, opened
from fedstudy.explain.pictures.gallery import Drawn, Gallery, Index
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.files import folder_name
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.models.model import Predictor, Recipe
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.seeds import generator

_PARTS = {Part.TEST: "test", Part.VALIDATION: "validation", Part.TRAIN: "training"}


class DrawExamples(Task[Drawn]):
    release: ClassVar = "summary"
    leaves: ClassVar = "word that it has drawn heat maps and examples, which stay at the site"

    arm: str
    trials: list[Trial]
    predictors: list[Held]
    explain: Explain
    strata: list[int]  # those to explain here
    number: int  # the trial's, from 1

    def within(self, site: Site) -> bool:
        drawable = isinstance(site.arm(self.arm, Recipe).model, ImageNetwork)
        return drawable and len(self.trials) == len(self.predictors) == 1 and 1 <= self.number <= 100

    def run(self, site: Site) -> Drawn:
        recipe, predictor = site.arm(self.arm, Recipe), opened(site, self.predictors[0])
        part = next(part for part in _PARTS if len(site.rows(self.trials[0], part)) or part == Part.TRAIN)
        logits, inputs = logits_of(site, recipe, self.trials, predictor, part)
        assert inputs.pixels
        title = f"{self.arm}, the winner of selection stage {recipe.stage}" if recipe.stage else self.arm
        folder = site.pictures / folder_name(f"{title}, trial {self.number}")
        drawing = _Drawing(
            site,
            Gallery(folder, Index(site=site.name, scans=site.schema.kind == "volume", arm=title)),
            inputs.pixels[0],
            inputs.labels[0],
            site.schema.outcome.risks(logits[0]),
            site.schema.outcome.called(logits[0], predictor.bars(recipe.threshold)[0]),
            f"{_PARTS[part]} rows at {site.name}",
        )
        if self.number == 1 and not recipe.stage:
            drawing.hits_and_misses(title)
        if self.explain.methods:
            drawing.explanations(self, recipe, predictor, title)
        drawing.gallery.close()
        return Drawn()


class _Drawing:
    def __init__(
        self, site: Site, gallery: Gallery, pixels: Pixels, labels: Ints, risks: Floats, called: Ints, where: str
    ) -> None:
        self.site, self.gallery, self.pixels, self.where = site, gallery, pixels, where
        self.labels, self.risks, self.called = labels, risks, called

    def _said(self, row: int) -> str:
        return f"called {self.site.schema.outcome.strata[self.called[row]]} ({self.risks[row, self.called[row]]:.0%})"

    def hits_and_misses(self, title: str) -> None:
        from fedstudy.explain.pictures.explainer import plain

        surest, most = np.argsort(-self.risks.max(axis=1), kind="stable"), 3 if self.pixels.box else 6
        for name, wanted in (("Hits", True), ("Misses", False)):
            rows = surest[(self.called == self.labels)[surest] == wanted]
            # Each class in turn, or the surest would all be of the easiest.
            turns = np.array(
                [(self.labels[rows[:at]] == self.labels[row]).sum() for at, row in enumerate(rows[:2_000])]
            )
            for row in rows[np.argsort(turns, kind="stable")[:most]].tolist():
                caption = f"{self.site.schema.outcome.strata[self.labels[row]]}, {self._said(row)}"
                self.gallery.add(plain(self.pixels, row, 128), "hits", f"{title}: {self.where}", name, caption=caption)

    def explanations(self, task: DrawExamples, recipe: Recipe, predictor: Predictor, title: str) -> None:
        from fedstudy.explain.pictures.explainer import Explainer, plain, save_in_geometry

        site, pixels, gallery, explain = self.site, self.pixels, self.gallery, task.explain
        assert isinstance(recipe.model, ImageNetwork)
        explainer = Explainer(recipe.model, predictor, pixels, site.place)
        # By chance and not by the model, so that every arm and trial shows the same images, flattering or not.
        order = generator(site.seed_of(site.place), "examples", code(site.name)).permutation(len(pixels))
        for label, name in enumerate(site.schema.outcome.strata):
            rows = order[self.labels[order] == label][: explain.examples * (label in task.strata)]
            for count, row in enumerate(rows.tolist(), 1):
                example = name if explain.examples == 1 else f"{name}, example {count}"
                if not pixels.box:
                    panel = f"{title}: {self.where}"
                    gallery.add(plain(pixels, row), "explanations", panel, example, "Image", self._said(row))
                for found in explainer.explain(row, label, explain.methods, explain.samples):
                    if found.last_map is not None:
                        gallery.index.last_map = found.last_map
                    for view, picture in found.pictures.items():
                        if not pixels.box:
                            gallery.add(picture, "explanations", panel, example, view)
                            continue
                        place = f"{view} of a scan of {example}, from {self.where}", title, f"Trial {task.number}"
                        path = gallery.add(picture, "explanations", *place, self._said(row))
                        if task.number == 1:
                            named = path.with_name(folder_name(f"{example}, {found.method}.nii.gz"))
                            save_in_geometry(found.evidence, pixels, row, named)
