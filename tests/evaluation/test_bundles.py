"""Very many test patients are resampled in bundles."""

from types import SimpleNamespace

import numpy as np
import pytest
from studies import marks_of, outcome_of

from fedstudy.evaluation.scoring import bootstrap
from fedstudy.outcomes.counts import COARSE

OUTCOME = outcome_of()
SITE = SimpleNamespace(schema=SimpleNamespace(outcome=OUTCOME), name="north", place=None, seed_of=lambda place: 0)


@pytest.mark.parametrize("rows_each", [1, 3])
def test_bundles_give_the_standard_error_of_a_mean_over_patients(monkeypatch, rows_each):
    """The rows are in order of class and score, as a cohort's are, and a patient's rows are copies of one."""
    monkeypatch.setattr(bootstrap, "MOST_PATIENTS", 2_999)
    monkeypatch.setattr(bootstrap, "BUNDLES", 1_000)
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(3_000), rows_each)
    labels = np.sort(rng.integers(2, size=3_000))
    odds = rng.normal(size=3_000) + 2 * labels - 1
    odds = odds[np.lexsort([odds, labels])]
    marks = marks_of(np.column_stack([0 * odds, odds])[patients], labels[patients], np.zeros(2), COARSE)
    assert len(bootstrap.bundled(SITE, [marks], patients)[1]) == 1_000
    found = bootstrap.site_deviations(SITE, [marks], 2 * patients)["deviations"][:, OUTCOME.place_of("brier")]
    errors = (labels - 1 / (1 + np.exp(-odds))) ** 2
    assert found.std() == pytest.approx(errors.std() / np.sqrt(3_000), rel=0.1)
    assert abs(found.mean()) < 0.15 * found.std()
