"""The coordinator's half of `meta`, a two-stage meta-analysis of individual patients' data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fedstudy.arrays import State, pick, stack
from fedstudy.codes import code
from fedstudy.methods import passes
from fedstudy.methods.meta.pooling import pool
from fedstudy.methods.meta.site_fits import AskToFit, FitOwnSlopes, OwnSlopes, blocks, regression_of
from fedstudy.methods.method import Arm, Fitted, Method, Run, during
from fedstudy.models.mixed.pooled_slopes import PooledSlopes
from fedstudy.models.model import Model
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.survival.site_baseline import Stratified
from fedstudy.problems import Problem, RunError, listing

# A term is not pooled if it separates at this many sites, and at over this share of those that could have given it.
_MANY_SITES, _MUCH = 3, 0.2
_NAMED = 8  # the most terms that get a notice of their own


class Meta(Method):
    needs: ClassVar = PooledSlopes
    tasks: ClassVar = (AskToFit, FitOwnSlopes, passes.SumRows)

    def describe(self) -> str:
        return "a random-effects meta-analysis of each site's own regression"

    def summary(self) -> str:
        return "Federated: each hospital fits the regression alone, and their slopes are pooled by meta-analysis."

    def discloses(self) -> str:
        return "The site's own slopes go into the results under its name. Only what is not pooled is fitted from sums."

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        if not isinstance(model, PooledSlopes):
            return
        for key in ("l2", "l1"):
            if getattr(model, key):
                cause = "A meta-analysis weighs the sites by their standard errors, and a penalised fit has none."
                yield Problem(f"model.{key}", cause, f"Give this arm model = {{ {key} = 0 }}, or use exact.")
        if isinstance(model, Stratified) and not model.is_stratified:
            cause = "Each site's own fit has its own baseline."
            yield Problem("model.baseline", cause, 'Give this arm model = { baseline = "by-site" }.')
        if model.site_intercepts:
            cause = "Each site's own fit has its own intercept already."
            yield Problem("model.site_intercepts", cause, "Give this arm model = { site_intercepts = false }.")

    def recipe_problems(self, arm: Arm) -> Iterator[Problem]:
        if arm.preprocess.embedding:
            cause = "A meta-analysis pools each term's slope, and the features of an image are no terms."
            yield Problem("preprocess.embedding", cause, 'Use exact, or set this arm\'s predictors to "columns".')
        if arm.preprocess.encode == "target":
            cause = "A meta-analysis weighs the sites by their standard errors, and target codes give none."
            yield Problem("preprocess.encode", cause, 'Give this arm preprocess = { encode = "onehot" }.')
        if arm.training.balance:
            cause = "A meta-analysis weighs the sites by their standard errors, and balanced rows give none."
            yield Problem("training.balance", cause, "Give this arm training = { balance = false }.")

    def fit(self, run: Run) -> Fitted:
        preprocessing = run.shared_preprocessing()
        task = FitOwnSlopes(arm=run.arm.name, trials=run.trials, preprocessing=preprocessing, sites=run.places)
        with during(run.arm.name, 1):
            replies = run.federation.ask(dict.fromkeys(run.sites, task))
        fits = {site: reply.slopes for site, reply in replies.items() if reply.slopes}
        if not any(fit.covariance.any() for fit in fits.values()):
            raise RunError(
                f"Arm {run.arm.name}: no site has a finite estimate of its own to pool. Use exact with "
                'site_intercepts = "random", to which every site adds.'
            )
        empty = [site for site, fit in fits.items() if not (fit.covariance.any() or fit.separates.any())]
        fits = {site: fit for site, fit in fits.items() if site not in empty}
        gaps = _Gaps()
        pooled = stack([_pooled(run, pick(preprocessing, at), at, fits, gaps) for at in range(len(run.trials))])
        held = passes.fit_across(run, preprocessing | {"held_parameters": pooled.pop("held_parameters")})
        shared = held.model_copy(update={"preprocessing": preprocessing, "weights": held.weights | pooled})
        return Fitted(shared=shared, remarks=list(gaps.remarks(empty, run.arm.rules.min_count)))


@dataclass
class _Gaps:
    """The terms that were not pooled from every site, in any trial."""

    lacking: dict[str, set[str]] = field(default_factory=dict)  # by term: the sites that were left out
    nowhere: dict[str, None] = field(default_factory=dict)
    selective: dict[str, None] = field(default_factory=dict)

    def remarks(self, empty: list[str], min_count: int) -> Iterator[str]:
        if empty:
            yield f"No slope is pooled from {listing(empty, most=50)}, where none has a finite estimate."
        instead = "Such a term is fitted to all sites' rows instead, and has no interval."
        if self.nowhere:
            yield f"In some or all fits no site may give its own estimate for {listing([*self.nowhere], 20)}. {instead}"
        if self.selective:
            yield (
                f"In some or all fits, {listing([*self.selective], 20)} had no finite estimate at over a fifth of the "
                f"sites. The rest would be chosen by their outcomes, and could even give the wrong sign. {instead} "
                'For an interval, use exact with site_intercepts = "random".'
            )
        if some := [f"{term} ({listing(sorted(own, key=code))})" for term, own in self.lacking.items() if own]:
            yield (
                f"A site is left out of a term that has no finite estimate there, or that rests on under {min_count} "
                f"of its patients. In some or all fits that holds for {listing(some, most=_NAMED)}. Leaving out a site "
                "where a term separates biases the pooled effect, and firth = true keeps such a site."
            )


def _pooled(run: Run, preprocessing: State, trial: int, fits: Mapping[str, OwnSlopes], gaps: _Gaps) -> State:
    """Returns one trial's meta-analysis and the parameters that follow from it, and adds to the `gaps`."""
    model, sites = regression_of(run.arm), sorted(run.strata, key=code)
    state = model.start(run.pipeline, preprocessing, run.places)
    slopes = [one for one in model.quantities(run.pipeline, preprocessing, state, []) if one.estimand.kind == "slope"]
    estimates, covariances = np.zeros((len(sites), len(slopes))), np.zeros((len(sites), len(slopes), len(slopes)))
    for place, site in enumerate(sites):
        if site in fits:
            estimates[place], covariances[place] = fits[site].estimates[trial], fits[site].covariance[trial]
    unused = model.left_out(run.pipeline, preprocessing, state)
    separating = np.sum([fit.separates[trial] for fit in fits.values()], axis=0)
    selective = (separating >= _MANY_SITES) & (separating > _MUCH * (separating + covariances.any(axis=2).sum(axis=0)))
    meta = pool(estimates, covariances * ~selective, np.where(unused, -1, blocks([one.estimand for one in slopes])))
    for at in np.flatnonzero(~unused):
        name, left_out = slopes[at].estimand.name, np.array(sites)[np.isnan(meta.site_estimates[:, at])]
        if meta.sites[at]:
            gaps.lacking.setdefault(name, set()).update(fits.keys() & left_out.tolist())
        else:
            (gaps.selective if selective[at] else gaps.nowhere)[name] = None

    parameters, errors = np.full((2, *state["parameters"].shape), np.nan)
    is_slope, pooled = np.broadcast_to(Design.of(state).is_slope, parameters.shape), np.isfinite(meta.pooled)
    back = np.linalg.inv(np.array([one.contrast for one in slopes])[:, np.flatnonzero(is_slope)])
    # A parameter rests on the terms of one block, which is pooled whole or not at all.
    held = np.abs(back) @ pooled > 1e-12 * np.abs(back).max(axis=1)
    variances = np.diag(back @ np.nan_to_num(meta.pooled_covariance) @ back.T)
    parameters[is_slope] = np.where(held, back @ np.nan_to_num(meta.pooled), np.nan)
    errors[is_slope] = np.where(held, np.sqrt(np.abs(variances)), np.nan)
    return meta.arrays() | {"held_parameters": parameters, "held_errors": errors}
