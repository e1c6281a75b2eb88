"""A logistic regression's terms in the study's units, each with the reason if it cannot be given."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from fedstudy.arrays import Floats, State
from fedstudy.models.model import Coefficient
from fedstudy.models.regression.logistic import Logistic, collapsed, runaway, variances
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing

INTERCEPTS = "intercept", "intercept at a new site"
_Z = float(ndtri(0.975))
_COLLAPSED = "no interval: it rests on too few patients for a cluster-robust error"


def coefficients(
    model: Logistic, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
) -> Iterator[Coefficient]:
    """Of one trial. `sites` are the training sites, in their order."""
    names, contrasts = zip(*_terms(model, pipeline, preprocessing, state, sites), strict=True)
    withheld = "no interval: l2 shrinks the estimates" if model.l2 else ""
    if pipeline.settings.encode == "target" and pipeline.schema.categories:
        withheld = "no interval: target codes are fitted on the outcome"
    matched = pipeline.balance.match if pipeline.balance else []
    if pipeline.balance:
        withheld = "no interval: balancing resamples the rows"
    columns = np.array(list(pipeline.schema.columns))[pipeline.owners[state["used"]]].tolist()
    columns = [""] * (len(names) - len(columns)) + columns
    dropped = pipeline.dropped(preprocessing)
    stand_ins = {dropped[column]: column for column in matched if column in dropped}
    screened, including = _screened(pipeline, preprocessing)
    shift = preprocessing.get("shift", np.zeros(len(pipeline.schema.classes)))
    for at, outcome in enumerate(pipeline.schema.classes[1:]):
        matrix = np.kron(np.eye(len(state["parameters"]))[at], np.array(contrasts))
        estimates = matrix @ state["parameters"].ravel()
        estimates[0] += shift[at + 1] - shift[0]
        errors = np.sqrt(variances(matrix, state["covariance"]))
        doubts = [withheld or (_COLLAPSED if thin else "") for thin in collapsed(matrix, state)]
        obstacles = list(_obstacles(names, matrix, state))
        if matched:
            obstacles[0] = "controls were matched, so it is not the patients' baseline"
        for name, column, estimate, error, obstacle, doubt in zip(
            names, columns, estimates, errors, obstacles, doubts, strict=True
        ):
            if name in screened:
                obstacle = screened[name]
            elif column in dropped:
                obstacle = f"dropped as nearly a duplicate of {dropped[column]}"
            elif column in matched:
                obstacle = "controls were matched on it, which removes its effect"
            elif column in stand_ins:
                obstacle = f"controls were matched on its near duplicate {stand_ins[column]}, which removes its effect"
            estimate, error = (np.nan, np.nan) if obstacle else (estimate, np.nan if doubt else error)
            with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
                ratio, low, high = np.exp([estimate, estimate - _Z * error, estimate + _Z * error])
                p = 2 * ndtr(-np.abs(np.divide(estimate, error)))
            note = obstacle or doubt or ("cluster-robust" if state["clustered"] else "")
            note = "; ".join(filter(None, [note, "" if obstacle else including.get(name, "")]))
            yield Coefficient(name, estimate, error, ratio, low, high, p, outcome, note)
        if model.site_intercepts and np.count_nonzero(state["site_rows"]) > 1 and "offsets" in state:
            new = np.nan if obstacles[0] else estimates[0] + state["offsets"][0, at]
            note = obstacles[0] or "the intercept that gives the right mean risk over all training rows"
            yield Coefficient(INTERCEPTS[1], new, np.nan, np.exp(new), np.nan, np.nan, np.nan, outcome, note)


def _screened(pipeline: Pipeline, preprocessing: State) -> tuple[dict[str, str], dict[str, str]]:
    """By term: why the disclosure rules leave it without an estimate, and which rare levels it includes."""
    if (screening := pipeline.screening) is None:
        return {}, {}
    names, least = np.array(pipeline.names()), pipeline.rules.min_count
    unused = f"left out: under {least} training patients differ from the rest in it"
    lacking = dict.fromkeys(names[~preprocessing["used"][pipeline.owners]].tolist(), unused)
    guests: dict[str, list[str]] = {}
    for column, level, home in screening.homes(preprocessing):
        lacking[f"{column}={level}"] = f"merged into {home}, as it has under {least} training patients"
        guests.setdefault(f"{column}={home}", []).append(level)
        if level == pipeline.schema.columns[column].levels[0]:
            lacking[f"{column}={home}"] = f"the reference, together with {level}, which is too rare to stand alone"
    return lacking, {name: f"includes {listing(levels)}" for name, levels in guests.items()}


def _terms(
    model: Logistic, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
) -> Iterator[tuple[str, Floats]]:
    """Each term as a weighted sum of one class's parameters, which undoes the scaling."""
    centre, factor = (preprocessing[name][state["used"]] for name in ("centre", "factor"))
    shares = state["site_shares"]
    yield INTERCEPTS[0], np.concatenate([shares, -centre * factor])
    if model.site_intercepts and np.count_nonzero(state["site_rows"]) > 1:
        for place in np.flatnonzero(state["site_rows"]).tolist():
            yield f"site={sites[place]}", np.concatenate([np.eye(len(shares))[place] - shares, 0 * factor])
    names = (name for name, used in zip(pipeline.names(), state["used"], strict=True) if used)
    for name, slope in zip(names, np.diag(np.where(factor > 0, factor, 1)), strict=True):
        yield name, np.concatenate([0 * shares, slope])


def _obstacles(names: Sequence[str], matrix: Floats, state: State) -> Iterator[str]:
    unknown = matrix @ state["unknown"]
    first_variance = ((matrix @ state["basis"]) ** 2).sum(axis=1)
    free = (unknown**2).sum(axis=1) > 1e-8 * first_variance
    infinite = runaway(matrix, state)
    lengths = np.linalg.norm(unknown, axis=1)
    tied = np.abs(unknown @ unknown.T) > 1e-6 * np.outer(lengths, lengths)
    for at in range(len(names)):
        partners = [name for other, name in enumerate(names) if other != at and free[other] and tied[at, other]]
        if free[at]:
            yield f"collinear with {listing(partners)}" if partners else "it does not vary in the training rows"
        else:
            yield "separation: the classes do not overlap on it, so no estimate is finite" if infinite[at] else ""
