"""Real sites fit each regression to the same bits as their simulation, secret weights and all."""

import pytest
from hospitals import Hospitals
from pandas.testing import assert_frame_equal
from regressions import generated, study_of
from studies import rows, train

ARMS = {
    "linear": {"ridge": {"l2": "auto"}, "by_site": {"site_intercepts": True}},
    "negative_binomial": {"poisson": {"type": "poisson", "l1": "auto"}},
    "ordinal": {"firth": {"firth": True}},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", list(ARMS))
def test_real_sites_give_the_simulations_coefficients_and_scores(tmp_path, family):
    methods = {"exact": {}} | {name: {"type": "exact", "model": model} for name, model in ARMS[family].items()}
    changes = study_of(family, methods=methods, evaluation={"test": 0.3, "repeats": 2, "final_fit": True})
    sites = Hospitals(tmp_path, generated(family), **changes).approve()
    simulated, deployed = train(sites.study), sites.run()
    assert set(deployed.coefficients["method"]) == set(methods)
    assert_frame_equal(deployed.coefficients, simulated.coefficients, check_exact=True)
    losses = [rows(run.metrics, site="north", metric="loss")["value"].tolist() for run in (simulated, deployed)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-9)
