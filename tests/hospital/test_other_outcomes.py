"""Times, numbers and counts at real sites: the simulation's numbers, and the rules on small numbers."""

import numpy as np
import pytest
from hospitals import Hospitals
from pandas.testing import assert_frame_equal
from studies import one, patients, rows, train, write_study

from fedstudy.data.source import Source
from fedstudy.federation.limits import Limits
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.site_data import read_site_data
from fedstudy.problems import StudyError
from fedstudy.report.page import write_report
from fedstudy.runner.planning.plan import plan_file
from fedstudy.study.loading.load import load_study
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

REGRESSIONS = {"survival": "cox", "number": "linear", "count": "negative_binomial", "ordinal": "ordinal"}
SIZES = {"north": 400, "south": 300, "west": 300}


@pytest.mark.slow
@pytest.mark.parametrize("kind", REGRESSIONS)
def test_real_sites_give_the_simulations_numbers(tmp_path, kind):
    regression = {"type": REGRESSIONS[kind]}
    methods = {
        "local": {"model": regression},
        "exact": {"model": regression},
        "curved": {"type": "exact", "model": regression | {"splines": ["age"]}},
        "meta": {"model": regression},
        "fedavg": {},
        "trees": {"type": "exact", "model": {"type": "boosting", "trees": 3, "depth": 2}},
    }
    evaluation = {"repeats": 2, "test": 0.3, "final_fit": True, "horizons": [12] if kind == "survival" else None}
    table = with_outcome(patients(SIZES), kind)
    keys = {
        "data": OUTCOMES[kind],
        "methods": methods,
        "evaluation": evaluation,
        "explain": {"methods": ["importance"]},
    }
    sites = Hospitals(tmp_path, table, **keys).approve()
    simulated, deployed = train(sites.study), sites.run()
    for name in ("comparisons", "importance"):
        assert_frame_equal(getattr(deployed, name), getattr(simulated, name), rtol=1e-9)
    shared = (rows(run.coefficients, site="all").reset_index(drop=True) for run in (deployed, simulated))
    assert_frame_equal(*shared, rtol=1e-9)
    exact = ~deployed.metrics["note"].str.startswith("approximate")
    assert exact[deployed.metrics["site"].isin(SIZES)].all()
    assert_frame_equal(deployed.metrics[exact], simulated.metrics[exact], rtol=1e-9)
    default = deployed.comparisons["metric"][0]
    np.testing.assert_allclose(
        *(rows(run.summary, site="all", metric=default)["mean"] for run in (deployed, simulated)), rtol=0.02
    )
    write_report(deployed)


def rare_counts(where):
    """Generated patients with no event, but for three of them at these hospitals."""
    table = with_outcome(patients(SIZES), "count")
    few = table["hospital"].isin(where)
    table.loc[few, "outcome"] = 0
    table.loc[table[few].index[:3], "outcome"] = 2
    return table


POISSON = {"data": OUTCOMES["count"], "model": {"type": "poisson", "hidden": None}}


def test_a_study_in_which_few_counts_are_not_zero_is_refused(tmp_path):
    study = write_study(tmp_path, rare_counts(SIZES), methods={"exact": {}}, **POISSON)
    with pytest.raises(StudyError, match="An outcome other than the commonest has under 5 training patients"):
        plan_file(study, {})


@pytest.mark.slow
def test_a_site_with_few_such_counts_adds_to_a_masked_total_and_shows_nothing_of_its_own(tmp_path):
    table = rare_counts(["west"])
    methods = {"exact": {}, "transfer": {"model": {"type": "boosting", "trees": 3}}}
    sites = Hospitals(tmp_path, table, methods=methods, evaluation={"repeats": 1}, **POISSON).approve()
    assert "nothing is learnt from west" in " ".join(sites.plan().summaries[0].screening)
    results = sites.run()
    assert rows(results.metrics, site="west")["value"].isna().all()
    assert rows(results.cohort, site="west", section="outcome", item="outcome").empty
    overall = one(results.cohort, site="all", section="outcome", item="outcome", statistic="mean")
    assert overall["value"] == pytest.approx(table["outcome"].mean(), abs=0.005)


def test_table_one_describes_the_follow_up_and_the_approval_names_its_columns(tmp_path):
    table = with_outcome(patients(), "survival")
    sites = Hospitals(tmp_path, table, data=OUTCOMES["survival"], methods={"majority": {}})
    assert "Outcome: outcome and time" in disclosure(sites.review("north"))["What will be read"]
    found = rows(train(sites.study).cohort, site="north", section="outcome").set_index("statistic")["value"]
    times = rows(table, hospital="north")["time"]
    assert found[["mean", "sd", "median"]].tolist() == pytest.approx([times.mean(), times.std(), times.median()])


@pytest.mark.parametrize("patient", ["patient", None])
@pytest.mark.parametrize(("kind", "column"), [("survival", "time"), ("number", "outcome"), ("count", "years")])
def test_an_outcome_that_is_mended_for_one_patient_takes_four_others_with_it(tmp_path, kind, column, patient):
    table = with_outcome(patients({"north": 60}), kind)
    sites = Hospitals(tmp_path, table, data=OUTCOMES[kind] | {"patient": patient})
    study, path = load_study(sites.study), tmp_path / "north.csv"

    def answered():
        table.to_csv(path, index=False)
        held = read_site_data(
            study.variants[0], Source(path=str(path)), study, sites.kits["north"], Limits(10, 5), True
        )
        return len(held.cohort.records)

    assert answered() == 60
    table.loc[7, column] += 0.125
    assert answered() == 55
