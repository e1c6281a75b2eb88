"""The benchmark of coverage, at a size at which only its contrast can be checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_intervals_hold_the_truth_under_multiple_imputation_and_miss_it_under_median_filling():
    script = Path(__file__).parents[2] / "benchmarks" / "imputation.py"
    command = [
        sys.executable,
        script,
        "--studies",
        "3",
        "--patients",
        "3000",
        "--imputations",
        "4",
        "--only",
        "poisson",
    ]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    covers = {arm: float(share) for arm, share in re.findall(r"poisson, (\w+): covers ([\d.]+)%", printed)}
    assert covers["multiple"] > 75 and covers["median"] < 60
