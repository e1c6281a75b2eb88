"""Riley's criteria for the size of a study. The expected numbers are what pmsampsize 0.1.0 gives."""

import numpy as np
import pytest
from studies import patients, write_study

from fedstudy.api import check
from fedstudy.cli.terminal import show_check
from fedstudy.evaluation import riley
from fedstudy.runner.planning.sample_size import sample_size
from fedstudy.testing.sample_study import OUTCOMES, with_outcome


@pytest.mark.parametrize(
    ("r2", "parameters", "share", "expected"),
    [
        (0.288, 24, 0.174, [623, 662, 221]),
        (0.05, 10, 0.3, [1750, 272, 323]),
        (0.02, 7, 0.02, [3115, 775, 31]),
        (0.5, 3, 0.5, [37, 56, 385]),
    ],
)
def test_two_classes(r2, parameters, share, expected):
    assert list(riley.for_classes(parameters, np.array([1 - share, share]), lambda _: r2).values()) == expected


@pytest.mark.parametrize(("auroc", "share", "expected"), [(0.89, 0.174, 0.2908), (0.75, 0.05, 0.0412)])
def test_an_auroc_gives_the_r2_that_pmsampsize_finds_by_simulation(auroc, share, expected):
    assert riley.r2_of_auroc(auroc, share) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("r2", "parameters", "share", "expected"), [(0.051, 30, 0.065 * 2.07, [5143, 1039]), (0.3, 8, 0.5, [198, 161])]
)
def test_survival(r2, parameters, share, expected):
    assert list(riley.for_survival(parameters, share, r2).values()) == expected


@pytest.mark.parametrize(
    ("r2", "parameters", "mean", "sd", "expected"),
    [(0.2, 25, 1.9, 0.6, [918, 401, 259]), (0.15, 4, 3000, 600, [98, 69, 238])],
)
def test_a_number(r2, parameters, mean, sd, expected):
    *found, for_the_mean = riley.for_a_number(parameters, r2, mean, sd).values()
    assert found == expected and for_the_mean < min(expected)


def test_a_mean_near_its_sd_asks_for_most():
    # 1.9649 * 1 * sqrt(0.8 / 483) is the first such margin under a tenth of 0.8.
    assert riley.for_a_number(2, 0.2, 0.8, 1)["mean"] == 483


def test_each_pair_of_several_classes_must_have_enough():
    # The two rare classes are a fifth of all, and pmsampsize asks 1,750 of a pair.
    assert riley.for_classes(10, np.array([0.8, 0.1, 0.1]), lambda _: 0.05)["shrinkage"] == pytest.approx(8750, abs=5)


def test_check_gives_the_size_for_the_studys_own_parameters_and_share(tmp_path, capsys):
    table = patients({"north": 200, "south": 100}, gaps=0).assign(outcome=np.resize(["yes"] * 3 + ["no"] * 7, 300))
    # Age has four terms, dose three, sex one and stage two.
    splines = [{"column": "age", "knots": 5}, {"column": "dose", "knots": 4}]
    keys = {"model": {"type": "logistic", "hidden": None, "splines": splines}, "methods": {"exact": {}}}
    show_check(check(write_study(tmp_path, table, evaluation={"expected_r2": 0.05}, **keys)))
    said = "For 10 parameters and an R² of 0.05, Riley’s criteria ask for 1,750 training records. There are 240."
    assert capsys.readouterr().out.count(said) == 1


@pytest.mark.parametrize(("kind", "model"), [("survival", "cox"), ("number", "linear"), ("ordinal", "ordinal")])
def test_other_outcomes_get_their_own_criteria(tmp_path, kind, model):
    table, keys = with_outcome(patients(gaps=0), kind), {"model": {"type": model, "hidden": None}}
    study = write_study(tmp_path, table, data=OUTCOMES[kind], methods={"exact": {}}, **keys)
    found = sample_size(check(study, {"evaluation.expected_r2": 0.2}).summaries[0]).required
    if kind == "number":
        assert found.criteria == riley.for_a_number(5, 0.2, table["outcome"].mean(), table["outcome"].std())
    elif kind == "survival":
        assert found.criteria == riley.for_survival(5, (table["outcome"] == "event").mean(), 0.2)
    else:
        share = max((table["outcome"] == end).mean() for end in ("low", "high"))
        assert found.criteria == riley.for_classes(5, np.array([share, 1 - share]), lambda _: 0.2)
