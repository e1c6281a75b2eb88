"""Logistic regression by Newton's method, multinomial for more than two classes.

A trial's parameters are [class after the first, column]. The columns are the intercepts (one, or one for each
site), then the inputs. A category's first level is its reference, and has no column.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.arrays import Floats, Ints, Mask, State, pick
from fedstudy.models.model import Coefficient
from fedstudy.models.regression.ridge import best_penalty
from fedstudy.models.regression.site_offsets import intercepts, offset_step, offset_sums
from fedstudy.models.summed import Design, SummedModel
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.steps.encode import widths
from fedstudy.problems import Problem, listing

_MOST_PASSES = 100
_TUNING_PASSES = 15  # after so many, a penalty that still swings between two neighbours stays as it is
_COLLINEAR = 1e-10  # of the largest eigenvalue, with columns on one scale
_SETTLED = 1e-6  # twice the gain in log-likelihood that one more step promises
_CONVERGED = 1e-16
_SETTLED_PASSES = 3  # enough for a finite solution, since each pass then squares that gain
# Under separation each pass moves some rows' logits by about 1, so the variance along that direction grows by e.
_GROWTH = 1.25
_FLAT = 1e-15  # a curvature, against the first pass's, that is only rounding
# Each Newton step takes time as the cube of the coefficients.
MANY_COEFFICIENTS, MAX_COEFFICIENTS = 500, 3_000
INSTEAD = 'For so many, use type = "mlp" with hidden = [], which is a logistic regression by gradient descent.'


class Logistic(SummedModel):
    type: str = "logistic"
    l2: Annotated[float, Field(ge=0)] | Literal["auto"] = 0.0
    site_intercepts: bool = False

    gives_coefficients: ClassVar = True
    predicts_from: ClassVar = ("used", "parameters", "site_shares")
    sums_from: ClassVar = (*predicts_from, "offsets", "passes", "clustered")

    def describe(self) -> str:
        size = "chosen by marginal likelihood in the training rows" if self.l2 == "auto" else f"of {self.l2:g}"
        extras = [f"an L2 penalty {size}"] * bool(self.l2) + ["an intercept for each site"] * self.site_intercepts
        return "a logistic regression" + (f" with {listing(extras)}" if extras else "")

    def discloses(self) -> str:
        by_site = " Its totals have a row for each site, so they show this site's class counts and sums of inputs."
        text = "A regression is fitted from counts by class, and weighted sums of the inputs and of their products."
        return text + by_site * self.site_intercepts

    def size_problems(self, pipeline: Pipeline) -> Iterator[Problem]:
        if (count := self.coefficients_for(pipeline)) > MAX_COEFFICIENTS:
            cause = f"The regression would have {count:,} coefficients, and the limit is {MAX_COEFFICIENTS:,}."
            yield Problem("model", cause, INSTEAD)

    def notices(self, arm: str, pipeline: Pipeline) -> Iterator[str]:
        if self.coefficients_for(pipeline) > MANY_COEFFICIENTS:
            yield f"Arm {arm} has over {MANY_COEFFICIENTS} coefficients, so it may take hours. {INSTEAD}"

    def coefficients(
        self, pipeline: Pipeline, preprocessing: State, state: State, sites: Sequence[str]
    ) -> Iterator[Coefficient]:
        from fedstudy.models.regression.coefficients import coefficients

        return coefficients(self, pipeline, preprocessing, state, sites)

    @property
    def sums_by_site(self) -> bool:
        return self.site_intercepts

    def coefficients_for(self, pipeline: Pipeline) -> int:
        schema = pipeline.schema
        references = len(schema.categories) * (pipeline.settings.encode == "onehot")
        return (pipeline.width - references + 1) * (len(schema.classes) - 1)

    def second_moments(self, pipeline: Pipeline) -> int:
        return self.coefficients_for(pipeline)

    def size(self, width: int, outputs: int) -> tuple[int, int]:
        classes = max(outputs, 2)
        return ((width + 1) * (classes - 1)) ** 2, width * classes

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        schema, used = pipeline.schema, np.ones(pipeline.width, dtype=bool)
        if pipeline.settings.encode == "onehot":
            used[np.cumsum([0, *widths(schema, pipeline.settings)])[schema.categories]] = False
        sites = sites if self.site_intercepts else 1
        parameters = np.zeros((len(schema.classes) - 1, sites + used.sum()))
        square = np.zeros((parameters.size, parameters.size))
        return {
            "used": used,
            "parameters": parameters,
            "step": parameters,
            "loss": np.array(np.inf),
            "l2": np.array(1.0 if self.l2 == "auto" else self.l2),
            "passes": np.array(0),
            "settled": np.array(0),
            "site_shares": np.full(sites, 1 / sites),  # in the mean of the intercepts
            "offsets": np.zeros((2, len(parameters))),
            "basis": square,  # whitens the directions that the rows determine; its other columns are zero
            "unknown": square,  # its columns span the directions that they do not
            "penalised_basis": square,  # l2 determines those too
            "inverse": square,  # of the Hessian without the penalty
            "covariance": square,
            # The parts of `inverse` along which no estimate is finite, and along which patients' scores do not vary.
            "runaway": square,
            "collapsed": square,
            "unbounded": np.zeros_like(used),
            "site_rows": np.zeros(sites),
            "clustered": np.array(False),
            "separated": np.array(False),
            "done": np.array(False),
        }

    def summarise(self, state: State, rows: Design) -> State:
        sites = np.eye(len(state["site_shares"]))[rows.sites * self.site_intercepts]
        columns = np.hstack([sites, rows.features[:, state["used"]]])
        logits = np.column_stack([np.zeros(len(columns)), columns @ state["parameters"].T])
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        truth = np.eye(logits.shape[1], dtype=bool)[rows.labels]
        risks, others = np.exp(logs[:, 1:]), range(logits.shape[1] - 1)
        # In the first pass all rows have one risk, so the Hessian would be a multiple of X'X. Two of those differ by
        # exactly the records that only one of them holds. Weights change the first step, and not where the fit ends.
        weighted = columns if state["passes"] else columns * rows.secret_weights()[:, None]
        errors, firsts = truth[:, 1:] - risks, np.flatnonzero(np.diff(rows.patients, prepend=-1))
        blocks = [[weighted.T * (risks[:, a] * ((a == b) - risks[:, b])) @ columns for b in others] for a in others]
        sums = {
            "loss": np.array(-logs[truth].sum()),
            "gradient": (errors.T @ weighted).ravel(),
            "hessian": np.block(blocks),
            "site_classes": sites.T @ truth,
            "patients": np.array(len(firsts)),
        }
        if self.site_intercepts:
            slopes = columns[:, sites.shape[1] :] @ state["parameters"][:, sites.shape[1] :].T
            sums |= offset_sums(state, slopes, rows.sites, truth[:, 1:])
        if state["clustered"]:
            scores = (errors[:, :, None] * columns[:, None]).reshape(len(columns), state["parameters"].size)
            by_patient = np.add.reduceat(scores, firsts)
            sums["meat"] = by_patient.T @ by_patient
        return sums

    def update(self, state: State, sums: State) -> State:
        parameters, passes = state["parameters"], state["passes"] + 1
        slopes = np.broadcast_to(np.arange(parameters.shape[1]) >= len(state["site_shares"]), parameters.shape)
        size = (parameters[slopes] ** 2).sum() / 2
        if sums["loss"] + state["l2"] * size > state["loss"] + _SETTLED and passes < _MOST_PASSES:
            half = state["step"] / 2
            return state | {"parameters": parameters - half, "step": half, "passes": np.array(passes)}

        if self.l2 == "auto" and passes <= _TUNING_PASSES:
            chosen = best_penalty(parameters.ravel(), sums["gradient"], sums["hessian"], slopes.ravel())
            state = state | {"l2": np.array(chosen)}
        penalty, loss = state["l2"] * slopes, sums["loss"] + state["l2"] * size
        gradient = sums["gradient"] - (penalty * parameters).ravel()
        hessian = sums["hessian"] + np.diag(penalty.ravel())
        if passes == 1:
            state = state | _directions(sums["hessian"]) | _sites(sums["site_classes"])
            state["penalised_basis"] = _directions(hessian)["basis"]
        penalised_root = _root(hessian, state["penalised_basis"])
        step = (penalised_root @ (penalised_root.T @ gradient)).reshape(parameters.shape)
        root = _root(sums["hessian"], state["basis"]) if self.l2 else penalised_root
        moved = {"inverse": root @ root.T, "parameters": parameters + step, "step": step, "passes": np.array(passes)}
        if passes == 1:
            # Its rows may have had secret weights, so it says nothing of the loss or of convergence.
            return state | moved | {"clustered": np.array(sums["patients"] < sums["site_classes"].sum())}
        shift, gain = offset_step(sums) if self.site_intercepts else (0, 0)
        moved["offsets"], gain = state["offsets"] + shift, gain + step.ravel() @ gradient
        settled = (state["settled"] + 1) * (gain < _SETTLED)
        done = gain < _CONVERGED or settled >= _SETTLED_PASSES
        if done:
            away = _growing(root, sums["hessian"], state["inverse"])
        else:
            # A fit that never ends vouches for no term.
            away = root if passes >= _MOST_PASSES else root[:, :0]
        state = (
            state
            | moved
            | (_robust(root, sums) if state["clustered"] else {"covariance": moved["inverse"]})
            | {
                "runaway": away @ away.T,
                "loss": np.array(loss),
                "settled": np.array(settled),
                "separated": np.array(away.size > 0),
                "done": np.array(done or passes >= _MOST_PASSES),
            }
        )
        return state | {"unbounded": _by_input(runaway(np.eye(parameters.size), state), state)}

    def at_site(self, states: State, place: int | None) -> State:
        if not self.site_intercepts:
            return states
        new, own = intercepts(states)
        slopes = states["parameters"][..., own.shape[-1] :]
        parameters = np.concatenate([new[..., None] if place is None else own[..., [place]], slopes], axis=-1)
        return {"used": states["used"], "parameters": parameters, "site_shares": np.ones((len(parameters), 1))}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        logits = features[..., states["used"][0]] @ states["parameters"][..., 1:].mT + states["parameters"][..., :1].mT
        return np.concatenate([np.zeros_like(logits[..., :1]), logits], axis=2)

    def for_scoring(self, states: State) -> State:
        return super().for_scoring(states) | {"offsets": states["offsets"], "unbounded": states["unbounded"]}

    def unbounded(self, state: State) -> Ints:
        return np.flatnonzero(state["unbounded"])

    def for_saving(self, states: State) -> State:
        """Only a new site's intercept. A small site's own would tell of its patients' outcomes."""
        errors = np.stack([self._std_errors(pick(states, at)) for at in range(len(states["parameters"]))])
        errors = errors[..., states["site_shares"].shape[1] - 1 :]
        if self.site_intercepts:
            errors[..., 0] = np.nan
        return super().for_saving(self.at_site(states, None)) | {"std_errors": errors}

    def _std_errors(self, state: State) -> Floats:
        """Of the parameters. NaN where a penalty, collinearity, separation or too few patients leave none."""
        each = np.eye(state["parameters"].size)
        free = (state["unknown"] ** 2).sum(axis=1) > 1e-8 * (state["basis"] ** 2).sum(axis=1)
        void = free | runaway(each, state) | collapsed(each, state) | bool(self.l2)
        return np.where(void, np.nan, np.sqrt(variances(each, state["covariance"]))).reshape(state["parameters"].shape)

    def with_inputs_rescaled(self, state: State, factor: Floats, offset: Floats) -> State:
        factor, offset = factor[state["used"]], offset[state["used"]]
        (intercept, slopes), errors = np.hsplit(state["parameters"], [1]), state["std_errors"].copy()
        errors[:, 1:] *= factor
        if offset.any():
            # The new intercept's error would need the covariance.
            errors[:, 0] = np.nan
        parameters = np.hstack([intercept + (slopes @ offset)[:, None], slopes * factor])
        return state | {"parameters": parameters, "std_errors": errors}

    def remarks(self, states: State) -> list[str]:
        if not states["separated"].any():
            return []
        if self.l2:
            return ["Some training rows lack a class, so the regression gives that class a risk near 0."]
        return [
            "A feature, level or site separates the classes in some training rows, so the regression has no "
            "finite solution and some of its risks are near 0 or 1. Features with no finite estimate get no odds "
            'ratio and no importance. For features, merge rare levels or set l2 = "auto".'
        ]


