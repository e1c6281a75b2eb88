"""The effect of each splined column against its median, with a pointwise 95% interval."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fedstudy.arrays import Floats, Mask, State
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.estimates import Estimates
from fedstudy.models.regression.terms.designed import Designed
from fedstudy.models.regression.terms.knot_search import HIGHEST, LOWEST, MEDIAN, Knots, searched_columns
from fedstudy.models.regression.terms.spline_basis import FEWEST_KNOTS
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.pipeline import Pipeline

_POINTS = 41


class Curve(NamedTuple):
    """Arrays are [point], on the scale of the coefficients. They are 0 at the reference."""

    column: str
    given: str  # the values of the columns that it interacts with, such as "sex=male"
    outcome: str
    reference: float
    values: Floats
    is_knot: Mask
    estimates: Floats
    std_errors: Floats
    reach: Floats  # half the interval's width


def spline_curves(model: Designed, pipeline: Pipeline, preprocessing: State, fit: Estimates) -> Iterator[Curve]:
    """Yields one trial's curves. One that needs a term with no estimate is left out."""
    if not model.splines:
        return
    found, places = Knots.of(preprocessing), list(pipeline.schema.columns)
    design = replace(model.design(pipeline, preprocessing), knots=found.knots)
    names = [term.name for term in design.named_slopes(pipeline, Scaling.of(preprocessing))]
    slopes = {(one.outcome, one.name): at for at, one in enumerate(fit.estimands) if one.kind == "slope"}
    for spline, knots, marks in zip(model.splines, found.knots, found.landmarks, strict=False):
        knots = knots[(marks[LOWEST] <= knots) & (knots <= marks[HIGHEST]) & (len(set(knots)) >= FEWEST_KNOTS)]
        values = np.unique([*np.linspace(marks[LOWEST], marks[HIGHEST], _POINTS), *knots, marks[MEDIAN]])
        for given, patient in _patients(model, pipeline, preprocessing, spline.column).items():
            features = np.tile(patient, (len(values), 1))
            features[:, places.index(spline.column)] = values
            changes = _unscaled(design, pipeline, preprocessing, features)
            changes = changes - changes[values == marks[MEDIAN]]
            needed = np.flatnonzero(changes.any(axis=0))
            for outcome in dict.fromkeys(outcome for outcome, _ in slopes) if len(needed) else ():
                own, weights = [slopes[outcome, names[at]] for at in needed], changes[:, needed]
                if np.isfinite(estimates := weights @ fit.values[own]).all():
                    errors = np.sqrt(np.maximum((weights @ fit.covariance[np.ix_(own, own)] * weights).sum(axis=1), 0))
                    reach, is_knot = stdtrit(fit.df[own].min(), 0.975) * errors, np.isin(values, knots)
                    yield Curve(spline.column, given, outcome, marks[MEDIAN], values, is_knot, estimates, errors, reach)


def _unscaled(design: Design, pipeline: Pipeline, preprocessing: State, features: Floats) -> Floats:
    """Returns each slope's term [row, slope] in the study's units, from a design whose knots are in those."""
    scaling = Scaling.of(preprocessing)
    inputs = (
        pipeline.of_columns(preprocessing, features) / np.where(scaling.factor > 0, scaling.factor, 1) + scaling.centre
    )
    return design.slope_columns(inputs)


def _patients(model: Designed, pipeline: Pipeline, preprocessing: State, column: str) -> dict[str, Floats]:
    """Returns the rows [column] that get a curve each, by the words for them.

    Each column that interacts with this one takes each of its levels or quartiles in turn. Meanwhile the others stay
    at their first level or their median.
    """
    schema, places = pipeline.schema, list(pipeline.schema.columns)
    marks = dict(zip(searched_columns(model, schema), Knots.of(preprocessing).landmarks, strict=True))
    partners = [name for pair in model.interactions if column in pair for name in pair if name != column]
    usual = np.array([marks[name][MEDIAN] if name in marks else 0.0 for name in places])
    rare = {(name, level) for name, level, _ in pipeline.screening.homes(preprocessing)} if pipeline.screening else ()

    def spelt(name: str, value: float) -> str:
        levels = schema.columns[name].levels
        return f"{name}={levels[int(value)]}" if levels else f"{name}={value:.6g}"

    patients = {} if partners else {"": usual}
    for name in partners:
        levels = schema.columns[name].levels
        for value in range(len(levels)) if levels else marks[name][LOWEST + 1 : HIGHEST]:
            if not (levels and (name, levels[value]) in rare):
                patient = np.where(np.array(places) == name, value, usual)
                patients[", ".join(spelt(other, patient[places.index(other)]) for other in partners)] = patient
    return patients
