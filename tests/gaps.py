"""Generated patients with gaps, and a way to look at their completed sets."""

import numpy as np
import pandas as pd
from scipy.special import expit

from fedstudy.arrays import pick
from fedstudy.study.loading.load import load_study
from fedstudy.testing.sample_study import write_study
from fedstudy.testing.simulated_sites import SimulatedSites

SIZES = {"north": 250, "south": 200, "west": 150}
COLUMNS = {
    "age": {"type": "number"},
    "marker": {"type": "number"},
    "smoker": {"type": "category", "levels": ["no", "yes"]},
    "stage": {"type": "category", "levels": ["I", "II", "III"], "ordered": True},
}


def whole(sizes=SIZES, seed=0, apart=0.5):
    """Patients with no gap. The sites' means of the marker lie `apart`."""
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), list(sizes.values()))
    age = rng.normal(60, 10, len(site))
    marker = apart * (site % 3 - 1) + 0.06 * (age - 60) + rng.normal(size=len(site))
    smoker = rng.random(len(site)) < expit(0.5 * marker)
    stage = np.searchsorted([-0.7, 0.7], 0.6 * marker + rng.logistic(size=len(site)))
    linear = 0.03 * (age - 60) + 0.7 * marker + 0.5 * smoker + 0.4 * stage - 1
    return pd.DataFrame(
        {
            "patient": np.arange(len(site)),
            "hospital": np.array(list(sizes))[site],
            "age": age,
            "marker": marker,
            "smoker": np.where(smoker, "yes", "no"),
            "stage": np.array(["I", "II", "III"])[stage],
            "outcome": np.where(rng.random(len(site)) < expit(linear), "yes", "no"),
            "amount": linear + rng.normal(size=len(site)),
        }
    )


def with_gaps(table, columns=("marker", "smoker", "stage"), share=0.25, seed=1):
    """Cases lack each column twice as often as the others."""
    rng, table = np.random.default_rng(seed), table.copy()
    for name in columns:
        table[name] = table[name].mask(rng.random(len(table)) < share * np.where(table["outcome"] == "yes", 4, 2) / 3)
    return table


def settings(**changes):
    """The study: an exact logistic regression on all rows. Each change is merged into its table."""
    usual = {
        "data": {"columns": COLUMNS},
        "preprocess": {"impute": "multiple", "imputations": 5},
        "model": {"type": "logistic", "hidden": None},
        "methods": {"exact": {}},
        "evaluation": {"test": 0, "repeats": 1},
    }
    merged = {key: usual.get(key, {}) | own for key, own in changes.items() if key != "methods"}
    return usual | changes | merged


class Imputed(SimulatedSites):
    def __init__(self, folder, table, **changes):
        super().__init__(load_study(write_study(folder, table, **settings(**changes))), folder / "work")

    def pipeline(self, arm="exact"):
        return self.variant.arms[arm].pipeline(self.variant.schema)

    def estimates(self, arm="exact"):
        fit, model = self.fit(arm).shared, self.variant.arms[arm].model
        return model.estimates(self.pipeline(arm), pick(fit.preprocessing, 0), pick(fit.weights, 0), list(self.sites))

    def remarks(self, arm="exact"):
        return " ".join(self.pipeline(arm).remarks(self.run(arm).shared_preprocessing(), pooled=True))

    def sets(self, arm="exact"):
        """Returns the first trial's completed sets, in one table. `lacked_X` marks the rows that lacked column X."""
        fitted, names, found = self.run(arm).shared_preprocessing(), list(self.variant.schema.columns), []
        for name, site in self.sites.items():
            each = next(self.pipeline(arm).completed(site, fitted, self.trials))
            lacked = pd.DataFrame(np.isnan(each.rows.features), columns=names).add_prefix("lacked_")
            for number, rows in enumerate(each):
                own = pd.DataFrame(rows.features, columns=names).join(lacked)
                own = own.assign(hospital=name, set=number, label=rows.labels, patient=rows.patients, row=own.index)
                found.append(own if rows.values is None else own.assign(value=rows.values[:, 0]))
        return pd.concat(found, ignore_index=True)
