"""Cuts an arm's trials into batches that fit in memory."""

import math

from fedstudy.data.cohort.splits import Trial
from fedstudy.methods.method import Arm
from fedstudy.models.losses.loss import loss_kind
from fedstudy.outcomes.counts import FINE
from fedstudy.results.site_summary import SiteSummary

# This is a constant, and not the machine's free memory, because the size of a batch can change rounding.
BATCH_BYTES = 1_000_000_000


def batches(summary: SiteSummary, arm: Arm, trials: list[Trial] | None = None) -> list[list[Trial]]:
    """Returns these trials, or else all the study's, in as few even batches as fit the memory budget."""
    schema, trials = arm.own_schema(summary.variant.schema), trials or summary.variant.evaluation.trials()
    if not (schema.predictors or arm.preprocess.embedding):
        # Images are fed from disk, to one trial at a time.
        return [[trial] for trial in trials]
    count = math.ceil(len(trials) / max(BATCH_BYTES // trial_bytes(summary, arm), 1))
    return [trials[len(trials) * at // count : len(trials) * (at + 1) // count] for at in range(count)]


def share_of_memory(summary: SiteSummary, arm: Arm, trials: int) -> float:
    """Returns the share of the budget that so many trials take. Images that are fed from disk take all of it."""
    if not (arm.own_schema(summary.variant.schema).predictors or arm.preprocess.embedding):
        return 1.0
    return trials * trial_bytes(summary, arm) / BATCH_BYTES


def trial_bytes(summary: SiteSummary, arm: Arm) -> int:
    """Returns about how much memory one trial of an arm on tables takes."""
    schema = arm.own_schema(summary.variant.schema)
    width, strata = arm.pipeline(summary.variant.schema).width, len(schema.outcome.strata)
    parameters, units = arm.model.size(width, schema.outcome.outputs)
    rows = sum(site.size for site in summary.sites.values()) * (1 + len(arm.preprocess.each_copy))
    if balance := arm.training.balance:
        # The balanced rows are kept beside the others, and SMOTE can bring every class up to the largest.
        rows *= 1 + (math.ceil(strata / min(balance.ratio, 1)) if balance.method == "smote" else 1)
    # A trial holds its inputs (at the sites, in the pool and while scoring), copies of its weights, and histograms.
    each = rows * (16 * width + 16 * units + 64) + 128 * parameters + 64 * FINE * strata
    each += 8 * rows * schema.outcome.outputs * loss_kind(schema.outcome).periods  # targets, at a site and in the pool
    each += 32 * parameters * len(summary.training) * arm.method.has_votes
    if arm.preprocess.imputes_by_models:
        # Each completed set has its own fit and values, and each column's imputation model sends a Hessian.
        each += arm.preprocess.imputations * (128 * parameters + 4 * rows * len(schema.columns)) + 64 * width**3
    return each
