"""What every regression shares: its keys, Newton's passes, its predictions and its coefficients."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Floats, Mask, State, pick
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS
from fedstudy.federation.state import TypedState
from fedstudy.models.model import Coefficient, FirstLayer, Ratio
from fedstudy.models.regression.coefficients import (
    Quantity,
    at_a_new_site,
    bare_quantities,
    chosen_penalties,
    judged,
    term_quantities,
    without_errors,
)
from fedstudy.models.regression.derivatives import Derivatives, Point
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.estimates import Estimates
from fedstudy.models.regression.fixed_intercepts import Arrow, OffsetSums, SiteIntercepts, site_shares
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.penalties.firth import Firth, FirthFit
from fedstudy.models.regression.pooling.pooled_fit import pooling_of
from fedstudy.models.regression.secants import Secants
from fedstudy.models.regression.terms.designed import Designed
from fedstudy.models.regression.wide.descent import KEPT_STEPS
from fedstudy.models.regression.wide.losses import BY_GRADIENTS, LossesAt
from fedstudy.models.summed import TrainingRows
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.fitted import prior_shift, stretch_of
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER
from fedstudy.problems import Problem, listing

# Each Newton step takes time as the cube of the coefficients.
_MANY_COEFFICIENTS, _MAX_COEFFICIENTS = 500, 3_000
_WIDE = 250  # with more, a penalised fit is always made from gradients
_MAX_WIDE = 500_000
WITHOUT_PRODUCTS = (
    'With l2 = "auto" a regression can be fitted from gradients alone, unless it has firth, site_intercepts, a shared '
    "baseline, imputation by models or drop_correlated."
)
_NO_FOLDS = (
    "In some trials the patients were too few for cross-validation in every fold, so the penalty was not chosen from "
    "their outcomes. It is a usual one for so many inputs. To use another, give it as a number."
)


@dataclass(frozen=True)
class _Sites(TypedState):
    offsets: Floats  # as in `SiteIntercepts`
    site_trains: Mask  # [intercept]: whether it has training rows


def _fields(kind: type[TypedState]) -> list[str]:
    return [field.name for field in fields(kind)]


class Regression(Designed):
    """A model with a linear predictor for each of its `predictors`, fitted by Newton's method from sums.

    A family gives `derivatives`. If its likelihood has one term for each row, subclass `RowRegression` instead.
    A state holds the arrays of a `Design`, of a `Newton` and of the family's `constants`.
    A penalised fit with too many coefficients for that is made by `wide`, from the family's `losses`.
    """

    l2: Annotated[float, Field(ge=0)] | Literal["auto"] = 0.0
    l1: Annotated[float, Field(ge=0)] | Literal["auto"] = 0.0
    firth: bool = False
    site_intercepts: bool | Literal["random"] = False

    title: ClassVar[str]  # such as "a logistic regression"
    ratio: ClassVar[Ratio | None] = None  # what a slope is the logarithm of
    separation: ClassVar[str] = "separation: the likelihood rises without end along it, so no estimate is finite"
    has_intercept: ClassVar[bool] = True
    positive_extras: ClassVar[bool] = False  # its extra parameters must stay above 0
    extras_are_dispersions: ClassVar[bool] = False  # they are fitted beside the others, by Fisher's scoring

    gives_coefficients: ClassVar = True
    predicts_from: ClassVar[tuple[str, ...]] = (*Design.ARRAYS, "parameters")
    sums_from: ClassVar[tuple[str, ...]] = (*predicts_from, "offsets", *_fields(Point)[1:], *_fields(Firth))
    scores_from: ClassVar[tuple[str, ...]] = ("offsets", "unbounded")

    @abstractmethod
    def derivatives(self, state: State, columns: Floats, rows: TrainingRows) -> State:
        """Returns one site's sums at `Point.of(state)`, from its design matrix [row, column]."""

    def totals(self, state: State, sums: State) -> Derivatives:
        """Returns the whole likelihood's derivatives, from the total of the sites' sums."""
        return Derivatives.of(sums)

    def predictors(self, outcome: Outcome) -> list[str]:
        """Returns the class or cause of each linear predictor. A single one needs no name."""
        return [""]

    def first_extras(self, pipeline: Pipeline) -> Floats:
        """Returns where its parameters that belong to no column start."""
        return np.zeros(0)

    def constants(self, pipeline: Pipeline, preprocessing: State) -> State:
        """Returns further arrays of the first state. Sites are sent those that `sums_from` names."""
        return {}

    def needs(self, state: State, rows: TrainingRows) -> Mask:
        """Marks [row, need]. A site's own intercept is finite only if each need is met by one of its rows."""
        return np.ones((len(rows.labels), 1), dtype=bool)

    def logits(self, states: State, linear: Floats) -> Floats:
        """Returns outputs [trial, row, output] from the linear predictors [trial, row, predictor]."""
        return linear

    def null_model(self, preprocessing: State) -> tuple[Floats, Floats]:
        """Returns the shift and the stretch [predictor] that bring the linear predictors to the study's units."""
        return prior_shift(preprocessing), stretch_of(preprocessing)

    def with_errors(self, fit: Newton, sums: State) -> Newton:
        """Completes an accepted pass's covariance. A sandwich gets the usual factor for a small sample."""
        counted = fit.rank - len(fit.extras) * self.extras_are_dispersions
        return replace(fit, covariance=fit.covariance * fit.small_sample_factor(counted))

    def blurs(self, fit: Newton, sums: State) -> bool:
        """Whether the next pass's Hessian has secret weights.

        A lasso or a strong ridge can leave all rows nearly one curvature, as in the first pass.
        """
        return bool(fit.l1 or 10 * fit.l2 > fit.rows) and not (fit.is_tuning or self.firth)

    def firth_gradient(self, state: State, columns: Floats, rows: TrainingRows) -> Floats:
        """Returns one site's part of the gradient of Firth's correction."""

        def hessian(point: Point) -> Floats:
            return self.derivatives(state | point.arrays(), columns, rows)["hessian"]

        return Firth.of(state).by_hessians(Point.of(state), hessian)

    def losses(self, rows: TrainingRows, weights: Floats) -> LossesAt:
        """Returns the loss of several fits of one site's rows, which have weights [fit, row], if it `has_gradients`."""
        raise NotImplementedError

    def null_intercepts(self, preprocessing: State) -> Floats | float:
        """Returns where a fit from gradients starts its intercepts [predictor, 1]."""
        return 0.0

    def contrasts(self, pipeline: Pipeline) -> Floats:
        """Returns [linear predictor, set]: how they follow from the sets of slopes that are shrunk."""
        return np.eye(len(self.predictors(pipeline.schema.outcome)))

    def widened(self, state: State, times: int) -> State:
        """Returns the state after any bound that it keeps on an overshoot has been lifted so many times."""
        return state

    def degrees_of_freedom(self, fit: Newton) -> float:
        return np.inf

    def options(self) -> list[str]:
        """Returns noun phrases for the settings that differ from a plain fit."""
        words = self.term_words()
        for name, size in (("L2", self.l2), ("L1", self.l1)):
            chosen = "chosen by cross-validation in the training rows" if size == "auto" else f"of {size:g}"
            words += [f"an {name} penalty {chosen}"] * bool(size)
        words += ["Firth's correction"] * self.firth
        return words + ["an intercept for each site"] * (self.site_intercepts is True)

    def describe(self) -> str:
        options = self.options()
        return self.title + (f" with {listing(options, most=len(options))}" if options else "")

    def discloses(self) -> str:
        sums = "A regression is fitted from weighted sums of the inputs and of their products."
        if self.has_gradients:
            sums = (
                f"With up to {_WIDE} coefficients and {PATIENTS_A_PARAMETER} patients for each, a penalised regression "
                "is fitted from weighted sums of the inputs and of their products. Otherwise only its loss and "
                "gradients leave."
            )
        return sums + " For Firth's correction, every site is sent the total of those products." * self.firth

    def caution(self, pipeline: Pipeline) -> str:
        if not self.can_use_gradients(pipeline):
            return ""
        count = self.coefficient_count(pipeline)
        when = "so" if count > _WIDE else f"so with under {PATIENTS_A_PARAMETER * count} training patients"
        change = "shuffled" if self.l1 else "turned"
        how = f"with the columns {change} by a secret of the sites" if pipeline.rules.min_count > 1 else "as they are"
        return (
            f"It has {count:,} coefficients, {when} it is fitted from gradients. Many gradients tell as much as sums "
            f"of products. The hub gets them {how}, and the other sites see each step of the fit."
        )

    def size_problems(self, pipeline: Pipeline) -> Iterator[Problem]:
        yield from super().size_problems(pipeline)
        is_wide = self.only_gradients(pipeline)
        if (count := self.coefficient_count(pipeline)) > (most := _MAX_WIDE if is_wide else _MAX_COEFFICIENTS):
            cause = f"The regression would have {count:,} coefficients, and the limit is {most:,}."
            yield Problem("model", cause, "Use fewer columns or levels." if is_wide else WITHOUT_PRODUCTS)

    def notices(self, arm: str, pipeline: Pipeline) -> Iterator[str]:
        yield from super().notices(arm, pipeline)
        if self.second_moments(pipeline) > _MANY_COEFFICIENTS:
            yield f"Arm {arm} has over {_MANY_COEFFICIENTS} coefficients, so it may take hours. {WITHOUT_PRODUCTS}"

    @property
    def sums_by_site(self) -> bool:
        return self.site_intercepts is True

    @property
    def sends_totals_back(self) -> bool:
        return self.firth

    @property
    def tunes(self) -> bool:
        return "auto" in (self.l2, self.l1)

    @property
    def has_gradients(self) -> bool:
        """Whether its settings allow a fit from gradients. Only a penalty makes that fit unique."""
        return bool(self.l2 or self.l1) and not (self.firth or self.site_intercepts)

    def can_use_gradients(self, pipeline: Pipeline) -> bool:
        # Imputation by models sends products of its own.
        return self.has_gradients and not pipeline.settings.imputes_by_models

    def only_gradients(self, pipeline: Pipeline) -> bool:
        return self.can_use_gradients(pipeline) and self.coefficient_count(pipeline) > _WIDE

    def least_for_gradients(self, pipeline: Pipeline) -> int:
        if not self.can_use_gradients(pipeline):
            return 0
        return min(PATIENTS_A_PARAMETER * self.coefficient_count(pipeline), 2 * pipeline.rules.min_rows)

    def second_moments(self, pipeline: Pipeline) -> int:
        return 0 if self.can_use_gradients(pipeline) else self.coefficient_count(pipeline)

    def coefficient_count(self, pipeline: Pipeline) -> int:
        each = self.slopes(pipeline) + self.has_intercept
        return each * len(self.predictors(pipeline.schema.outcome)) + len(self.first_extras(pipeline))

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        classes = max(outputs, 2)
        if self.has_gradients and (width + 1) * (classes - 1) > _WIDE:
            # It keeps three vectors for each fold and recent step, and a batch allows 16 copies of this figure.
            return _WIDE**2 + 3 * CROSS_FIT_GROUPS * KEPT_STEPS * (width + 1) * outputs // 16, width + 8 * classes
        return ((width + 1) * (classes - 1)) ** 2, width * classes

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        intercepts = sites if self.site_intercepts is True else int(self.has_intercept)
        design = self.design(pipeline, preprocessing, intercepts)
        width, extras = len(self.predictors(pipeline.schema.outcome)), self.first_extras(pipeline)
        squares = BY_GRADIENTS not in preprocessing
        fit = Newton.start(width, design.is_slope, self.l2, self.l1, extras, self.positive_extras, squares)
        at_sites = _Sites(np.zeros((2, width)), np.zeros(design.intercepts, dtype=bool))
        own = self.constants(pipeline, preprocessing) | {"unbounded": np.zeros_like(design.used)}
        corrected = (np.arange(len(fit.flat)) < fit.parameters.size) | (not self.extras_are_dispersions)
        steps = (
            FirthFit.start(corrected[: len(corrected) * self.firth]).arrays() | Secants.none(len(fit.basis)).arrays()
        )
        return design.arrays() | fit.arrays() | at_sites.arrays() | steps | own

    def start_without_squares(self, pipeline: Pipeline, preprocessing: State) -> State:
        """Returns the first state of a fit from gradients. Such a fit never learns its effective parameters."""
        mark = {BY_GRADIENTS: np.array(True)}
        state = self.start(pipeline, preprocessing | mark, sites=1) | mark
        return state | {
            "parameters": np.where(
                Design.of(state).is_slope, 0.0, self.null_intercepts(preprocessing) + state["parameters"]
            )
        }

    def summarise(self, state: State, rows: TrainingRows) -> State:
        columns = Design.of(state).matrix(rows.features, rows.sites)
        sums = self.derivatives(state, columns, rows)
        if state["firth_asks"]:
            sums |= {"firth_gradient": self.firth_gradient(state, columns, rows)}
        return sums | (self.site_marks(state, rows) if self.site_intercepts is True else {})

    def site_marks(self, state: State, rows: TrainingRows) -> State:
        """Marks the sites that have some of these rows, and those whose own intercept they make finite."""
        sites = len(state["site_shares"])
        met = [np.bincount(rows.sites, need, sites) for need in self.needs(state, rows).T]
        marks = {"site_trains": np.bincount(rows.sites, minlength=sites) > 0, "site_finite": np.all(met, axis=0)}
        return {name: np.asarray(marked, dtype=np.int64) for name, marked in marks.items()}

    def update(self, state: State, sums: State) -> State:
        sums = Arrow(state).unpacked(sums) if self.site_intercepts is True else sums
        fit, totals, offsets = Newton.of(state), self.totals(state, sums), OffsetSums.find(sums)
        if self.firth:
            firth = FirthFit.of(state)
            if not fit.passes:
                state = state | firth.with_basis(totals.hessian).arrays()
            elif not firth.firth_asks:
                return state | firth.asking(totals.hessian).arrays()
            else:
                state, totals = state | Firth.idle(len(fit.flat)).arrays(), firth.added(totals, sums["firth_gradient"])
        steering = None
        if fit.passes and (self.firth or self.extras_are_dispersions):
            secants = Secants.of(state).after(fit.flat, totals.gradient)
            state, steering = state | secants.arrays(), secants.steering(totals.hessian)
        shift, gain = offsets.step() if offsets else (0, 0)
        # A dispersion is fitted without Firth's correction, so its steps can lower that a little.
        fit = fit.after(totals, gain, steering, slack=0.5 * (self.firth and self.extras_are_dispersions))
        fit = replace(fit, blurred=np.array(self.blurs(fit, sums)))
        if fit.accepted:
            fit, state = self.with_errors(fit, sums), state | {"offsets": state["offsets"] + shift}
        if self.site_intercepts is True:
            trains, finite = sums["site_trains"] > 0, (sums["site_finite"] > 0) | self.firth
            state = state | {"site_trains": trains, "site_shares": site_shares(trains, finite)}
        if fit.separation.any():
            infinite = fit.is_infinite(np.eye(fit.parameters.size, len(fit.flat))).reshape(fit.parameters.shape)
            state = state | {"unbounded": Design.of(state).inputs_behind(infinite.max(axis=0))}
        return state | fit.arrays()

    def at_site(self, states: State, place: int | None) -> State:
        if self.site_intercepts is not True:
            return states
        new, own = SiteIntercepts.of(states).in_use()
        # A saved model has only a new site's intercept, and a site's own model only one.
        at = place if place and own.shape[-1] > 1 else 0
        intercept = new[..., None] if place is None or "offsets" not in states else own[..., [at]]
        parameters = np.concatenate([intercept, states["parameters"][..., own.shape[-1] :]], axis=-1)
        rest = {name: array for name, array in states.items() if name != "offsets"}
        return rest | {"parameters": parameters, "site_shares": np.ones((len(parameters), 1))}

    def linear(self, states: State, features: NDArray[np.float32]) -> Floats:
        """Returns the linear predictors [trial, row, predictor], from arrays as `at_site` gives them."""
        design = Design.of(states)
        intercept, slopes = np.split(states["parameters"], [design.intercepts], axis=-1)
        return np.asarray(design.slope_columns(features) @ slopes.mT + intercept.sum(axis=-1)[:, None])

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        return self.of_linear(states, self.linear(states, features))

    def of_linear(self, states: State, linear: Floats) -> Floats:
        """Returns the outputs for a patient of any site."""
        return self.logits(states, linear)

    def first_layer(self, states: State, width: int) -> FirstLayer:
        design = Design.of(pick(states, 0))
        slopes = states["parameters"][0, :, design.intercepts :].T
        weights = np.zeros((1, width, slopes.shape[1]))
        weights[0, design.used] = slopes[: design.used.sum()]
        bent = np.arange(len(design.is_slope)) >= design.intercepts + design.used.sum()
        return FirstLayer(
            lambda rows: self.linear(states, rows[None])[0],
            lambda linear: self.of_linear(states, linear[None])[0],
            weights,
            design.inputs_behind(bent),
        )

    def for_prediction(self, states: State) -> State:
        # A model that was saved before there were splines lacks their arrays.
        return super().for_prediction(Design.of(states).arrays() | states)

    def for_saving(self, states: State) -> State:
        """Keeps only a new site's intercept, because a small site's own would tell of its patients' outcomes."""
        saved = self.for_prediction(self.at_site(states, None))
        if BY_GRADIENTS in states:
            return saved | {"std_errors": np.full_like(saved["parameters"], np.nan)}
        errors = np.array(list(map(_std_errors, Newton.of(states).trials())))
        errors = errors[..., errors.shape[-1] - saved["parameters"].shape[-1] :]
        if self.site_intercepts is True:
            errors[..., 0] = np.nan
        return saved | {"std_errors": errors}

    def quantities(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> list[Quantity]:
        """Returns what one trial's fit estimates. A family adds its extra parameters."""
        fit, at_sites, design = Newton.of(state), _Sites.of(state), Design.of(state)
        trained = {place: sites[place] for place in np.flatnonzero(at_sites.site_trains).tolist()}
        several, (shift, stretch), found = len(trained) > 1, self.null_model(preprocessing), []
        outcomes = self.predictors(pipeline.schema.outcome)
        if BY_GRADIENTS in state:
            found = bare_quantities(fit, design, pipeline, preprocessing, outcomes, shift, stretch)
            return found + chosen_penalties(fit, by_folds=True)
        terms = design.terms(pipeline, preprocessing, trained if several else {})
        for at, outcome in enumerate(outcomes):
            own = term_quantities(fit, terms, at, outcome, shift[at], stretch[at])
            found += own + ([at_a_new_site(own[0], at_sites.offsets[0, at] * stretch[at])] if several else [])
        return [one for one in found if self.has_intercept or one.estimand.kind != "intercept"] + chosen_penalties(fit)

    def estimates(self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]) -> Estimates:
        """Returns one trial's finished fit. `sites` are the training sites, in their order."""
        fit, quantities = Newton.of(state), self.quantities(pipeline, preprocessing, state, sites)
        if BY_GRADIENTS in state:
            return without_errors(quantities, fit, pipeline, preprocessing, self.ratio)
        estimands, values, covariance = judged(quantities, fit, pipeline, preprocessing, self.separation)
        df = self.degrees_of_freedom(fit)
        pooling = pooling_of(quantities, covariance, df, state, pipeline.schema.outcome, preprocessing)
        return Estimates(
            estimands, values, covariance, pooling.df if pooling else np.full(len(values), df), self.ratio, pooling
        )

    def coefficients(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> Iterator[Coefficient]:
        return self.estimates(pipeline, preprocessing, state, sites).coefficients()

    def tuned(self, state: State) -> dict[str, float]:
        return {one.estimand.name: one.value for one in chosen_penalties(Newton.of(state))} if self.tunes else {}

    def remarks(self, states: State) -> list[str]:
        remarks = super().remarks(states)
        if BY_GRADIENTS in states:
            remedy = 'Keep preprocess.scale = "standard", and use a stronger penalty or "auto".'
            remarks += [f"The regression did not converge in some trials. {remedy}"] * (not states["converged"].all())
            remarks += [_NO_FOLDS] * bool(states["is_tuning"].any())
        elif not states["converged"].all():
            remarks.append('The regression did not converge in some trials. Use fewer columns, or set l2 = "auto".')
        elif states["separation"].any():
            remarks += self.separation_remarks(states)
        return remarks

    def separation_remarks(self, states: State) -> list[str]:
        """Returns what a reader must be told if some parameter has no finite estimate."""
        if self.l2 or self.l1:
            return ["Some training rows have no event, so the regression predicts almost none for them."]
        return [
            "A feature, level or site has no event in some training rows, or has all of them, so the regression has no "
            "finite solution. Features with no finite estimate get no ratio and no importance. For features, merge "
            'rare levels, or set firth = true or l2 = "auto".'
        ]


def _std_errors(fit: Newton) -> Floats:
    """Returns each parameter's error, or NaN under a penalty, collinearity, separation or too few patients."""
    each = np.eye(fit.parameters.size, len(fit.flat))
    void = fit.is_undetermined(each) | fit.is_infinite(each) | fit.is_collapsed(each) | fit.is_penalised
    return np.where(void, np.nan, fit.std_errors(each)).reshape(fit.parameters.shape)