def runaway(terms: Floats, state: State) -> Mask:
    """Which of these weighted sums of one trial's parameters have no finite estimate."""
    return variances(terms, state["runaway"]) > 0.01 * variances(terms, state["inverse"])


def collapsed(terms: Floats, state: State) -> Mask:
    """Which have a cluster-robust variance that cannot be believed.

    The scores of a level's patients add up to 0. So one patient's are 0, and two patients' can nearly be.
    """
    plain = variances(terms, state["inverse"])
    lone = variances(terms, state["collapsed"]) > 0.01 * plain
    return np.asarray(lone | (variances(terms, state["covariance"]) < 0.1 * plain))


def variances(terms: Floats, covariance: Floats) -> Floats:
    return np.asarray(np.maximum(((terms @ covariance) * terms).sum(axis=1), 0))


def _by_input(marked: Mask, state: State) -> Mask:
    inputs = np.zeros_like(state["used"])
    inputs[state["used"]] = marked.reshape(state["parameters"].shape)[:, len(state["site_shares"]) :].any(axis=0)
    return inputs


def _root(hessian: Floats, basis: Floats) -> Floats:
    """Times its own transpose, the Hessian's inverse within the basis."""
    basis = basis[:, basis.any(axis=0)]
    curvatures, axes = np.linalg.eigh(basis.T @ hessian @ basis)
    root: Floats = basis @ axes / np.sqrt(np.maximum(curvatures, _FLAT))
    # Beside large curvatures, a skewed input's small one has few right digits. Once all are near 1, it has them all.
    curved = curvatures > 100 * _FLAT
    curvatures, axes = np.linalg.eigh(root[:, curved].T @ hessian @ root[:, curved])
    root[:, curved] = root[:, curved] @ axes / np.sqrt(np.maximum(curvatures, 0.1))
    return root


