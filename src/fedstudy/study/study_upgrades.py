"""Gives a study that an earlier release stored the settings with which it ran then.

A new key needs its line in the upgrade, with the value that does what earlier releases did. A new key or a changed
default needs its line in FORMER_DEFAULTS, unless leaving the key out still means the same.
"""

import copy
from collections.abc import Iterator

from fedstudy.formats import Fields
from fedstudy.study.differences import UNRECORDED
from fedstudy.study.loading.findings import Table
from fedstudy.study.loading.load import resolve_study
from fedstudy.study.study import Study

# By release, then table: what a study file got then, where it gets something else today.
FORMER_DEFAULTS: dict[str, dict[str, Table]] = {
    "0.1.0": {
        "privacy": {"secure_sum": False, "min_rows": 1, "min_count": 1},
        "data": {"drop_duplicates": False},
        "evaluation": {"tell_sites_apart": False},
    },
}


def as_read_by(release: str, study: Study) -> Study:
    """Reads the same study file with that release's defaults for the keys that it leaves out."""
    if release not in FORMER_DEFAULTS:
        return study
    tables = {name: former | study.document.get(name, {}) for name, former in FORMER_DEFAULTS[release].items()}
    if study.document.get("model", {}).get("type") == "resnet3d":
        tables["model"] = {"dilated": False} | study.document["model"]
    return resolve_study(study.document | tables, {})


def variant_1_to_2(variant: Fields) -> Fields:
    """Adds what format 1 left out: some keys at their defaults, the candidates' arms, and the ensembles' bases."""
    variant = copy.deepcopy(variant)
    for table, lacking in _lacking_in_1(variant):
        table |= {key: value for key, value in lacking.items() if key not in table}
    return variant


def _lacking_in_1(variant: Fields) -> Iterator[tuple[Fields, Fields]]:
    yield variant, {"select": []}
    yield variant["evaluation"], {"subgroups": [], "more_metrics": [], "horizons": [], "tell_sites_apart": False}
    yield variant["evaluation"], dict.fromkeys(("expected_r2", "expected_auroc", "bootstraps"))
    yield (
        variant["data"],
        {"outcome": "class"} | dict.fromkeys(("time", "entry", "censor_at", "exposure", "unit", "range")),
    )
    yield variant["data"], {"required": [], "outcome_label": None, "class_labels": {}}
    yield variant["data"], {"include": [], "criteria_columns": {}, "omop": None}
    yield variant["data"], {"pool": None, "slides": None}
    yield from ((column, {"label": None, "labels": {}}) for column in variant["data"]["columns"].values())
    yield variant["explain"], {"examples": 1, "samples": 1_000}
    yield variant["privacy"], {"min_rows": 1, "min_count": 1}
    if variant["simulate"]:
        yield variant["simulate"], {"histogram_shift": None}
    for stage in variant["select"]:
        yield stage, {"candidates": UNRECORDED}
    for arm in variant["methods"].values():
        yield arm, {"columns": None}
        yield arm, {"base": UNRECORDED if arm["method"]["type"] == "ensemble" else None}
        yield arm["preprocess"], dict.fromkeys(("size", "normalise", "window", "spacing", "mask_margin"))
        yield arm["preprocess"], dict.fromkeys(("embedding", "slices", "copies", "network"))
        yield arm["preprocess"], {"predictors": "image" if arm["preprocess"].get("normalise") else None}
        if "impute" in arm["preprocess"]:
            yield arm["preprocess"], {"imputations": 20}
        if arm["model"]["type"] in ("cnn", "resnet3d"):
            yield arm["model"], {"adapters": 0, "head_start": "random", "batch_norm": None}
        if arm["model"]["type"] == "resnet3d":
            yield arm["model"], {"dilated": False}
        if arm["model"]["type"] == "logistic":
            yield arm["model"], {"l1": 0.0, "firth": False, "splines": [], "interactions": []}
        if "rounds" in arm["training"]:
            yield arm["training"], {"images_per_record": None}
            yield arm["training"], dict.fromkeys(("keep_best_local", "augment", "precision"))
            yield arm["training"], {"schedule": "constant", "warmup": 0.0}
