"""Generated patients whose treatment is confounded, and studies of its effect."""

import numpy as np
import pandas as pd
from scipy.special import expit
from studies import COLUMNS, one, patients, train, write_study

from fedstudy.results.run_record import read_record

SIZES = {"north": 300, "south": 200, "west": 150}
DATA = {
    "class": {"label": "died", "classes": [0, 1]},
    "ordinal": {"outcome": "ordinal", "label": "grade", "classes": [0, 1, 2, 3]},
    "number": {"outcome": "number", "label": "score", "classes": None},
    "count": {"outcome": "count", "label": "visits", "exposure": "years", "classes": None},
    "survival": {"outcome": "survival", "label": "died", "classes": [0, 1], "time": "days"},
}


def treated_patients(sizes=SIZES, seed=0):
    """Older patients, later stages and the south get the drug more often, and fare worse."""
    table, rng = patients(sizes, seed, gaps=0).drop(columns="outcome"), np.random.default_rng(seed + 1)
    count, stage = len(table), table["stage"].map({"I": -1, "II": 0, "III": 1})
    risk = (table["age"] - 60) / 15 + stage / 2 + (table["hospital"] == "south") / 2
    drug = rng.random(count) < expit(0.8 * risk - 0.3)
    harm = risk - 0.6 * drug
    years, event, lost = rng.uniform(0.5, 2, count), rng.exponential(30 * np.exp(-harm)), rng.uniform(0, 80, count)
    return table.assign(
        drug=np.where(drug, "new", "old"),
        died=(event < lost) * 1,
        days=np.minimum(event, lost).round(2),
        grade=np.digitize(harm + rng.logistic(size=count), [-1, 0, 1]),
        score=(50 + 8 * harm + rng.normal(0, 6, count)).round(2),
        years=years.round(2),
        visits=rng.poisson(years * np.exp(harm / 2)),
    )


def effect_tables(kind="class", effect=None, data=None, levels=("old", "new")):
    """Returns the tables of a study that has an effect and no arm."""
    columns = COLUMNS | {"drug": {"type": "category", "levels": list(levels)}}
    tables = {
        "data": DATA[kind] | {"columns": columns} | (data or {}),
        "effect": {"treatment": "drug"} | (effect or {}),
    }
    return tables | dict.fromkeys(("model", "training", "methods", "evaluation"))


def effect_study(folder, table, kind="class", effect=None, data=None, levels=("old", "new"), **changes):
    if "methods" not in changes and changes.get("evaluation"):
        changes["evaluation"] = {"bootstraps": None} | changes["evaluation"]
    return write_study(folder, table, **effect_tables(kind, effect, data, levels) | changes)


def estimated(folder, table, *keys, **changes):
    return train(effect_study(folder, table, *keys, **changes))


def figure(results, measure, analysis="weighted", group="", **wanted):
    return one(results.effect, analysis=analysis, measure=measure, group=group, **wanted)


def notices_of(results):
    return " ".join(notice.text for notice in read_record(results.folder).variants["main"].notices)


def design_of(table, by_site=True):
    columns = ["age", "dose", "sex", "stage", *["hospital"] * by_site]
    return pd.get_dummies(table[columns], drop_first=True, dtype=float).assign(intercept=1.0)
