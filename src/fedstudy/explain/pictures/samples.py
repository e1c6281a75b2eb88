"""A site's pictures of its own images, for checking by eye: samples, slices, augmentation and a simulated scanner."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.codes import code
from fedstudy.data.imaging.cache import rendered
from fedstudy.data.records import Records
from fedstudy.explain.pictures.gallery import Drawn, Gallery, Index, Position
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.models.model import Recipe
from fedstudy.preprocess.images.augment import PRESETS, Augment
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.seeds import generator

SAMPLES = 6  # of each class
MOST_SCANS = 200
_SIDE = 96


class DrawSamples(Task[Drawn]):
    release: ClassVar = "summary"
    leaves: ClassVar = "word that it has drawn galleries of its images, which stay at the site"

    arm: str
    presets: bool  # whether to show augmentation here

    def within(self, site: Site) -> bool:
        return site.schema.kind != "table"

    def run(self, site: Site) -> Drawn:
        records, recipe = site.cohort.records, site.arm(self.arm, Recipe)
        assert records.images is not None
        gallery = Gallery(site.pictures / "images", Index(site=site.name, scans=site.schema.kind == "volume"))
        rng = generator(site.seed_of(site.place), "samples", code(site.name))
        order = rng.permutation(len(records))

        def alone(row: int) -> Pixels:
            """A scan fills its own picture."""
            assert records.images is not None
            images, settings = records.images[row : row + 1], recipe.preprocess
            box = rendered(images, settings.rendering())[0].shape if settings.spacing else ()
            return Pixels(images, settings, box)

        from fedstudy.explain.pictures.explainer import plain

        if site.schema.kind == "volume":
            lines = [image.row for image in records.images.tolist()]
            for row in sorted(order[:MOST_SCANS].tolist(), key=lambda row: (records.labels[row], lines[row])):
                line, name = lines[row], site.schema.outcome.strata[records.labels[row]]
                gallery.add(plain(alone(row), 0), "slices", site.name, name, caption=f"row {line}" if line else "")
            gallery.index.positions = _positions(records)
        else:
            for label, name in enumerate(site.schema.outcome.strata):
                for row in order[records.labels[order] == label][:SAMPLES].tolist():
                    gallery.add(plain(alone(row), 0, _SIDE), "samples", site.name, name)
        first = alone(int(order[0]))
        if first.images[0].curve:
            unbent = replace(first, images=np.array([replace(first.images[0], curve=())]))
            for title, pixels in (("As stored", unbent), ("Shifted", first)):
                row_name = f"{site.name}, {len(first.images[0].curve)} control points"
                gallery.add(plain(pixels, 0, _SIDE), "shift", "", row_name, title)
        if self.presets:
            _augmentation(gallery, site, first, recipe.training.augment or Augment(), rng)
        gallery.close()
        return Drawn()


def _positions(records: Records) -> list[Position]:
    assert records.images is not None
    each = zip(records.labels.tolist(), (image.entry.facts for image in records.images.tolist()), strict=True)
    return [Position(label=label, **{axis: round(own[axis], 3) for axis in "xyz"}) for label, own in each if "x" in own]


def _augmentation(gallery: Gallery, site: Site, pixels: Pixels, used: Augment, rng: np.random.Generator) -> None:
    """Each preset, on one image."""
    import torch

    from fedstudy.explain.pictures import painting
    from fedstudy.explain.pictures.explainer import plain
    from fedstudy.models.imaging.device import seeded
    from fedstudy.models.imaging.feed import normalised_scans
    from fedstudy.preprocess.images.augment_pictures import augmented_pictures
    from fedstudy.preprocess.images.augment_scans import augmented_scans

    gallery.add(plain(pixels, 0, _SIDE), "augmentation", "", "none")
    spacing = pixels.rendering.spacing
    if pixels.box:
        # With room to move, as among larger scans.
        pixels = replace(pixels, box=tuple(side + 16 for side in pixels.box))
    batch = torch.from_numpy(pixels.batch(np.zeros(3 if pixels.box else SAMPLES, dtype=np.int64)))
    for preset in PRESETS[site.schema.kind]:
        augment = Augment(preset=preset, probability=used.probability)
        if pixels.box:
            with seeded(int(rng.integers(2**63))):
                scans = augmented_scans(normalised_scans(batch[:, None], pixels.settings), spacing, augment, rng)
            each = [painting.slices((scan - scan.min()) / (np.ptp(scan) or 1), spacing) for scan in scans[:, 0].numpy()]
        else:
            each = [painting.as_picture(one, _SIDE) for one in augmented_pictures(batch, augment, rng).numpy()]
        for picture in each:
            gallery.add(picture, "augmentation", "", preset)
