"""Generated follow-up for the tests of survival."""

import numpy as np
import pandas as pd
from consortium import Consortium
from studies import NO_RULES, patients, write_study

from fedstudy.arrays import pick
from fedstudy.data.records import Rows
from fedstudy.outcomes.survival.survival_outcome import FROM_THE_START, SurvivalOutcome
from fedstudy.preprocess.follow_up.grid_search import GridSearch


def outcome_of(causes=1, horizons=(), censor_at=None):
    return SurvivalOutcome("status", [str(at) for at in range(causes + 1)], {}, horizons=horizons, censor_at=censor_at)


def rows_of(times, labels, entries=None, patients=None):
    size = len(times)
    values = np.column_stack([times, np.full(size, FROM_THE_START) if entries is None else entries]).astype(float)
    patients, zeros = np.arange(size) if patients is None else np.asarray(patients), np.zeros(size, dtype=np.int64)
    return Rows(np.zeros((size, 0)), np.asarray(labels), patients, zeros, zeros, values=values)


def grid_of(rows, min_count, **outcome):
    return GridSearch(min_count, outcome_of(**outcome)).alone([rows]).pick(0)


def followed(sizes=None, seed=0, causes=1, tick=None, late=False):
    """Patients with no gaps, whose hazard rises with age and stage and differs by hospital. `tick` ties their times."""
    table, rng = patients(sizes or {"a": 110, "b": 80, "c": 60}, seed, gaps=0), np.random.default_rng(seed)
    effect = (table["age"] - 60) / 20 + 0.5 * (table["stage"] == "III") + 0.3 * pd.factorize(table["hospital"])[0]
    ends = rng.exponential([30, *[50] * (causes - 1), 20], (len(table), causes + 1))
    ends[:, -1] *= np.exp(-effect)
    entry = rng.uniform(0, 8, len(table)) * (rng.random(len(table)) < 0.6 * late)
    time = entry + ends.min(axis=1)
    if tick:
        entry, time = np.floor(entry / tick) * tick, np.ceil(time / tick) * tick
    return table.assign(outcome=ends.argmin(axis=1), time=time, entry=entry)


def survival_keys(table, data=None, model=None, **changes):
    """The keys of a study of Cox regression that trains on every row, unless it is given another evaluation."""
    classes, entry = list(range(max(table["outcome"].max(), 1) + 1)), "entry" if table["entry"].any() else None
    return {
        "data": {"outcome": "survival", "classes": classes, "time": "time", "entry": entry} | (data or {}),
        "model": {"type": "cox", "hidden": None} | (model or {}),
        "methods": {"exact": {}},
        "training": None,
        "evaluation": {"repeats": 1, "test": 0.0} | changes.pop("evaluation", {}),
    } | changes


def survival_study(folder, table, guarded=False, **changes):
    return write_study(folder, table, **survival_keys(table, **({} if guarded else {"privacy": NO_RULES}) | changes))


class CoxFit:
    """One arm's first fit."""

    def __init__(self, study, arm="exact", site="shared"):
        self.consortium = Consortium(study)
        self.predictor, variant = self.consortium.predictors(arm)[site], self.consortium.variant
        self.model, self.preprocessing = variant.arms[arm].model, pick(self.predictor.preprocessing, 0)
        parts = variant.arms[arm].pipeline(variant.schema), self.preprocessing, pick(self.predictor.weights, 0)
        self.terms = pd.DataFrame(self.model.coefficients(*parts, sorted(self.consortium.sites))).set_index("term")
        self.tests = pd.DataFrame(self.model.trend_tests(*parts)).set_index("term")
