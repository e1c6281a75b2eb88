"""Turns a regression's parameters into `Estimates`, each with the reason if it cannot be given."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS
from fedstudy.models.model import Ratio, TermKind
from fedstudy.models.regression.design_matrix import Design, Term
from fedstudy.models.regression.estimates import Estimand, Estimates
from fedstudy.models.regression.newton import Newton
from fedstudy.preprocess.fitted import Scaling, ScreenedColumns
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing

INTERCEPTS = "intercept", "intercept at a new site"
_COLLAPSED = "no interval: it rests on too few patients for a cluster-robust error"
_CONSTANT = "it does not vary in the training rows"
NO_RESIDUAL_DF = "a fit from gradients does not know its effective number of parameters, which this needs"
_UNCONVERGED = "the fit did not converge, so no estimate can be trusted"


class Quantity(NamedTuple):
    """An estimand with its value in the study's units, before it is known whether the rows bear it out."""

    estimand: Estimand
    value: float
    contrast: Floats | None = None  # [parameter]: the value's derivatives. Without them it has no standard error

    def remarked(self, note: str, doubt: str = "") -> "Quantity":
        """Adds a note on its standard error, or a reason to withhold that, if it has one."""
        own = self.estimand
        if self.contrast is None or own.doubt:
            return self
        return self._replace(estimand=own._replace(doubt=doubt, note="; ".join(filter(None, [own.note, note]))))


def term_quantities(
    fit: Newton, terms: Sequence[Term], predictor: int, outcome: str, shift: float, stretch: float
) -> list[Quantity]:
    """Returns the design's terms for one linear predictor, with the null model's shift and stretch undone."""
    found = []
    for term in terms:
        kind: TermKind = "slope" if term.column else "intercept" if term.name == INTERCEPTS[0] else "site"
        contrast = np.zeros(len(fit.flat))
        contrast[: fit.parameters.size].reshape(fit.parameters.shape)[predictor] = term.contrast * stretch
        value = float(contrast @ fit.flat + (shift if kind == "intercept" else 0))
        found.append(Quantity(Estimand(term.name, kind, outcome, term, note=term.note), value, contrast))
    return found


def bare_quantities(
    fit: Newton,
    design: Design,
    pipeline: Pipeline,
    preprocessing: State,
    outcomes: Sequence[str],
    shift: Floats,
    stretch: Floats,
) -> list[Quantity]:
    """Returns the terms of a fit from gradients. Its slopes have no contrasts, which would make a square matrix."""
    scaling, found = Scaling.of(preprocessing), []
    slopes, (intercepts, parameters) = (
        design.named_slopes(pipeline, scaling),
        np.hsplit(fit.parameters, [design.intercepts]),
    )
    values = design.in_own_units(pipeline, scaling, parameters.T).T * stretch[:, None]
    varies = np.append(scaling.factor[design.sources] > 0, np.ones(len(design.products), dtype=bool))
    for at, outcome in enumerate(outcomes):
        for own in intercepts[at] * stretch[at] + values[at, 0] + shift[at]:
            estimand = Estimand(INTERCEPTS[0], "intercept", outcome, Term(INTERCEPTS[0], "", np.zeros(0)))
            found.append(Quantity(estimand, float(own), np.zeros(len(fit.flat))))
        for place in design.reported(pipeline):
            term, obstacle = slopes[place], "" if varies[place] else _CONSTANT
            found.append(
                Quantity(
                    Estimand(term.name, "slope", outcome, term, obstacle, note=term.note), float(values[at, place + 1])
                )
            )
    return found


def at_a_new_site(mean: Quantity, offset: float) -> Quantity:
    """Returns a new site's intercept, from the sites' mean intercept and its distance from that."""
    estimand = mean.estimand._replace(name=INTERCEPTS[1], doubt="the one intercept that fits all training rows best")
    return Quantity(estimand, mean.value + offset, mean.contrast)


def chosen_penalties(fit: Newton, by_folds: bool = False) -> list[Quantity]:
    note, sizes = "the penalty that was chosen in the training rows", {"l2": fit.l2, "l1": fit.l1}
    if by_folds:
        note += f", by cross-validation over {CROSS_FIT_GROUPS} folds of patients"
        note = "a usual penalty for so many inputs, as too few patients were left for folds" if fit.is_tuning else note
    each = zip(sizes.items(), fit.tunes, strict=True)
    return [Quantity(Estimand(name, "extra", note=note), float(size)) for (name, size), tuned in each if tuned]


