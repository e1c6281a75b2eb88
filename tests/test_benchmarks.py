"""The benchmarks reach inside fedstudy, so they are run at a tiny size.

A time means nothing unless both sides did the same work, so that is what is checked. No time is judged.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from images import tile_study
from studies import patients, write_study

from fedstudy.draft.demo.generated import write_tiles

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def output(name, *arguments):
    command = [sys.executable, BENCHMARKS / name, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def numbers(printed, start):
    """The decimal numbers in the last line that starts so."""
    *_, line = (line for line in printed.splitlines() if line.startswith(start))
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


@pytest.mark.slow
def test_the_plain_loop_learns_what_fedstudy_does_on_every_arm(tmp_path):
    methods = {name: {} for name in ("local", "pooled", "transfer", "fedavg")}
    table = patients({"north": 400, "south": 300, "west": 200})
    study = write_study(tmp_path, table, methods=methods, training={"loss": "focal"}, evaluation={"repeats": 2})
    printed = output("registry_speed.py", study).split("Mean AUROC")[1]
    for name in methods:
        *_, ours, plain = numbers(printed, name)
        assert ours == pytest.approx(plain, abs=0.02) and ours > 0.75
    assert "NaN" not in printed and "times faster" in printed


@pytest.mark.slow
def test_exact_trees_are_as_accurate_as_xgboosts():
    printed = output("exact_trees.py", "--rows", 4_000, "--trees", 10, "--repeats", 1)
    ours, theirs = (numbers(printed, name)[-1] for name in ("fedstudy exact", "XGBoost hist"))
    assert ours == pytest.approx(theirs, abs=0.01) and ours > 0.75
    assert "times XGBoost's time" in printed


@pytest.mark.slow
def test_fedstudy_and_the_plain_loop_both_learn_the_pictures(tmp_path):
    write_tiles(tmp_path, 32)
    printed = output("image_training.py", "pictures", tmp_path, "--name", "test_resnet", "--size", 32, "--epochs", 6)
    for side in ("plain", "fedstudy"):
        first, last = numbers(printed, f"{side}'s training loss")
        assert first > 0.3 and last < first / 2
    assert "times faster" in printed


@pytest.mark.slow
def test_each_patient_but_those_kept_in_training_is_scored_once_by_a_model_that_learnt(tmp_path):
    study = tile_study(tmp_path, 44, 3, methods={"pooled": {}, "fedavg": {}}, training={"rounds": 6, "local_epochs": 3})
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name},{path.name[:4]}" for path in tmp_path.glob("tiles/*/*")]
    (tmp_path / "manifest.csv").write_text("\n".join(["path,label,patient", *rows]), encoding="utf-8")
    kept = [f"--always=P{patient:03}" for patient in range(40)]
    printed = output("unseen_groups.py", study, tmp_path / "manifest.csv", "patient", "--folds", 1, *kept)
    assert dict(re.findall(r"(?m)^(P\d+) +(\d+)", printed)) == {f"P{patient:03}": "3" for patient in range(40, 44)}
    assert "of 12 pictures" in printed and numbers(printed, "Accuracy")[0] > 0.9


@pytest.mark.slow
def test_input_past_a_limit_is_refused():
    printed = output("limits.py", "columns", "columns_for_init", "sites_in_a_column")
    assert all(cause in printed for cause in ("100,001 columns", "30,001 columns", "2,000 sites"))


@pytest.mark.slow
def test_a_round_is_timed_with_masks_and_without(tmp_path):
    write_tiles(tmp_path, 32)
    printed = output("masked_round.py", tmp_path, "--sites", 3, "--images", 32, "--name", "test_resnet", "--size", 32)
    assert all(numbers(printed, f"32 images a site{side}")[1] > 0 for side in (", unmasked", ", masked", ":"))


@pytest.mark.slow
def test_the_cost_of_masks_is_shown_for_a_ring_and_for_every_pair():
    lines = output("mask_cost.py", "--sites", 8, 100, "--numbers", 20_000).splitlines()
    assert [line.split()[:3] for line in lines[1:]] == [["8", "7", "6"], ["100", "42", "41"]]