def _growing(root: Floats, hessian: Floats, earlier_inverse: Floats) -> Floats:
    """The directions whose variance still grows though the likelihood has levelled off.

    How far it has grown says nothing: a skewed input's also grows a millionfold, and then stops.
    """
    dual = hessian @ root
    shares, axes = np.linalg.eigh(dual.T @ earlier_inverse @ dual)
    return np.asarray(root @ axes[:, shares < 1 / _GROWTH])


def _directions(hessian: Floats) -> State:
    """From the first pass, in which every row weighs about the same."""
    scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    known, vectors = values > _COLLINEAR * values.max(), vectors / scale[:, None]
    return {"basis": vectors * known / np.sqrt(np.where(known, values, 1)), "unknown": vectors * ~known}


def _sites(counts: Floats) -> State:
    """A site that lacks a class has an infinite intercept, which must not reach their mean."""
    rows, mixed = counts.sum(axis=1), counts.all(axis=1)
    counted = mixed if mixed.any() else (rows > 0) | (not rows.any())
    return {"site_rows": rows, "site_shares": counted / counted.sum()}


def _robust(root: Floats, sums: State) -> State:
    """The cluster-robust covariance, for patients with several records, with the usual small-sample factor."""
    rows, patients = sums["site_classes"].sum(), sums["patients"]
    factor = patients / max(patients - 1, 1) * (rows - 1) / max(rows - root.shape[1], 1)
    spreads, axes = np.linalg.eigh(root.T @ sums["meat"] @ root)
    axes = root @ axes
    return {
        "covariance": factor * (axes * spreads) @ axes.T,
        "collapsed": (axes * (spreads < 1e-4)) @ axes.T,
    }
