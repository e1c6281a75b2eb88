"""Cuts an arm's trials into batches that fit in memory."""

import math

from fedstudy.data.splits import Trial
from fedstudy.evaluation.counts import FINE
from fedstudy.experiment.survey import Survey
from fedstudy.methods.ensemble import Ensemble
from fedstudy.methods.method import Arm
from fedstudy.preprocess.pipeline import Pipeline

# A constant, not the machine's free memory, because the size of a batch can change rounding.
BATCH_BYTES = 1_000_000_000


def batches(survey: Survey, arm: Arm) -> list[list[Trial]]:
    """The trials in as few even batches as the memory budget allows."""
    schema, trials = survey.variant.schema, survey.variant.evaluation.trials()
    if schema.kind != "table":
        return [[trial] for trial in trials]
    width, classes = Pipeline(schema, arm.preprocess).width, len(schema.classes)
    parameters, units = arm.model.size(width, classes)
    rows = sum(site.size for site in survey.sites.values())
    if arm.training.balance:
        # The balanced rows are kept beside the others, and SMOTE can bring every class up to the largest.
        rows *= 1 + (
            math.ceil(classes / min(arm.training.balance.ratio, 1)) if arm.training.balance.method == "smote" else 1
        )
    # Inputs at the sites and in the pool, and in float64 while scoring; copies of the weights; score histograms.
    each = rows * (16 * width + 16 * units + 64) + 128 * parameters + 64 * FINE * classes
    each += 32 * parameters * len(survey.training) * isinstance(arm.method, Ensemble)
    count = math.ceil(len(trials) / max(BATCH_BYTES // each, 1))
    return [trials[len(trials) * at // count : len(trials) * (at + 1) // count] for at in range(count)]
