"""Real sites give a simulation's random intercepts and meta-analysis."""

import pytest
from clustered import DATA, clustered, random
from hospitals import Hospitals, assert_same_numbers
from pandas.testing import assert_frame_equal
from studies import train


@pytest.mark.slow
@pytest.mark.parametrize("family", ["logistic", "linear", "cox"])
def test_real_sites_give_the_simulations_numbers(tmp_path, family):
    sites = Hospitals(
        tmp_path,
        clustered(family, dict.fromkeys("abcdef", 130)),
        data=DATA[family],
        model={"type": family, "hidden": None},
        training=None,
        methods={"mixed": {"type": "exact", "model": random(family)}, "meta": {}},
        evaluation={"repeats": 2, "test": 0.3, "final_fit": True},
    ).approve()
    simulated, deployed = train(sites.study), sites.run()
    for table in ("coefficients", "heterogeneity", "site_estimates"):
        assert_frame_equal(deployed.tables[table], simulated.tables[table], rtol=1e-6)
    assert (deployed.coefficients["kind"] == "site").sum() == 6
    assert_same_numbers(simulated, deployed)
