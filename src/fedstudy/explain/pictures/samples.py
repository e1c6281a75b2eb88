"""Draws a site's own images for checking by eye: samples or slices, augmentation, and a simulated scanner's shift."""

from dataclasses import replace
from typing import ClassVar

from fedstudy.codes import code
from fedstudy.data.imaging.bags import images_of
from fedstudy.explain.pictures.captions import stratum_names
from fedstudy.explain.pictures.gallery import Drawn, Gallery, Index, Position
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.models.predictor import Recipe
from fedstudy.preprocess.images.augment import Augment
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.seeds import generator

SAMPLES = 6  # of each stratum
MOST_SCANS = 200
_SIDE = 96


class DrawSamples(Task[Drawn]):
    release: ClassVar = "summary"
    leaves: ClassVar = "word that it has drawn galleries of its images, which stay at the site"

    arm: str
    presets: bool  # whether to show augmentation here

    def within(self, site: Site) -> bool:
        return site.schema.modality.gallery is not None

    def run(self, site: Site) -> Drawn:
        from fedstudy.explain.pictures.displays import display_of

        records, recipe, modality = site.cohort.records, site.arm(self.arm, Recipe), site.schema.modality
        labels, strata = records.labels, stratum_names(site.schema.outcome)
        assert records.images is not None and modality.gallery
        # A bag's images are in the order of their digests, so its first is as good as one drawn at random.
        images = [next(images_of(held)) for held in records.images.tolist()]
        gallery = Gallery(site.pictures / "images", Index(site=site.name, scans=modality.gallery == "slices"))
        rng = generator(site.seed_of(site.place), "samples", code(site.name))
        order = rng.permutation(len(records))
        if gallery.index.scans:
            rows = sorted(order[:MOST_SCANS].tolist(), key=lambda row: (labels[row], images[row].row))
            shown = {row: f"row {images[row].row}" if images[row].row else "" for row in rows}
            gallery.index.positions = [
                Position(label=label, **{axis: round(image.entry.facts[axis], 3) for axis in "xyz"})
                for label, image in zip(labels.tolist(), images, strict=True)
                if "x" in image.entry.facts
            ]
        else:
            shown = {row: "" for label in range(len(strata)) for row in order[labels[order] == label][:SAMPLES]}
        for row, caption in shown.items():
            picture = display_of(Pixels.alone(images[row], recipe.preprocess)).plain(0, _SIDE)
            gallery.add(picture, modality.gallery, site.name, strata[labels[row]], caption=caption)
        first = images[order[0]]
        for title, image in (("As stored", replace(first, curve=())), ("Shifted", first)) if first.curve else ():
            picture = display_of(Pixels.alone(image, recipe.preprocess)).plain(0, _SIDE)
            gallery.add(picture, "shift", "", f"{site.name}, {len(first.curve)} control points", title)
        if self.presets:
            display, used = display_of(Pixels.alone(first, recipe.preprocess)), recipe.training.augment or Augment()
            gallery.add(display.plain(0, _SIDE), "augmentation", "", "none")
            for preset in modality.augmentations:
                for picture in display.augmented(Augment(preset=preset, probability=used.probability), rng, _SIDE):
                    gallery.add(picture, "augmentation", "", preset)
        gallery.close()
        return Drawn()
