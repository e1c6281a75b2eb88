"""A logistic regression's odds ratios in the study's units, each with the reason if it cannot be given."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from fedstudy.arrays import Floats, State
from fedstudy.models.model import Coefficient
from fedstudy.models.regression.design_matrix import Term
from fedstudy.models.regression.newton import Newton
from fedstudy.preprocess.fitted import ScreenedColumns, prior_shift
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing

INTERCEPTS = "intercept", "intercept at a new site"
_Z = float(ndtri(0.975))
_COLLAPSED = "no interval: it rests on too few patients for a cluster-robust error"


def odds_ratios(
    fit: Newton, terms: Sequence[Term], pipeline: Pipeline, preprocessing: State, new_site: Floats | None
) -> Iterator[Coefficient]:
    """Yields one trial's terms for each class. `new_site` [class] is a new site's intercept less the mean one."""
    (removed, including), withheld = _removed(terms, pipeline, preprocessing), _no_intervals(fit, pipeline)
    shift, robust = prior_shift(preprocessing), "cluster-robust" if fit.clustered else ""
    for at, outcome in enumerate(pipeline.schema.outcome.strata[1:]):
        contrasts = np.kron(np.eye(len(fit.parameters))[at], np.array([term.contrast for term in terms]))
        estimates = contrasts @ fit.parameters.ravel()
        estimates[0] += shift[at + 1] - shift[0]
        doubts = [withheld or (_COLLAPSED if thin else "") for thin in fit.is_collapsed(contrasts)]
        obstacles = list(_obstacles(fit, terms, contrasts, removed))
        each = zip(terms, estimates, fit.std_errors(contrasts), obstacles, doubts, strict=True)
        for term, estimate, error, obstacle, doubt in each:
            note = "; ".join(filter(None, [doubt or robust, including.get(term.name)]))
            yield _row(term.name, outcome, estimate, np.nan if doubt else error, obstacle, note)
        if new_site is not None:
            note = "the intercept that gives the right mean risk over all training rows"
            yield _row(INTERCEPTS[1], outcome, estimates[0] + new_site[at], np.nan, obstacles[0], note)


def _row(term: str, outcome: str, estimate: float, error: float, obstacle: str, note: str) -> Coefficient:
    """Returns a term with its Wald interval and test, or with no number at all if there is an obstacle."""
    if obstacle:
        estimate = error = np.nan
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        ratio, low, high = np.exp([estimate, estimate - _Z * error, estimate + _Z * error])
        p = 2 * ndtr(-np.abs(np.divide(estimate, error)))
    return Coefficient(term, estimate, error, ratio, low, high, p, outcome, obstacle or note)


def _no_intervals(fit: Newton, pipeline: Pipeline) -> str:
    """Says why no term has a standard error, if that is so."""
    if pipeline.balance:
        return "no interval: balancing resamples the rows"
    if pipeline.settings.encode == "target" and pipeline.schema.categories:
        return "no interval: target codes are fitted on the outcome"
    return "no interval: l2 shrinks the estimates" if fit.l2 else ""


def _removed(terms: Sequence[Term], pipeline: Pipeline, preprocessing: State) -> tuple[dict[str, str], dict[str, str]]:
    """Says by term why the preprocessing leaves it without an estimate, and which rare levels it includes."""
    matched, dropped = pipeline.balance.match if pipeline.balance else [], pipeline.dropped(preprocessing)
    # Of several causes for one column, the last here is given.
    causes = {
        dropped[column]: f"controls were matched on its near duplicate {column}, which removes its effect"
        for column in matched
        if column in dropped
    }
    causes |= dict.fromkeys(matched, "controls were matched on it, which removes its effect")
    causes |= {column: f"dropped as nearly a duplicate of {other}" for column, other in dropped.items()}
    removed = {term.name: causes[term.column] for term in terms if term.column in causes}
    if matched:
        removed[INTERCEPTS[0]] = "controls were matched, so it is not the patients' baseline"
    screened, including = _screened(pipeline, preprocessing)
    return removed | screened, including


def _screened(pipeline: Pipeline, preprocessing: State) -> tuple[dict[str, str], dict[str, str]]:
    """Says by term why the disclosure rules leave it without an estimate, and which rare levels it includes."""
    if (screening := pipeline.screening) is None:
        return {}, {}
    names, least = np.array(pipeline.names()), pipeline.rules.min_count
    unused = f"left out: under {least} training patients differ from the rest in it"
    lacking = dict.fromkeys(names[~ScreenedColumns.of(preprocessing).used[pipeline.owners]].tolist(), unused)
    guests: dict[str, list[str]] = {}
    for column, level, home in screening.homes(preprocessing):
        lacking[f"{column}={level}"] = f"merged into {home}, as it has under {least} training patients"
        guests.setdefault(f"{column}={home}", []).append(level)
        if level == pipeline.schema.columns[column].levels[0]:
            lacking[f"{column}={home}"] = f"the reference, together with {level}, which is too rare to stand alone"
    return lacking, {name: f"includes {listing(levels)}" for name, levels in guests.items()}


def _obstacles(fit: Newton, terms: Sequence[Term], contrasts: Floats, removed: dict[str, str]) -> Iterator[str]:
    """Yields for each term why it has no estimate, or an empty text."""
    free, infinite, unknown = fit.is_undetermined(contrasts), fit.is_infinite(contrasts), contrasts @ fit.unknown
    lengths = np.linalg.norm(unknown, axis=1)
    tied = (np.abs(unknown @ unknown.T) > 1e-6 * np.outer(lengths, lengths)) & free
    for at, term in enumerate(terms):
        if term.name in removed:
            yield removed[term.name]
        elif free[at]:
            partners = [terms[other].name for other in np.flatnonzero(tied[at]).tolist() if other != at]
            yield f"collinear with {listing(partners)}" if partners else "it does not vary in the training rows"
        else:
            yield "separation: the classes do not overlap on it, so no estimate is finite" if infinite[at] else ""
