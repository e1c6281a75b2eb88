"""Generated patients with a time, a number, a count or a grade, two equally good models of them, and the truth."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, xlogy
from sklearn.metrics import roc_auc_score

from fedstudy.data.schema import Schema
from fedstudy.outcomes.counts import Scored

COLUMNS, HORIZON = 3, 3.0
EFFECT = 0.5  # of each column, on the log hazard
CUTS = np.array([-1.0, 0.3, 1.8])
KEYS = {
    "survival": {"time": "t", "classes": ["censored", "other", "event"]},
    "number": {},
    "count": {"exposure": "e"},
    "ordinal": {"classes": [0, 1, 2, 3]},
}


class Patients(NamedTuple):
    inputs: np.ndarray  # [arm, row, column]. The arms measure the same things, with errors of their own
    labels: np.ndarray
    values: np.ndarray | None
    by_horizon: np.ndarray | None = None  # whether the event comes by the horizon, censored or not

    def take(self, rows):
        return Patients(self.inputs[:, rows], *(None if part is None else part[rows] for part in self[1:]))


@dataclass(frozen=True)
class Design:
    kind: str
    sizes: tuple[int, ...]  # each site's patients. A fixed test set has them all, and a redrawn one a fifth
    repeats: int = 0  # none is a fixed test set
    late: bool = False  # whether half of the patients enter late

    @property
    def schema(self):
        keys = KEYS[self.kind] | ({"entry": "s"} if self.late else {})
        data = {"outcome": self.kind, "label": "y", "columns": {"row": {"type": "number"}}}
        return Schema.model_validate(data | keys).with_horizons([HORIZON] * (self.kind == "survival"))

    def patients(self, rows, rng, truncated=True):
        drawn = 2 * rows + 50 if self.late else rows
        true = rng.normal(size=(drawn, COLUMNS))
        inputs, effect = true + 0.5 * rng.normal(size=(2, drawn, COLUMNS)), EFFECT * true.sum(axis=1)
        nothing = np.zeros(drawn, dtype=np.int64)
        if self.kind == "number":
            return Patients(inputs, nothing, (3_200 + 300 * effect + 400 * rng.standard_t(8, drawn))[:, None])
        if self.kind == "count":
            exposure = rng.uniform(0.5, 2, drawn)
            counts = rng.poisson(exposure * np.exp(0.7 + effect / 2) * rng.gamma(5, 0.2, drawn))
            return Patients(inputs, nothing, np.column_stack([counts, exposure]))
        if self.kind == "ordinal":
            return Patients(inputs, np.searchsorted(CUTS, effect + rng.logistic(size=drawn)), None)
        entry = np.where(rng.random(drawn) < 0.5 * self.late * truncated, rng.uniform(0, 2.5, drawn), -1)
        ends = np.array(
            [
                np.maximum(entry, 0) + rng.uniform(0, 10, drawn),
                rng.exponential(30, drawn),
                rng.exponential(15 / np.exp(effect)),
            ]
        )
        by_horizon = (ends[2] <= HORIZON) & (ends[2] < ends[1])
        found = Patients(inputs, ends.argmin(axis=0), np.column_stack([ends.min(axis=0), entry]), by_horizon)
        return found.take(np.flatnonzero(found.values[:, 0] > entry)[:rows])

    def fit(self, own, arm):
        """Returns an intercept and slopes: by least squares, or for times and counts by Poisson regression."""
        inputs = np.column_stack([np.ones(len(own.labels)), own.inputs[arm]])
        if self.kind in ("number", "ordinal"):
            target = own.values[:, 0] if self.kind == "number" else 1.6 * (own.labels - own.labels.mean())
            return np.linalg.solve(inputs.T @ inputs, inputs.T @ target)
        events, exposure = own.values.T
        if self.kind == "survival":
            events, exposure = own.labels == 2, own.values[:, 0] - np.maximum(own.values[:, 1], 0)
        weights = np.append(np.log(events.sum() / exposure.sum()), np.zeros(COLUMNS))
        for _ in range(6):
            expected = exposure * np.exp(inputs @ weights)
            weights += np.linalg.solve((inputs.T * expected) @ inputs, inputs.T @ (events - expected))
        return weights

    def scored(self, own, arm, weights):
        linear = weights[0] + own.inputs[arm] @ weights[1:]
        logits, risks = linear[:, None], None
        if self.kind == "ordinal":
            logits = np.log(np.diff(expit(CUTS - logits), prepend=0, append=1))
        if self.kind == "survival":
            logits, risks = np.column_stack([0 * linear, linear]), -np.expm1(-HORIZON * np.exp(logits))
        return Scored(logits, own.labels, np.zeros(logits.shape[1]), own.values, risks)

    def truths(self, weights, rows, rng):
        """Returns a model's results on new patients. Those at the horizon use no weights, since nobody is censored."""
        scored = self.scored(self.patients(rows, rng), 0, weights)
        if self.kind == "number":
            errors = scored.values[:, 0] - scored.logits[:, 0]
            squared = np.mean(errors**2)
            return {"rmse": squared**0.5, "mae": np.abs(errors).mean(), "r2": 1 - squared / scored.values.var()}
        if self.kind == "count":
            counts, expected = scored.values[:, 0], scored.values[:, 1] * np.exp(scored.logits[:, 0])
            deviance = 2 * np.mean(xlogy(counts, counts / expected) - counts + expected)
            return {"deviance": deviance, "observed_expected": counts.sum() / expected.sum()}
        found = {"c_index": self.schema.outcome.score("c_index", scored)}
        if self.kind == "ordinal":
            return found
        everyone = self.patients(rows, rng, truncated=False)
        cases, risks = everyone.by_horizon, self.scored(everyone, 0, weights).risks[:, 0]
        return found | {
            "auroc_3": roc_auc_score(cases, risks),
            "brier_3": np.mean((cases - risks) ** 2),
            "observed_expected_3": cases.mean() / risks.mean(),
            "calibration_slope_3": _logistic_slope(cases, logit(np.minimum(risks, 1 - 1e-12))),
        }


def _logistic_slope(cases, odds):
    inputs, weights = np.column_stack([np.ones(len(odds)), odds]), np.zeros(2)
    for _ in range(8):
        risks = expit(inputs @ weights)
        weights += np.linalg.solve((inputs.T * risks * (1 - risks)) @ inputs, inputs.T @ (cases - risks))
    return weights[1]
