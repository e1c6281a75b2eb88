"""Carries a regression's fits on all completed sets side by side, so that they take no more round trips than one.

While they are fitted, the first axis of a predictor's weights is the fit and not the trial, and `_FIT` says whose each
is. Without multiple imputation it is absent, and every function here leaves one fit for each trial.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fedstudy.arrays import Ints, State, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.site import Site
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.models.regression.pooling.pooled_fit import pooled_fit
from fedstudy.models.regression.regression import Regression
from fedstudy.preprocess.imputation.chained_equations import SETS
from fedstudy.preprocess.pipeline import Pipeline

_FIT = "trial_and_set"  # [fit, 2]: the places of its trial and of its completed set


def side_by_side(model: Model, start: Predictor) -> Predictor:
    """Repeats each trial's weights for each of its completed sets, if the model is fitted on those."""
    if not (isinstance(model, Regression) and SETS in start.preprocessing):
        return start
    fits = np.array([(at, own) for at, sets in enumerate(start.preprocessing[SETS]) for own in range(sets)])
    return start.with_weights(pick(start.weights, fits[:, 0]) | {_FIT: fits})


def to_send(predictor: Predictor, fits: Ints, names: Sequence[str]) -> tuple[Predictor, Ints]:
    """Returns the named arrays of these fits with their trials' preprocessing, and the places of those trials."""
    weights = {name: predictor.weights[name] for name in names}
    if _FIT not in predictor.weights:
        return predictor.with_weights(weights).of_trials(fits), fits
    places, sets = predictor.weights[_FIT][fits].T
    trials, places = np.unique(places, return_inverse=True)
    weights = pick(weights, fits) | {_FIT: np.column_stack([places, sets])}
    return predictor.with_weights({}).of_trials(trials).with_weights(weights), trials


def rows_of_fits(
    pipeline: Pipeline, site: Site, predictor: Predictor, trials: Sequence[Trial]
) -> Iterator[tuple[Trial, State, Rows]]:
    """Yields each fit's trial, preprocessing and training rows.

    The preprocessing also names the set, so that whatever is keyed by it, such as secret weights, is the fit's own.
    """
    fitted = predictor.preprocessing
    if _FIT not in predictor.weights:
        for at, rows in enumerate(pipeline.training_rows(site, fitted, trials)):
            yield trials[at], pick(fitted, at), rows
        return
    (places, numbers), imputation = predictor.weights[_FIT].T, pipeline.imputation
    assert imputation, "nothing else completes sets"
    for at, sets in enumerate(pipeline.completed(site, fitted, trials)):
        # Completed rows need none of the imputation's many arrays.
        state = imputation.unfitted(pick(fitted, at)) | {"joint_seed": fitted["joint_seed"][at]}
        for number in numbers[places == at].tolist():
            yield trials[at], state | {"completed_set": np.array(number)}, sets[number]


def pooled(predictor: Predictor) -> Predictor:
    """Returns one fit for each trial, by Rubin's rules."""
    if _FIT not in predictor.weights:
        return predictor
    weights, places = dict(predictor.weights), predictor.weights[_FIT][:, 0]
    del weights[_FIT]
    each = ([pick(weights, fit) for fit in np.flatnonzero(places == at).tolist()] for at in np.unique(places))
    return predictor.with_weights(stack(list(map(pooled_fit, each))))