def judged(
    quantities: Sequence[Quantity], fit: Newton, pipeline: Pipeline, preprocessing: State, separation: str
) -> tuple[list[Estimand], Floats, Floats]:
    """Returns the estimands with their obstacles and doubts, their values and their covariance.

    `separation` is the obstacle of a term with no finite estimate.
    """
    estimands, nothing = [one.estimand for one in quantities], np.zeros(len(fit.flat))
    contrasts = np.array([nothing if one.contrast is None else one.contrast for one in quantities])
    contrasts = contrasts.reshape(len(quantities), len(nothing))
    removed, including = _removed([one.term for one in estimands if one.term], pipeline, preprocessing)
    withheld, robust = _no_intervals(fit, pipeline), _robust_note(fit)
    obstacles = list(_obstacles(fit, estimands, contrasts, separation if fit.converged else _UNCONVERGED))
    for at, (one, thin) in enumerate(zip(estimands, fit.is_collapsed(contrasts), strict=True)):
        name = one.term.name if one.term else ""
        estimands[at] = one = one._replace(obstacle=one.obstacle or removed.get(name) or obstacles[at])
        if quantities[at].contrast is not None and not one.doubt:
            doubt = withheld or (_COLLAPSED if thin else "")
            notes = ["" if doubt else robust, including.get(name), one.note]
            estimands[at] = one._replace(doubt=doubt, note="; ".join(filter(None, notes)))
    values = np.array([np.nan if one.obstacle else own.value for one, own in zip(estimands, quantities, strict=True)])
    void = np.isnan(values) | ~contrasts.any(axis=1) | np.array([bool(one.doubt) for one in estimands], dtype=bool)
    return estimands, values, np.where(void | void[:, None], np.nan, contrasts @ fit.covariance @ contrasts.T)


def without_errors(
    quantities: Sequence[Quantity], fit: Newton, pipeline: Pipeline, preprocessing: State, ratio: Ratio | None
) -> Estimates:
    """Returns the estimates of a fit from gradients. Their covariance is all NaN, and takes no memory."""
    estimands, withheld = [one.estimand for one in quantities], _no_intervals(fit, pipeline)
    removed, including = _removed([one.term for one in estimands if one.term], pipeline, preprocessing)
    for at, one in enumerate(estimands):
        if one.term:
            obstacle = removed.get(one.term.name) or one.obstacle or ("" if fit.converged else _UNCONVERGED)
            note = "; ".join(filter(None, [including.get(one.term.name), one.note]))
            estimands[at] = one._replace(obstacle=obstacle, doubt=withheld, note=note)
    values = np.array([np.nan if one.obstacle else own.value for one, own in zip(estimands, quantities, strict=True)])
    unknown = np.broadcast_to(np.nan, (len(values), len(values)))
    return Estimates(estimands, values, unknown, np.full(len(values), np.inf), ratio)


def _robust_note(fit: Newton) -> str:
    return "" if not fit.clustered else "cluster-robust" if fit.patients < fit.rows else "robust"


def _no_intervals(fit: Newton, pipeline: Pipeline) -> str:
    """Says why no term has a standard error, if that is so."""
    if pipeline.balance:
        return "no interval: balancing resamples the rows"
    if pipeline.settings.encode == "target" and pipeline.schema.categories:
        return "no interval: target codes are fitted on the outcome"
    if fit.l1 and fit.l2:
        return "no interval: l1 and l2 shrink the estimates"
    return f"no interval: {'l1' if fit.l1 else 'l2'} shrinks the estimates" if fit.is_penalised else ""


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
    removed = {term.name: term.left_out for term in terms if term.left_out}
    removed |= {term.name: causes[part.column] for term in terms for part in term.parts if part.column in causes}
    if matched:
        removed[INTERCEPTS[0]] = "controls were matched, so it is not the patients' baseline"
    screened, including = _screened(pipeline, preprocessing)
    return removed | screened, including


def _screened(pipeline: Pipeline, preprocessing: State) -> tuple[dict[str, str], dict[str, str]]:
    """Says by term why the disclosure rules leave it without an estimate, and which rare levels it includes."""
    if (screening := pipeline.screening) is None or (columns := ScreenedColumns.find(preprocessing)) is None:
        return {}, {}
    names, few = np.array(pipeline.names()), pipeline.rules.few
    unused = f"left out: {few} differ from the rest in it"
    lacking = dict.fromkeys(names[np.isin(pipeline.owners, np.flatnonzero(~columns.used))].tolist(), unused)
    guests: dict[str, list[str]] = {}
    for column, level, home in screening.homes(preprocessing):
        lacking[f"{column}={level}"] = f"merged into {home}, as it has {few}".rstrip(",")
        guests.setdefault(f"{column}={home}", []).append(level)
        if level == pipeline.schema.columns[column].levels[0]:
            lacking[f"{column}={home}"] = f"the reference, together with {level}, which is too rare to stand alone"
    return lacking, {name: f"includes {listing(levels)}" for name, levels in guests.items()}


def _obstacles(fit: Newton, estimands: Sequence[Estimand], contrasts: Floats, separation: str) -> Iterator[str]:
    """Yields for each estimand why the rows give it no estimate, or an empty text."""
    free, infinite, unknown = fit.is_undetermined(contrasts), fit.is_infinite(contrasts), contrasts @ fit.unknown
    lengths = np.linalg.norm(unknown, axis=1)
    tied = (np.abs(unknown @ unknown.T) > 1e-6 * np.outer(lengths, lengths)) & free
    for at, one in enumerate(estimands):
        if free[at]:
            others = (estimands[other] for other in np.flatnonzero(tied[at]).tolist())
            partners = [other.name for other in others if other.outcome == one.outcome and not other.doubt]
            partners = [name for name in partners if name != one.name]
            yield f"collinear with {listing(partners)}" if partners else _CONSTANT
        else:
            yield separation if infinite[at] else ""
