"""Logistic regression by Newton's method, multinomial for more than two classes.

A trial's parameters are [class after the first, column]. The columns are the intercepts (one, or one for each
site), then the inputs. A category's first level is its reference, and has no column.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedstudy.data.records import Floats, Mask
from fedstudy.federation.wire import State
from fedstudy.models.summed import Design, SummedModel
from fedstudy.preprocess.encode import widths
from fedstudy.preprocess.pipeline import Pipeline

_MOST_PASSES = 100
_COLLINEAR = 1e-10  # of the largest eigenvalue, with columns on one scale
_SETTLED = 1e-6  # twice the gain in log-likelihood that one more step promises
# How many times a term's variance has grown since the first pass, if it is running off to infinity.
_RUNAWAY = 1e5


class Logistic(SummedModel):
    type: str = "logistic"
    l2: Annotated[float, Field(ge=0)] = 0.0
    site_intercepts: bool = False

    @property
    def sums_by_site(self) -> bool:
        return self.site_intercepts

    def size(self, width: int, classes: int) -> tuple[int, int]:
        return ((width + 1) * (classes - 1)) ** 2, width * classes

    def start(self, pipeline: Pipeline, preprocessing: State, sites: int) -> State:
        schema, used = pipeline.schema, np.ones(pipeline.width, dtype=bool)
        if pipeline.settings.encode == "onehot":
            used[np.cumsum([0, *widths(schema, pipeline.settings)])[schema.categories]] = False
        intercepts = sites if self.site_intercepts else 1
        parameters = np.zeros((len(schema.classes) - 1, intercepts + used.sum()))
        square = np.zeros((parameters.size, parameters.size))
        return {
            "used": used,
            "parameters": parameters,
            "step": parameters,
            "loss": np.array(np.inf),
            "passes": np.array(0),
            "site_shares": np.full(intercepts, 1 / intercepts),  # what a new site's intercept is made of
            "basis": square,  # whitens the directions that the rows determine; its other columns are zero
            "unknown": square,  # its columns span the directions that they do not
            "inverse": square,
            "covariance": square,
            "site_rows": np.zeros(intercepts),
            "clustered": np.array(False),
            "separated": np.array(False),
            "done": np.array(False),
        }

    def summarise(self, state: State, rows: Design) -> State:
        intercepts = np.eye(len(state["site_shares"]))[rows.sites * self.site_intercepts]
        columns = np.hstack([intercepts, rows.features[:, state["used"]]])
        logits = np.column_stack([np.zeros(len(columns)), columns @ state["parameters"].T])
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        truth = np.eye(logits.shape[1], dtype=bool)[rows.labels]
        risks, others = np.exp(logs[:, 1:]), range(logits.shape[1] - 1)
        scores = ((truth[:, 1:] - risks)[:, :, None] * columns[:, None]).reshape(len(columns), state["parameters"].size)
        by_patient = np.add.reduceat(scores, np.flatnonzero(np.diff(rows.patients, prepend=-1)))
        blocks = [[columns.T * (risks[:, a] * ((a == b) - risks[:, b])) @ columns for b in others] for a in others]
        return {
            "loss": np.array(-logs[truth].sum()),
            "gradient": scores.sum(axis=0),
            "hessian": np.block(blocks),
            "meat": by_patient.T @ by_patient,
            "site_classes": intercepts.T @ truth,
            "patients": np.array(len(by_patient)),
        }

    def update(self, state: State, sums: State) -> State:
        parameters, passes = state["parameters"], state["passes"] + 1
        penalty = np.zeros_like(parameters)
        penalty[:, len(state["site_shares"]) :] = self.l2
        loss = sums["loss"] + (penalty * parameters**2).sum() / 2
        if loss > state["loss"] + _SETTLED and passes < _MOST_PASSES:
            half = state["step"] / 2
            return state | {"parameters": parameters - half, "step": half, "passes": np.array(passes)}

        gradient = sums["gradient"] - (penalty * parameters).ravel()
        hessian = sums["hessian"] + np.diag(penalty.ravel())
        if passes == 1:
            state = state | _directions(hessian) | _sites(sums["site_classes"])
        basis = state["basis"][:, state["basis"].any(axis=0)]
        curvatures, axes = np.linalg.eigh(basis.T @ hessian @ basis)
        root = axes / np.sqrt(np.maximum(curvatures, 1e-15))
        whitened = root @ (root.T @ (basis.T @ gradient))
        root, step, moved = basis @ root, basis @ whitened, np.linalg.norm(whitened)
        # Under separation the likelihood levels off, while each step still moves some row's logit by about 1.
        separated = (step @ gradient < _SETTLED and moved > 0.3) or passes >= _MOST_PASSES
        done = separated or moved < 1e-7
        step = step.reshape(parameters.shape)
        return (
            state
            | _covariance(root @ root.T, sums, basis.shape[1])
            | {
                "inverse": root @ root.T,
                "parameters": parameters + step * (not separated),
                "step": step,
                "loss": np.array(loss),
                "passes": np.array(passes),
                "separated": np.array(separated),
                "done": np.array(done),
            }
        )

    def at_site(self, states: State, place: int | None) -> State:
        if not self.site_intercepts or place is None:
            return states
        shares = states["site_shares"]
        return states | {"site_shares": np.where(shares[:, [place]] > 0, np.eye(shares.shape[1])[place], shares)}

    def outputs(self, states: State, features: NDArray[np.float32]) -> Floats:
        intercepts, slopes = np.split(states["parameters"], [states["site_shares"].shape[1]], axis=2)
        logits = features[..., states["used"][0]] @ slopes.mT + (intercepts @ states["site_shares"][..., None]).mT
        return np.concatenate([np.zeros_like(logits[..., :1]), logits], axis=2)

    def unbounded(self, state: State) -> Mask:
        terms = runaway(np.eye(state["parameters"].size), state).reshape(state["parameters"].shape)
        inputs = np.zeros_like(state["used"])
        inputs[state["used"]] = terms[:, len(state["site_shares"]) :].any(axis=0)
        return inputs

    def remarks(self, states: State) -> list[str]:
        if not states["separated"].any():
            return []
        return [
            "A feature, level or site separates the classes in some training rows, so the regression has no "
            "finite solution and some of its risks are near 0 or 1. Features with no finite estimate get no odds "
            "ratio and no importance. For features, merge rare levels or set l2 = 1."
        ]


def runaway(terms: Floats, state: State) -> Mask:
    """Which of these weighted sums of one trial's parameters have no finite estimate."""
    first, last = ((terms @ state["basis"]) ** 2).sum(axis=1), ((terms @ state["inverse"]) * terms).sum(axis=1)
    return np.asarray(state["separated"] & (last > _RUNAWAY * first))


def _directions(hessian: Floats) -> State:
    """From the first pass, in which every row weighs the same."""
    scale = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    known, vectors = values > _COLLINEAR * values.max(), vectors / scale[:, None]
    return {"basis": vectors * known / np.sqrt(np.where(known, values, 1)), "unknown": vectors * ~known}


def _sites(counts: Floats) -> State:
    """A site that lacks a class has an infinite intercept, which must not reach the mean that other sites get."""
    rows, mixed = counts.sum(axis=1), counts.all(axis=1)
    counted = mixed if mixed.any() else rows > 0
    return {"site_rows": rows, "site_shares": counted / counted.sum()}


def _covariance(inverse: Floats, sums: State, rank: int) -> State:
    """Cluster-robust if some patient has several records, with the usual small-sample factor."""
    rows, patients = sums["site_classes"].sum(), sums["patients"]
    if patients == rows:
        return {"covariance": inverse, "clustered": np.array(False)}
    factor = patients / max(patients - 1, 1) * (rows - 1) / max(rows - rank, 1)
    return {"covariance": factor * inverse @ sums["meat"] @ inverse, "clustered": np.array(True)}
