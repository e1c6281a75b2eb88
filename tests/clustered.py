"""Generated patients at sites that differ, and regressions fitted to all their rows."""

import numpy as np
import pandas as pd
from consortium import Consortium
from studies import NO_RULES, patients, write_study

from fedstudy.arrays import pick

FORMULA = "age + dose + sex + stage"
SLOPES = ["age", "dose", "sex=m", "stage=II", "stage=III"]
SIZES = {f"s{at:02}": size for at, size in enumerate([90, 70, 60, 50, 40, 30, 25, 12, 8, 5, 3, 1])}
DATA = {
    "logistic": {"classes": [0, 1]},
    "linear": {"outcome": "number", "classes": None},
    "poisson": {"outcome": "count", "classes": None, "exposure": "years"},
    "negative_binomial": {"outcome": "count", "classes": None, "exposure": "years"},
    "ordinal": {"outcome": "ordinal", "classes": [0, 1, 2, 3]},
    "cox": {"outcome": "survival", "classes": [0, 1], "time": "time"},
}


def clustered(family, sizes=SIZES, sd=0.7, slope_sd=0.0, seed=0):
    """The sites' intercepts have this SD, and their effects of ten years of age have `slope_sd`."""
    table, rng = patients(sizes, seed, gaps=0), np.random.default_rng(seed + 1)
    sites, rows = pd.factorize(table["hospital"])[0], len(table)
    intercepts, slopes = rng.normal([[0], [0.5]], [[sd], [slope_sd]], (2, len(sizes)))[:, sites]
    linear = intercepts + slopes * (table["age"] - 60) / 10 + 0.4 * (table["stage"] == "III")
    years, ends = rng.uniform(0.5, 2, rows).round(2), rng.exponential([20, 30], (rows, 2))
    events = ends[:, 0] * np.exp(-linear)
    outcomes = {
        "logistic": (linear + rng.logistic(size=rows) > 0.5).astype(int),
        "linear": (3_000 + 200 * (linear + rng.normal(size=rows))).round(1),
        "poisson": rng.poisson(years * np.exp(linear)),
        "negative_binomial": rng.poisson(years * np.exp(linear + 1) * rng.gamma(3, 1 / 3, rows)),
        "ordinal": np.searchsorted([-1, 0.3, 1.5], linear + rng.logistic(size=rows)),
        "cox": (events < ends[:, 1]).astype(int),
    }
    return table.assign(outcome=outcomes[family], years=years, time=np.ceil(np.minimum(events, ends[:, 1]) / 3))


def study_of(folder, family, table, guarded=False, model=None, data=None, **changes):
    """Writes a study that trains on every row, unless it is given another evaluation."""
    usual = {"methods": {"exact": {}}, "evaluation": {"repeats": 1, "test": 0.0}, "training": None}
    usual |= {} if guarded else {"privacy": NO_RULES}
    model = {"type": family, "hidden": None} | (model or {})
    return write_study(folder, table, data=DATA[family] | (data or {}), model=model, **usual | changes)


def random(family):
    return {"site_intercepts": "random"} | ({"baseline": "shared"} if family == "cox" else {})


class Fit:
    """One arm's first fit."""

    def __init__(self, study, arm="exact", site="shared", **changes):
        self.consortium = Consortium(study, **changes)
        self.predictor, variant = self.consortium.predictors(arm)[site], self.consortium.variant
        self.arm, self.state = variant.arms[arm], pick(self.predictor.weights, 0)
        parts = self.arm.pipeline(variant.schema), pick(self.predictor.preprocessing, 0), self.state
        self.terms = pd.DataFrame(self.arm.model.coefficients(*parts, sorted(self.consortium.sites))).set_index("term")

    @property
    def sd(self):
        return self.terms.loc["SD of site intercepts", "estimate"]
