from dataclasses import replace

import numpy as np
import pytest

from fedstudy.data.schema import Schema
from fedstudy.outcomes.counts import Scored
from fedstudy.outcomes.score_sets import measure_sets
from fedstudy.outcomes.survival.survival_metrics import survival_metrics
from fedstudy.testing.sample_study import OUTCOMES

KEYS = {**OUTCOMES, "three classes": {"classes": ["a", "b", "c"]}}


@pytest.mark.parametrize("kind", KEYS)
def test_many_sets_of_scores_are_measured_as_each_would_be_alone(kind):
    keys = {"label": "outcome", "classes": ["no", "yes"], "columns": {"x": {"type": "number"}}} | KEYS[kind]
    outcome, rng = (
        Schema(**{key: one for key, one in keys.items() if one is not None}).outcome,
        np.random.default_rng(0),
    )
    outcome = (
        replace(outcome, horizons=(1.0,), metrics=survival_metrics((1.0,), None)) if kind == "survival" else outcome
    )
    first = outcome.generated(rng)
    if kind == "survival":
        first.values[::3, 1] = first.values[::3, 0] / 2  # late entries
    sets = [first._replace(logits=(first.logits + rng.normal(size=first.logits.shape)).round(1)) for _ in range(3)]
    sets = [one if one.risks is None else one._replace(risks=rng.random(one.risks.shape).round(2)) for one in sets]
    joined = Scored.join(sets)._replace(labels=first.labels, values=first.values, bars=first.bars)
    for name in outcome.metrics:
        alone = [outcome.score(name, one) for one in sets]
        np.testing.assert_allclose(measure_sets(outcome, name, joined), alone, rtol=1e-7, err_msg=name)
