"""A small run of the benchmark that starts thirty sites."""

import importlib
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal
from studies import train

from fedstudy.hospital.post.returns import returned
from fedstudy.results.run_record import read_record


@pytest.mark.slow
def test_sites_with_their_own_keys_finish_a_proposed_study_though_one_is_killed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    study, results, kits, offline = importlib.import_module("many_sites").run_across(tmp_path, 4)
    assert offline == {"site 03"} and [len(returned(kit)) for kit in kits.values()] == [1] * 4
    assert list(read_record(results.folder).study["keys"]) == list(kits)
    assert_frame_equal(results.coefficients, train(study).coefficients, check_exact=True)
