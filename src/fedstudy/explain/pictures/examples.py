"""Draws, at a site, one model's surest hits and misses, and heat maps of examples from each stratum."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.evaluation_settings import Explain
from fedstudy.evaluation.scoring.scores import Held, logits_of, opened
from fedstudy.explain.pictures.captions import Captions, captions_kind
from fedstudy.explain.pictures.gallery import Drawn, Gallery, Index
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.files import folder_name
from fedstudy.models.predictor import Recipe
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
    number: int  # the trial's number, from 1
    at: int = 0  # its place in `trials`

    def within(self, site: Site) -> bool:
        drawable = site.arm(self.arm, Recipe).draws_heat_maps and len(self.predictors) == 1
        return drawable and 0 <= self.at < len(self.trials) and 1 <= self.number <= 100

    def run(self, site: Site) -> Drawn:
        from fedstudy.explain.pictures.displays import display_of
        from fedstudy.explain.pictures.embedding_explainer import explainer_of
        from fedstudy.explain.pictures.explainer import BaseExplainer
        from fedstudy.explain.pictures.telling import Telling

        recipe, trial = site.arm(self.arm, Recipe), self.trials[self.at]
        predictor = opened(site, self.predictors[0]).of_trials(slice(self.at, self.at + 1))
        part = next(part for part in _PARTS if len(site.rows(trial, part)) or part == Part.TRAIN)
        logits, inputs = logits_of(site, recipe, [trial], predictor, part)
        pipeline, outcome, labels = recipe.pipeline(site.schema), site.schema.outcome, inputs.labels[0]
        shown = site.seeing(pipeline.schema).rows(trial, part)
        assert shown.images is not None
        pixels = inputs.pixels[0] if inputs.pixels else Pixels.to_embed(shown.images, recipe.preprocess)
        methods = [method for method in self.explain.methods if method in site.schema.modality.explanations]
        values = np.zeros((len(labels), 0)) if inputs.values is None else inputs.values[0]
        bars = predictor.bars(recipe.threshold)[0]
        captions = captions_kind(outcome)(outcome, predictor, logits[0], bars, labels, values)
        title = f"{self.arm}, the winner of selection stage {recipe.stage}" if recipe.stage else self.arm
        index = Index(site=site.name, scans=site.schema.modality.gallery == "slices", arm=title)
        gallery = Gallery(site.pictures / folder_name(f"{title}, trial {self.number}"), index)
        where, said = f"{_PARTS[part]} rows at {site.name}", captions.said
        if pixels.are_bags:
            telling, examples = Telling(recipe.model, predictor, pipeline, shown, pixels, site.place), []
            for row, example in self._examples(site, captions):
                examples.append(row)
                if self.number == 1:
                    telling.draw(
                        gallery, row, captions.explained_for(row), f"{title}: {where}", f"{example}, {said(row)}"
                    )
            # From here on, a record is shown by its weightiest image.
            examples += [row for rows in captions.telling().values() for row in rows[: display_of(pixels).in_a_row]]
            pixels = telling.foremost({row: captions.explained_for(row) for row in examples})
        display = display_of(pixels)

        def hits_and_misses() -> None:
            for name, rows in captions.telling().items():
                for row in rows[: display.in_a_row]:
                    caption = f"{captions.truth(row)}, {said(row)}"
                    gallery.add(display.plain(row, 128), "hits", f"{title}: {where}", name, caption=caption)

        def explanation(explainer: BaseExplainer, row: int, example: str) -> None:
            if display.beside_plain:
                gallery.add(display.plain(row), "explanations", f"{title}: {where}", example, "Image", said(row))
            label = captions.explained_for(row)
            for found in explainer.explain(row, label, methods, self.explain.samples):
                if found.last_map is not None:
                    index.last_map, index.signed = found.last_map, found.signed
                for view, picture in found.pictures.items():
                    if display.beside_plain:
                        gallery.add(picture, "explanations", f"{title}: {where}", example, view)
                        continue
                    panel = f"{view} of a scan of {example}, from {where}"
                    path = gallery.add(picture, "explanations", panel, title, f"Trial {self.number}", said(row))
                    if self.number == 1:
                        name = folder_name(f"{example}, {found.method}{display.suffix}")
                        display.save(row, found.evidence, path.with_name(name))

        if self.number == 1 and not recipe.stage:
            hits_and_misses()
        if methods:
            explainer = explainer_of(recipe.model, predictor, pipeline, pixels, shown.features, site.place)
            for row, example in self._examples(site, captions):
                explanation(explainer, row, example)
        gallery.close()
        return Drawn()

    def _examples(self, site: Site, captions: Captions) -> Iterator[tuple[int, str]]:
        """Yields each row to explain, with its name. They are drawn by chance, so every arm shows the same images."""
        order = generator(site.seed_of(site.place), "examples", code(site.name)).permutation(len(captions.labels))
        for stratum, name, members in captions.groups():
            rows = order[np.isin(order, members)][: self.explain.examples * (stratum in self.strata)]
            for count, row in enumerate(rows.tolist(), 1):
                yield row, name if self.explain.examples == 1 else f"{name}, example {count}"
