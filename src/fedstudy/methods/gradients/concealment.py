"""Whether the records are many enough to hide in a model's gradients.

Gradients, and so the steps of a fit, lie in the span of the records. With fewer records than inputs, part of a record
then gives the rest exactly. No disguise hides that from a site, which must know the steps to answer them.
"""

import numpy as np

from fedstudy.arrays import State, first_rows
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.site import Site
from fedstudy.methods.method import Arm
from fedstudy.models.regression.regression import Regression
from fedstudy.preprocess.fitted import StrataCounts
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER

RECORDS_AN_INPUT = 2  # a regression among the inputs then still misses half of what is a record's own
_ALIKE = 0.1  # of an input's variance. With less within patients, a patient's further records hide nobody


def records_an_input(rows: Rows, copies: int) -> float:
    """Returns a site's records for each input, or if that is less its patients for each input that is alike in theirs.

    The features are the slopes' columns. Each record is followed by so many `copies`, which count for nothing.
    """
    features, patients = rows.features[:: 1 + copies], rows.patients[:: 1 + copies]
    records, inputs = features.shape
    firsts = first_rows(patients)
    if len(firsts) == records:
        return float(records / max(inputs, 1))
    squares, sizes = np.square(features).sum(axis=0), np.diff(firsts, append=records)
    within = squares - (np.square(np.add.reduceat(features, firsts)) / sizes[:, None]).sum(axis=0)
    alike = int((within / (records - len(firsts)) < _ALIKE * squares / records).sum())
    return min(records / max(inputs, 1), len(firsts) / alike if alike else np.inf)


def looks_too_few(arm: Arm, pipeline: Pipeline, records: list[int], patients: int) -> bool:
    """Foresees from the sites' numbers of training records whether they will find them too few to hide."""
    model, total = arm.model, sum(records)
    hidden = min(records) if arm.rules.apart else total - max(records) or total
    if arm.moves_along_rows:
        return hidden < pipeline.width and not (arm.method.is_solitary or arm.method.is_pooled)
    if not (arm.method.takes_totals and isinstance(model, Regression) and model.can_use_gradients(pipeline)):
        return False
    by_gradients = model.only_gradients(pipeline) or patients < PATIENTS_A_PARAMETER * model.coefficient_count(pipeline)
    return by_gradients and hidden < RECORDS_AN_INPUT * pipeline.width


def spans_few_rows(site: Site, arm: Arm, trials: list[Trial], shared: State | None = None) -> bool:
    """Whether someone could see a network's changes over fewer records than it has inputs.

    With the `shared` preprocessing, the site's part goes into a total. Without, it is seen by itself.
    """
    if not arm.moves_along_rows:
        return False
    pipeline = arm.pipeline(site.schema)
    own = np.array([len(rows) for rows in pipeline.row_filter(site).curated(trials)])
    seen = [own] if shared is None or arm.rules.apart or arm.rules.sampled else []
    if shared is not None:
        total = StrataCounts.of(shared).strata.sum(axis=1)
        seen += [total, total - own]
    return any(((rows > 0) & (rows < pipeline.width)).any() for rows in seen)
