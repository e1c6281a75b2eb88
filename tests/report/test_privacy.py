import math

import pytest
from private import DP, private_study, with_visits
from report.reading import cells, read_page, section, with_class, words
from studies import one, patients

import fedstudy
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.plan import plan_file


def up(value):
    return f"{math.ceil(value * 100) / 100:.2f}"


@pytest.mark.slow
def test_each_variant_says_what_it_covered(tmp_path):
    table = patients()
    table.loc[1, "patient"] = table.loc[0, "patient"]
    variants = {
        "open": {"privacy.dp": False, "privacy.secure_sum": False},
        "noised": {"privacy.dp.delta": 0.01, "privacy.secure_sum": False},
        "masked": {"privacy.dp": False, "privacy.secure_sum": True},
    }
    methods = {"majority": {}, "pooled": {}, "transfer": {}, "fedavg": {}}
    study = private_study(tmp_path, table, methods=methods, variants=variants, evaluation={"seeds": 2, "test": 0})
    results = fedstudy.run(study, tmp_path / "out")
    page, spent = read_page(results), results.privacy
    plain = words(section(page, "v1-privacy"))
    assert "Small numbers" in plain and "Secure sums" not in plain and "Differential privacy" not in plain
    assert set(spent["variant"]) == {"noised"}

    noised = section(page, "v2-privacy")
    shown, west = cells(noised.find(".//table")), one(spent, method="fedavg", site="west")
    assert shown["transfer, fedavg", "west"] == {
        "ε of one model": "8.00",
        "Noise multiplier": f"{west['noise_multiplier']:.2f}",
        "Sample rate": "1",
        "Steps": "2",
        "Training patients": "60",
        "Models": "2",
        "ε of all": up(west["total_epsilon"]),
    }
    together = sum(spent["total_epsilon"][spent["method"] == name].max() for name in list(methods)[1:])
    assert "The models of pooled, transfer and fedavg were" in words(noised) and "Secure sums" not in words(noised)
    assert "ε = 8.00 at δ = 0.01" in words(noised) and f"ε = {up(together)} at δ = 0.03" in words(noised)
    assert "For one patient, with all of their records, and" in words(noised)
    warned = " ".join(map(words, with_class(noised, "notice")))
    for warning in ("not private", "259 patients", "does not cover majority"):
        assert warning in warned

    masked = words(section(page, "v3-privacy"))
    assert "pass on in transfer" in masked and "pooled, for which" in masked
    assert "Differential privacy" not in masked and "different sets" not in masked


@pytest.mark.parametrize(("delta", "warnings"), [(1 / 256, 1), (1 / 257, 0)])
def test_delta_must_be_below_one_over_the_patients(tmp_path, delta, warnings):
    study = private_study(tmp_path, with_visits({"north": 200, "south": 56}), privacy={"dp": DP | {"delta": delta}})
    assert [notice.topic for notice in notices(plan_file(study, {}).summaries[0])].count("privacy") == warnings
