"""Methods, sample size, the checklists and model cards say what was run."""

import numpy as np
import pytest
from hospitals import Hospitals
from matplotlib.colors import to_rgb
from private import private_study
from report.reading import cells, parse, read_page, section, with_class, words
from skimage.color import deltaE_ciede2000, rgb2lab
from studies import COLUMNS, one, patients, rows, write_study

import fedstudy
from fedstudy.report.canvas import Look
from fedstudy.report.paper.checklists import CLAIM, TRIPOD
from fedstudy.report.paper.closing_sections import Facts
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.planning.sample_size import sample_size


def methods(results):
    return " ".join(map(words, with_class(read_page(results), "methods")))


def test_the_methods_follow_the_study(usual):
    text = methods(usual)
    for said in (
        "648 records, one for each patient",
        "no outcome: 5",
        "4 predictors: age, dose, sex and stage",
        "20% of patients were drawn for testing, afresh in each of 6 repeats",
        "a perceptron with 1 hidden layer of 6 ReLU units",
        "cross-entropy by Adam (learning rate 0.02) in batches of 16, for 10 rounds of 2 epochs",
        "each patient’s influence",
        "within ±0.02",
        "A level with fewer than 5 training patients was merged into another",
        "median was a round number near it",
        "were added as under secure aggregation",
    ):
        assert said in text
    assert not any(word in text for word in ("bootstrap", "masked", "balanced", "For local", "hidden,"))


def test_the_methods_say_where_arms_differ(run):
    trees = {"type": "boosting", "trees": 3, "dropout": 0.2}
    arms = {
        "dart": {"type": "incremental", "model": trees, "training": {"balance": {"match": ["age"]}}},
        "fedprox": {"mu": 0.5, "training": {"loss": "focal", "keep_best": "auroc", "keep_best_local": "loss"}},
    }
    evaluation = {"repeats": 1, "test": 0, "validation": 0.2, "test_sites": ["west"]}
    text = methods(run(methods=arms, evaluation=evaluation))
    for said in (
        "west served only for testing",
        "FedProx with mu 0.5 (fedprox)",
        "For dart, the model was gradient-boosted trees (3 at each site of depth 3, learning rate 0.1, DART",
        "For dart, each site’s training rows were balanced by downsampling to a ratio of 1 to 1, matched on age",
        "For fedprox, it was trained on the focal loss (gamma 2)",
        "best validation AUROC",
        "each site sent its best epoch by validation loss",
        "1,000 bootstrap resamples",
    ):
        assert said in text
    assert "Nadeau" not in text and "drawn for testing" not in text


def test_each_sites_events_are_counted_from_its_training_rows(usual):
    part = section(read_page(usual), "size")
    (criteria, table), trained = map(cells, part.iter("table")), rows(usual.confusion, method="fedavg", part="train")
    rarest = rows(trained, site="all").groupby("true")["count"].sum().idxmin()
    # Age, dose, one level of sex and two of stage; and a network of 7 inputs, 6 units and 1 output.
    assert "5 parameters" in words(part) and f"{7 * 6 + 6 + 6 + 1} weights" in words(part)
    for site in ("north", "west"):
        events = int(table[site]["Events"])
        assert abs(events - rows(trained, site=site, true=rarest)["count"].sum()) <= 1
        assert float(table[site]["Per parameter"]) == pytest.approx(events / 5)
    assert f"ask for {max(int(row['Records']) for row in criteria.values())} training records" in words(part)
    assert table["west"]["Warning"] == "too few"


