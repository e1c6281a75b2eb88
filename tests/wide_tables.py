"""Generated tables with more columns than their patients allow sums of products for."""

import numpy as np
import pandas as pd
from regressions import study_of

SITES = ["north", "south", "west"]


def wide_table(family, patients=71, columns=40, records=1, classes=("no", "yes"), seed=0):
    """Returns the table, its columns' names and the keys of [data]. The columns are correlated, as embeddings are."""
    rng, rows, names = np.random.default_rng(seed), patients * records, [f"x{at}" for at in range(columns)]
    patient, sizes = np.repeat(np.arange(patients), records), np.arange(1, columns + 1) ** -0.6
    factors = rng.normal(size=(patients, columns))[patient] + 0.1 * rng.normal(size=(rows, columns))
    inputs = factors * sizes @ np.linalg.qr(rng.normal(size=(columns, columns)))[0] * 10 + rng.normal(size=columns)
    effect = factors[:, 0] - factors[:, 1] + factors[:, 2]
    noisy, own = effect + rng.logistic(size=patients)[patient], {}
    if family == "linear":
        # An SD of 400 is one that rounding leaves as it is.
        own["outcome"] = 3_000 + 400 * noisy / noisy.std()
    elif family in ("poisson", "negative_binomial"):
        own["years"] = rng.uniform(0.5, 2, rows).round(2)
        own["outcome"] = rng.poisson(own["years"] * np.exp(1 + 0.4 * effect) * rng.gamma(2, 0.5, rows))
    elif family == "cox":
        ends = np.array([rng.exponential(mean, rows) for mean in (60, 40, 20 * np.exp(-0.6 * effect))])
        own = {"outcome": np.array(["censored", "other", "event"])[ends.argmin(axis=0)], "time": np.ceil(ends.min(0))}
    else:
        classes = ("low", "middle", "high") if family == "ordinal" else classes
        edges = np.quantile(noisy, np.arange(1, len(classes)) / len(classes))
        own["outcome"] = np.array(classes)[np.searchsorted(edges, noisy)]
    own |= {"patient": [f"P{number}" for number in patient], "hospital": np.array(SITES)[patient % 3]}
    data = {"columns": {name: {"type": "number"} for name in names}}
    data |= {"classes": list(classes)} if family == "logistic" else {}
    return pd.concat([pd.DataFrame(inputs.round(6), columns=names), pd.DataFrame(own)], axis=1), names, data


def wide_study(family, model, data, **changes):
    """Fills gaps with means, since the search for medians would take longer than the fit."""
    return study_of(family, model, data, **{"preprocess": {"impute": "mean"}} | changes)


def scaled(table, names):
    return ((table[names] - table[names].mean()) / table[names].std(ddof=0)).to_numpy()
