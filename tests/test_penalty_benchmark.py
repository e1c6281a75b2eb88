"""A tiny run of the benchmark of automatic penalties."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd


def test_the_automatic_ridge_is_far_better_than_none_where_columns_are_many(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    benchmark, rng = importlib.import_module("penalty_choice"), np.random.default_rng(0)
    scenario = benchmark.SCENARIOS["100 patients, 30 columns"]
    losses = pd.DataFrame(benchmark.study(scenario, rng) for _ in range(3)).mean()
    assert losses['l2 = "auto"'] < losses["almost none"] / 2
    assert losses["best"] <= losses["left out"]
