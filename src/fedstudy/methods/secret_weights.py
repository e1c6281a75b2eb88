"""Keeps one total of cross products from being taken from another, which would show the records that differ."""

import hashlib
from dataclasses import dataclass

import numpy as np

from fedstudy.arrays import Floats, State, distinct_numbers
from fedstudy.data.cohort.splits import FINAL_FIT, Trial
from fedstudy.data.imaging.cache import digests
from fedstudy.data.records import Rows
from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.federation.site import Site
from fedstudy.methods.method import Arm
from fedstudy.preprocess.images.embedded_pipeline import IMAGE
from fedstudy.seeds import generator


@dataclass(frozen=True)
class Secrets:
    """What one fit's `TrainingRows` offer a model.

    The pool sends nothing, yet it draws the weights that its sites would, so that it chooses the same penalty.
    """

    site: Site
    arm: Arm
    trial: Trial
    rows: Rows
    fitted: State
    leaving: bool

    @property
    def _apply(self) -> bool:
        return (self.leaving or self.arm.method.is_pooled) and self.arm.rules.min_count > 1

    def weights(self, draw: int = 0) -> Floats:
        """Draws weights that change whenever the rows do, here or, as the shared preprocessing shows, at another site.

        So no site's rows cancel when one run's total is taken from another's. Draw 0 is only for the first step.
        """
        rows, weights = self.rows, np.ones(len(self.rows))
        if not self._apply or not (draw or self.leaving):
            return weights
        # The pool's figures differ from the sites' totals in their last digits.
        figures = np.concatenate([self.fitted[name] for name in sorted(self.fitted)], axis=None, dtype=np.float64)
        with np.errstate(over="ignore"):
            shared = (np.round(figures, 9) + 0.0).astype(np.float32).tobytes()
        for place in distinct_numbers(rows.sites):
            digest, own = hashlib.sha256(shared), rows.sites == place
            for array in (rows.features, rows.labels, *([] if rows.values is None else [rows.values])):
                digest.update(np.ascontiguousarray(array if own.all() else array[own]).ravel().data)
            purpose = "secret weights", place, digest.hexdigest(), draw
            weights[own] = generator(self.site.seed_of(place), self.trial.draw, *purpose).uniform(0.25, 1.75, own.sum())
        return weights

    def shows_products(self) -> bool:
        """Whether exact cross products may leave: only for the fit that is reported, and on one set of rows."""
        if not self._apply:
            return True
        site, splitting = self.site, self.site.splitting
        assert isinstance(splitting, Evaluation)
        is_reported = self.arm.is_tested and not self.arm.stage
        if not is_reported or self.trial != (FINAL_FIT if splitting.final_fit else Trial(0, 0, 0)):
            return False
        if not site.is_real:
            return True
        (rows,) = self.arm.pipeline(site.schema).row_filter(site).curated([self.trial])
        columns = zip(self.arm.own_schema(site.schema).columns, np.sort(rows.features, axis=0).T, strict=True)
        shown = {name: values.tobytes() for name, values in columns if self.arm.preprocess.shows_columns}
        if self.arm.preprocess.embedding and rows.images is not None:
            shown[IMAGE] = np.sort(digests(rows.images)).tobytes()
        return site.first_products(shown)