@pytest.mark.parametrize(("size", "warned"), [(384, True), (386, False)])
def test_check_warns_below_rileys_size(tmp_path, size, warned):
    """Half are cases, and to know that to within 0.05 takes 1.96² × 0.25 / 0.05² patients."""
    table = patients({"north": size}).assign(outcome=["yes", "no"] * (size // 2))
    summary = plan_file(write_study(tmp_path, table, evaluation={"test": 0, "expected_r2": 0.3}), {}).summaries[0]
    assert any("ask for 385 training records" in notice.text for notice in notices(summary)) == warned


def test_the_size_is_that_of_the_models_that_are_tested(tmp_path):
    table = patients(dict.fromkeys("abc", 100)).assign(outcome=np.resize(["yes"] + ["no"] * 4, 300))
    summary = plan_file(write_study(tmp_path, table, evaluation={"leave_one_site_out": True}), {}).summaries[0]
    assert any("Without the largest site, there are 200" in notice.text for notice in notices(summary))


def test_events_are_of_the_class_that_is_known_to_be_rarest(tmp_path):
    table = patients({"a": 503, "b": 340})
    table["outcome"] = ["no"] * 3 + ["yes"] * 500 + ["no"] * 40 + ["yes"] * 300
    size = sample_size(Hospitals(tmp_path, table, methods={"fedavg": {}}).approve().plan().summaries[0])
    assert (size.rarest, size.known, size.exact) == ("no", 32, False)


def test_only_a_private_arms_card_claims_privacy(tmp_path):
    methods = {"majority": {}, "fedavg": {}}
    models = fedstudy.run(private_study(tmp_path, methods=methods), tmp_path / "out").folder / "models" / "main"
    assert ["DP-SGD" in words(parse(models / arm / "card.html")) for arm in methods] == [False, True]


def test_the_checklists_have_every_number_once():
    parts = {
        3: "abc",
        5: "ab",
        6: "abc",
        8: "abc",
        9: "abc",
        12: "abcdefg",
        18: "abcdef",
        20: "abc",
        23: "ab",
        27: "abc",
    }
    assert [item.number for item in TRIPOD.items] == [
        f"{at}{part}" for at in range(1, 28) for part in parts.get(at, [""])
    ]
    assert [item.number for item in CLAIM.items] == [str(at) for at in range(1, 45)]
    for item in TRIPOD.items + CLAIM.items:
        assert (item.facts or item.about) and all(hasattr(Facts, name) for name in item.facts.split())


@pytest.mark.slow
def test_an_item_is_answered_or_left_to_the_authors_who_can_add_to_it_after_the_run(tmp_path):
    def answers(**about):
        study = write_study(tmp_path, methods={"fedavg": {}}, about=about)
        table = cells(section(read_page(fedstudy.run(study, tmp_path / "out")), "checklist").find(".//table"))
        return {number: row["Answer"] for number, row in table.items()}

    before = answers(aim="To find out.")
    assert len(before) == 52 and all(before.values())
    assert (before["4"], before["17"]) == ("To find out.", "Authors to supply as about.ethics.")
    assert "afresh in each of 3 repeats" in before["12a"] and "Authors" not in before["12a"]
    assert "does not score a record" in before["27a"] and "as missing" not in before["27a"]
    assert "set evaluation.subgroups. Authors to supply" in before["23a"] and "no external test" in before["16"]
    trained = (tmp_path / "out" / "metrics.csv").stat().st_mtime_ns
    assert answers(ethics_approval="<b>Waived</b>")["17"] == "<b>Waived</b>"
    assert (tmp_path / "out" / "metrics.csv").stat().st_mtime_ns == trained


def test_each_saved_model_has_a_card_with_its_own_results(usual):
    for arm in ("local", "fedavg"):
        card, found = parse(usual.folder / "models" / "main" / arm / "card.html"), rows(usual.summary, method=arm)
        results, inputs = map(cells, card.iter("table"))
        assert results["north"]["Brier score"].startswith(f"{one(found, site='north', metric='brier')['mean']:.3f}")
        assert list(inputs) == list(COLUMNS) and inputs["age"]["Values"] == "40 to 110 years"
        assert ("Each site has a model of its own" in words(card)) == (arm == "local")
        assert "Authors to supply as about.intended_use" in words(card)
    assert "federated averaging" in words(section(read_page(usual), "card"))


# Machado, Oliveira and Fernandes 2009, at full severity, on linear RGB.
VISIONS = {
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("vision", VISIONS)
def test_arms_differ_without_colour_vision_and_in_grey(vision):
    looks = [Look("arm", place).line for place in range(10)]
    assert len({look["marker"] for look in looks}) == len({look["dashes"] for look in looks}) == 10
    seen = (np.array([to_rgb(look["color"]) for look in looks[:7]]) ** 2.2 @ np.transpose(VISIONS[vision])).clip(0, 1)
    lab = rgb2lab(seen ** (1 / 2.2))
    assert min(deltaE_ciede2000(lab[at], lab[other]) for at in range(7) for other in range(at)) > 10
