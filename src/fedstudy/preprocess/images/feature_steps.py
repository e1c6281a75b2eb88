"""The steps that are fitted to the features of images: which of them enough patients differ in, and their scale.

A feature after a ReLU can be 0 for all but one patient. Its sums would then be that patient's, as a rare level's are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, State, count_distinct, first_rows, rows_of_each
from fedstudy.data.records import Rows
from fedstudy.federation.limits import Rules
from fedstudy.preprocess.other_sites import is_exposed, reached
from fedstudy.preprocess.rare import commonest, groups_of
from fedstudy.preprocess.step import FromSums

USED, CENTRE, SPREAD = "image_used", "image_centre", "image_spread"
_ROUNDING = 1e-5  # features are float32, so a smaller spread beside their mean is only rounding


def _rare(features: Floats, patients: Ints, min_count: int) -> Iterator[tuple[int, float, int]]:
    """Yields each feature in which under min_count patients differ, with its commonest value and their number."""
    # Most features are cleared at a glance: among min_count + 1 different values, at most one is the commonest.
    glance = np.sort(features[first_rows(patients)[: 4 * min_count]], axis=0)
    for at in np.flatnonzero((np.diff(glance, axis=0) != 0).sum(axis=0) < min_count).tolist():
        value, (_, away, _) = commonest(features[:, at], patients)
        if away < min_count:
            yield at, value, int(away)


def without_rare_values(rows: Rows, strata: int, min_count: int, by_stratum: bool) -> Rows:
    """Gives every row a feature's commonest value, where too few of these rows' patients have another."""
    features = rows.features.copy()
    for group in groups_of(rows, strata, by_stratum):
        for at, value, _ in _rare(rows.features[group], rows.patients[group], min_count):
            features[group, at] = value
    return replace(rows, features=features)


def copied(own: Rows, features: Floats, strata: int, min_count: int, by_stratum: bool) -> Floats:
    """Returns the features of the rows' copies. One that is rare among a site's copies keeps the originals' values.

    Only the originals were screened, and two arms' sums can differ by just the copies.
    """
    features, groups = features.copy(), list(groups_of(own, strata, by_stratum))
    for _, of_site in rows_of_each(own.sites):
        for group in (of_site[of[of_site]] for of in groups):
            for at, _, _ in _rare(features[group], own.patients[group], min_count):
                features[group, at] = own.features[group, at]
    return features


class FeatureStep(FromSums):
    """A step whose rows hold only their images' features."""


@dataclass(frozen=True)
class ScreenFeatures(FeatureStep):
    """Decides from counts of patients which features may be summed. A site's count stops at min_count."""

    strata: int
    rules: Rules
    screened: bool  # False for a site's own model, which keeps the rule only where it is large enough to be saved

    sums = "counts of the patients who differ in each of the images' features"

    def summarise(self, state: State, rows: Rows) -> State:
        least, groups = self.rules.min_count, groups_of(rows, self.strata, self.rules.by_stratum)
        away = np.zeros((len(groups), rows.features.shape[1]), dtype=np.int64)
        # Each site has its own commonest value. The pool counts site by site too, so that it keeps the same features.
        for _, own in rows_of_each(rows.sites):
            for total, group in zip(away, (own[of[own]] for of in groups), strict=True):
                total += least
                for at, _, patients in _rare(rows.features[group], rows.patients[group], least):
                    total[at] -= least - patients
        counts = {"away": away, "patients": np.array([count_distinct(rows.patients[group]) for group in groups])}
        return counts | {"reached": reached(away, least)} if self.rules.sent_back else counts

    def update(self, state: State, sums: State) -> State:
        safe = sums["away"] >= self.rules.min_count
        if "reached" in sums:
            safe &= ~is_exposed(sums["reached"])
        used: Mask = np.asarray(safe[sums["patients"] > 0].all(axis=0))
        return state | {USED: used | (not self.screened and bool(sums["patients"].sum() < self.rules.min_rows))}


@dataclass(frozen=True)
class FeatureMoments(FeatureStep):
    """Finds the means and SDs in one pass. Squares of float32 values lose nothing that matters in float64."""

    sums = "sums of the images' features and of their squares"

    def summarise(self, state: State, rows: Rows) -> State:
        features = rows.features * state.get(USED, True)
        return {"rows": np.array(len(rows)), "sum": features.sum(axis=0), "squares": (features**2).sum(axis=0)}

    def update(self, state: State, sums: State) -> State:
        centre, squares = (sums[name] / max(float(sums["rows"]), 1) for name in ("sum", "squares"))
        spread = np.sqrt(np.maximum(squares - centre**2, 0))
        return state | {CENTRE: centre, SPREAD: spread * (spread > _ROUNDING * np.abs(centre))}
