"""Counts of a site's images that are there more than once in a way that matters."""

from collections.abc import Sequence

import numpy as np

from fedstudy.data.cohort.splits import Trial
from fedstudy.data.imaging.cache import unmasked_digests
from fedstudy.data.imaging.copies import in_two_classes
from fedstudy.data.records import Part
from fedstudy.federation.site import Site

IN_TRAINING, IN_TWO_CLASSES, AT_OTHER_SITES = "copies_in_training", "copies_in_two_classes", "copies_at_other_sites"


def copies_at(site: Site, trials: Sequence[Trial]) -> dict[str, int]:
    records = site.cohort.records
    if records.images is None:
        return {}
    leaked = [0]
    if len(np.unique(unmasked_digests(records.images))) < len(records):
        leaked = [_in_an_earlier_part(site, trial) for trial in trials if not trial.seed]
    return {IN_TRAINING: max(leaked), IN_TWO_CLASSES: in_two_classes(records.images, records.labels)}


def _in_an_earlier_part(site: Site, trial: Trial) -> int:
    """Test images that were trained or validated on, and validation images that were trained on."""
    train, validation, test = (unmasked_digests(np.asarray(site.rows(trial, part).images)) for part in Part)
    return int(np.isin(validation, train).sum() + np.isin(test, np.concatenate([train, validation])).sum())
