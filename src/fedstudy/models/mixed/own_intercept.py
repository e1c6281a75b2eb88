"""A training site's own shrunken intercept. The site works it out from its training rows whenever it needs it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from fedstudy.arrays import Floats, pick
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.models.mixed.random_intercepts import RandomIntercepts
from fedstudy.models.predictor import Predictor, Recipe
from fedstudy.models.summed import TrainingRows


def own_intercepts(site: Site, recipe: Recipe, trials: Sequence[Trial], predictor: Predictor) -> Iterator[Floats]:
    """Yields each trial's intercept and its SD given the rows, or NaN where the site had no training row."""
    model, pipeline = recipe.model, recipe.pipeline(site.schema)
    assert isinstance(model, RandomIntercepts)
    for at, rows in enumerate(pipeline.training_rows(site, predictor.preprocessing, trials)):
        features = pipeline.apply(pick(predictor.preprocessing, at), rows.features, rows.groups)
        own = TrainingRows(features, rows.labels, rows.patients, rows.sites, partial(np.ones, len(rows)), rows.values)
        yield model.own_intercept(pick(predictor.weights, at), own) if len(rows) else np.full(2, np.nan)


def with_own_intercept(site: Site, recipe: Recipe, trials: Sequence[Trial], predictor: Predictor) -> Predictor:
    """Returns the predictor as it is used at this site. One that it was not trained on counts as a new site."""
    model, weights = recipe.model, predictor.weights
    if site.place is None or recipe.is_given or not (isinstance(model, RandomIntercepts) and model.is_random):
        return predictor
    if not weights["site_variance"].any():
        return predictor
    own = np.array(list(own_intercepts(site, recipe, trials, predictor)))[:, 0]
    changes = {"own_intercept": np.nan_to_num(own), "site_variance": weights["site_variance"] * np.isnan(own)}
    return predictor.with_weights(weights | changes)
