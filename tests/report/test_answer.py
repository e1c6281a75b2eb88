"""The answer says what comparisons.csv supports, and no more."""

import pytest
from report.reading import doubts, headline, hospital, overall, parse, plus, read_page, section, with_class, words
from studies import one, patients, rows

# An arm whose steps are too small to move a weight, so more rounds would not help it.
STUCK = {"training": {"learning_rate": 1e-12}}
LARGE = {"north": 400, "south": 400}


def test_each_answer_quotes_its_own_comparison(usual):
    page = read_page(usual)
    assert page.find(".//section") is section(page, "answer")
    for site in ("mean", "north", "south", "west"):
        found = one(usual.comparisons, site=site, method="fedavg", reference="local")
        together, alone = (one(usual.summary, site=site, method=arm, metric="auroc") for arm in ("fedavg", "local"))
        (finding,) = with_class(overall(page) if site == "mean" else hospital(page, site), "finding")
        assert words(finding).startswith(
            f"{found.verdict} AUROC was {together['mean']:.3f} for fedavg (federated) and {alone['mean']:.3f} for "
            f"local (each hospital alone): a difference of {plus(found.difference)} "
            f"(95% interval {plus(found.low)} to {plus(found.high)})."
        )


def test_a_hospital_with_no_case_is_told_why_it_has_no_verdict(usual):
    page = read_page(usual)
    tiny = hospital(page, "tiny")
    assert headline(tiny) == "Training together got no verdict against training alone."
    assert "tiny has 3 patients and no case" in words(tiny)
    assert "no test row of class yes" in words(tiny)
    assert "The overall figure leaves out tiny" in doubts(page)


@pytest.mark.parametrize("metric", ["auroc", "brier"])
@pytest.mark.slow
def test_a_gain_is_a_gain_whichever_way_the_metric_points(run, metric):
    methods = {"local": STUCK, "fedavg": {}}
    results = run(patients(LARGE), methods=methods, evaluation={"repeats": 1, "metric": metric})
    found, page = one(results.comparisons, site="mean"), read_page(results)
    assert (found.verdict, found.difference < 0) == ("better", metric == "brier")
    assert headline(overall(page)) == "Training together beat training alone."
    assert ("Lower is better" in words(section(page, "answer"))) == (metric == "brier")
    assert "fedavg and local also differ in their training settings" in doubts(page)


def test_a_federated_reference_is_still_the_arm_that_is_judged(run):
    evaluation = {"repeats": 1, "reference": "shared"}
    results = run(patients(LARGE), methods={"local": {}, "shared": {"type": "fedavg"} | STUCK}, evaluation=evaluation)
    found, answer = one(results.comparisons, site="mean", method="local"), overall(read_page(results))
    assert found.verdict == "better"
    assert headline(answer) == "Training together did worse than training alone."
    assert f"{plus(-found.difference)} (95% interval {plus(-found.high)} to {plus(-found.low)})" in words(answer)


@pytest.mark.slow
def test_arms_with_different_verdicts_are_named(run):
    methods = {"local": {}, "fedavg": {}, "stuck": {"type": "fedavg"} | STUCK}
    results = run(patients(LARGE), methods=methods, evaluation={"repeats": 1, "margin": 0.1})
    assert list(rows(results.comparisons, site="mean").verdict) == ["equivalent", "worse"]
    answer = overall(read_page(results))
    assert headline(answer) == (
        "With stuck, training together did worse than training alone. "
        "With fedavg, training together was equivalent to training alone."
    )
    assert "inside the margin of ±0.1" in words(answer)


@pytest.mark.slow
def test_an_interval_that_excludes_zero_names_no_winner_if_holm_does_not(run):
    # Many small hospitals, so that some intervals exclude 0 only narrowly.
    table = patients({f"h{number}": 150 for number in range(8)})
    results = run(table, methods={"local": STUCK, "fedavg": {}}, evaluation={"repeats": 1})
    sites, page = results.comparisons.query("site != 'mean' and note == ''"), read_page(results)
    narrow = sites.query("verdict == 'unclear' and low > 0")
    assert len(narrow)
    for found in narrow.itertuples():
        answer = hospital(page, found.site)
        assert headline(answer) == "The data cannot tell whether training together beats training alone."
        assert f"The interval excludes 0, but this is one of {len(sites)} comparisons" in words(answer)
        assert f"adjusted p = {found.p_adjusted:.3f}" in words(answer)
    assert "it does not mean that there is no difference" in words(section(page, "answer"))


def test_without_a_local_arm_nothing_is_said_about_training_alone(run):
    answer = overall(page := read_page(run(methods={"pooled": {}, "fedavg": {}})))
    assert "pooling all data" in headline(answer)
    assert "alone" not in headline(answer)
    assert "does not say whether federated training beats training alone" in doubts(page)


def test_one_site_cannot_train_together(run):
    results = run(patients({"only": 800}), methods={"local": STUCK, "fedavg": {}}, evaluation={"repeats": 1})
    page = read_page(results)
    assert headline(overall(page)) == "Arm fedavg beat arm local."
    assert "Only one site trains" in doubts(page)


def test_one_arm_gets_its_score_and_no_comparison(run):
    results = run(methods={"fedavg": {}})
    found, page = one(results.summary, site="mean", metric="auroc"), read_page(results)
    assert headline(overall(page)) == "There is one arm, so nothing is compared."
    assert headline(page) == f"AUROC was {found['mean']:.3f} (95% interval {found.low:.3f} to {found.high:.3f})."
    assert section(page, "differences") is None


@pytest.mark.slow
def test_a_site_that_never_trains_is_told_whose_models_it_got(run):
    page = read_page(run(simulate={"holdout": 0.2}, evaluation={"test_sites": ["west"]}))
    for site in ("west", "holdout"):
        assert "another hospital’s own model" in headline(hospital(page, site))
        assert "for local is the mean of the metrics" in words(hospital(page, site))
    assert "mean of the metrics" not in words(hospital(page, "north"))
    assert "Influence." in words(section(page, "design"))
    assert "Bootstrap." in words(section(page, "design"))


@pytest.mark.slow
def test_the_card_of_a_personalised_arm_says_whose_figures_it_gives(run):
    models = run(methods={"fedavg": {}, "fedper": {}}).folder / "models/main"
    said = {arm: words(parse(models / arm / "card.html")) for arm in ("fedavg", "fedper")}
    assert [arm for arm, text in said.items() if "sites that trained are of their own models" in text] == ["fedper"]
