"""Fits a penalised regression from gradients, across sites or at one, and decides when that is needed."""

from collections.abc import Generator
from itertools import count

import numpy as np

from fedstudy.arrays import State, count_distinct, pick, stack
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.cancel import stop_if_cancelled
from fedstudy.federation.site import Site
from fedstudy.federation.task import Sums, Task
from fedstudy.methods.gradients.gradient_tasks import (
    CountForProducts,
    SetUpFit,
    SizeUpFit,
    SumLosses,
    TurnSlopesBack,
    fold_counts,
    limits_of,
    regression_in,
    wide_rows,
)
from fedstudy.methods.method import Arm, Run, during
from fedstudy.models.predictor import Predictor
from fedstudy.models.regression.wide.descent import Answer, Ask, Found
from fedstudy.models.regression.wide.disguise import Plain, RowSpace
from fedstudy.models.regression.wide.folds import FoldCounts, Folds
from fedstudy.models.regression.wide.layout_of_points import Layout
from fedstudy.models.regression.wide.site_gradients import SiteGradients, Sizes, WideRows
from fedstudy.models.regression.wide.wide_fit import WideFit
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER

_USUAL_PASSES = 60  # only for the share that is shown as done


def _least_for_products(arm: Arm, pipeline: Pipeline) -> int:
    """Returns the patients below which the arm is fitted from gradients, or 0 if their number does not decide that."""
    if not arm.model.can_use_gradients(pipeline) or limits_of(arm).min_count == 1:
        return 0
    return PATIENTS_A_PARAMETER * regression_in(arm).coefficient_count(pipeline)


def is_needed_across(run: Run, preprocessing: State) -> bool:
    """Whether any of a batch's trials rules out sums of products. All its trials are then fitted from gradients."""
    if run.arm.model.only_gradients(run.pipeline):
        return True
    if not (least := _least_for_products(run.arm, run.pipeline)):
        return False
    task = CountForProducts(arm=run.arm.name, trials=run.trials, preprocessing=preprocessing)
    with during(run.arm.name, 1):
        counts = run.federation.total(dict.fromkeys(run.sites, task))
    return bool(counts["patients"].min() < least or counts["exposed"].any())


def is_needed_at(site: Site, arm: Arm, trials: list[Trial], preprocessing: State) -> bool:
    """The same for a site's own fit. The pool decides as its sites would."""
    pipeline = arm.pipeline(site.schema)
    if arm.model.only_gradients(pipeline):
        return True
    least, each = _least_for_products(arm, pipeline), pipeline.training_rows(site, preprocessing, trials)
    return bool(least) and any(count_distinct(rows.patients) < least for rows in each)


def _without_folds(strata: int, slopes: int) -> Folds:
    return Folds(np.zeros(strata, dtype=bool), np.ones(slopes, dtype=bool))


def _next(passes: Generator[Ask, Answer, Found], answer: Answer | None = None) -> Ask | Found:
    try:
        return passes.send(answer) if answer else next(passes)
    except StopIteration as end:
        found: Found = end.value
        return found


def fit_across(run: Run, preprocessing: State) -> Predictor:
    """Fits all trials in the same round trips. A run that is resumed asks the same passes again, which sites allow."""
    arm, trials, pipeline, outcome, rounds = run.arm, run.trials, run.pipeline, run.schema.outcome, count(1)

    def total(task: Task[Sums]) -> State:
        with during(arm.name, next(rounds)):
            return run.federation.total(dict.fromkeys(run.sites, task))

    model, fitted = regression_in(arm), [pick(preprocessing, at) for at in range(len(trials))]
    states = [model.start_without_squares(pipeline, own) for own in fitted]
    layout = Layout.of(model, pipeline, states[0])
    sums = total(SizeUpFit(arm=arm.name, trials=trials, preprocessing=preprocessing, sites=run.places))
    folds = [_without_folds(len(outcome.strata), layout.slopes)] * len(trials)
    if model.tunes:
        folds = [Folds.allowed(own, outcome, limits_of(arm)) for own in FoldCounts.of(sums).trials()]
    keys = sums["public_keys"].astype(np.uint8)
    set_up = SetUpFit(
        arm=arm.name,
        trials=trials,
        preprocessing=preprocessing,
        folds=Folds.stack(folds),
        public_keys=keys,
        cover=sums["cover"],
    )
    opened = total(set_up)
    name, sealed = set_up.name, opened["sealed_keys"].astype(np.uint8)
    fits = [WideFit(model, layout, *own) for own in zip(fitted, states, (opened["holds"] > 0).tolist(), strict=True)]
    passes = [fit.passes(sizes) for fit, sizes in zip(fits, Sizes.of(sums).trials(), strict=True)]
    reached = list(map(_next, passes))
    for number in count():
        if not (asks := {at: ask for at, ask in enumerate(reached) if isinstance(ask, Ask)}):
            break
        task = SumLosses(
            arm=arm.name,
            trials=[trials[at] for at in asks],
            set_up=name,
            sealed_keys=sealed,
            points=np.vstack([ask.points for ask in asks.values()]),
            is_wide=bool(opened["exposes"].any()),
            number=number,
            folded=[len(ask.points) > 1 for ask in asks.values()],
            widenings=[ask.widenings for ask in asks.values()],
        )
        sums = total(task)
        gradients = np.split(sums["gradients"], np.cumsum([len(ask.points) for ask in asks.values()])[:-1])
        for at, (loss, held_out, beyond), gradient in zip(asks, sums["figures"].tolist(), gradients, strict=True):
            reached[at] = _next(passes[at], Answer(loss, gradient, held_out, beyond > 0))
        run.advance(number / (number + _USUAL_PASSES))
    found = [one for one in reached if isinstance(one, Found)]
    points = np.array([one.point for one in found])
    slopes = layout.split(points)[0][..., layout.intercepts :]
    if keys.any():
        last = TurnSlopesBack(arm=arm.name, trials=trials, set_up=name, sealed_keys=sealed, points=points)
        slopes = total(last)["slopes"]
    return Predictor(preprocessing=preprocessing, weights=stack(list(map(WideFit.finished, fits, found, slopes))))


def fit_at(site: Site, arm: Arm, trials: list[Trial], preprocessing: State) -> Predictor:
    each = enumerate(wide_rows(site, arm, trials, preprocessing))
    states = [_fitted_alone(site, arm, pick(preprocessing, at), own) for at, own in each]
    return Predictor(preprocessing=preprocessing, weights=stack(states))


def _fitted_alone(site: Site, arm: Arm, preprocessing: State, own: WideRows) -> State:
    outcome, (rows, slopes) = site.schema.outcome, own.rows.features.shape
    folds = _without_folds(len(outcome.strata), slopes)
    if own.model.tunes:
        folds = Folds.allowed(fold_counts(site, arm, own), outcome, limits_of(arm))
    is_short = 0 < rows < slopes and folds.common_slopes.all() and not own.model.l1
    sums = SiteGradients(own, folds, RowSpace(own.rows.features) if is_short else Plain())
    fit = WideFit(own.model, sums.layout, preprocessing, own.state, bool(folds.left_out(own.rows).any()))
    passes, is_first = fit.passes(own.sizes()), True
    reached = _next(passes)
    while isinstance(reached, Ask):
        stop_if_cancelled()
        reached, is_first = _next(passes, sums.answer(reached, is_first)), False
    return fit.finished(reached, sums.plain_slopes(reached.point))
