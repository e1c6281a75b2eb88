"""The benchmark of intervals reaches inside fedstudy, so it is run at a tiny size."""

import re

import pytest
from test_benchmarks import output


@pytest.mark.slow
@pytest.mark.parametrize(("design", "metric"), [("survival, fixed, 40", "c_index"), ("count, redrawn", "deviance")])
def test_most_intervals_cover_the_truth(design, metric):
    printed = output("interval_coverage.py", "--studies", 12, "--only", design)
    rates = re.findall(rf"{metric} (?:difference )?covered: each site +([\d.]+)", printed)
    assert len(rates) == 2 and min(map(float, rates)) > 80
