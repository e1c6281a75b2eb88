"""The benchmarks reach inside fedstudy, so they are run at a tiny size. No time is judged."""

import subprocess
import sys
from pathlib import Path

from images import tile_study
from studies import write_study

from fedstudy.draft.generated import write_tiles

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def output(name, *arguments):
    command = [sys.executable, BENCHMARKS / name, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_plain_loop_is_compared_on_every_arm(tmp_path):
    methods = {name: {} for name in ("local", "pooled", "transfer", "fedavg")}
    study = write_study(tmp_path, methods=methods, training={"loss": "focal"}, evaluation={"repeats": 2})
    table = output("registry_speed.py", study).split("Mean AUROC")[1]
    assert all(name in table for name in methods) and "NaN" not in table and "times faster" in table


def test_exact_trees_are_compared_with_xgboost():
    assert "times XGBoost's time" in output("exact_trees.py", "--rows", 2_000, "--trees", 3, "--repeats", 1)


def test_training_on_pictures_is_compared_with_a_plain_loop(tmp_path):
    write_tiles(tmp_path, 8)
    assert "times faster" in output("image_training.py", "pictures", tmp_path, "--name", "test_resnet", "--epochs", 1)


def test_each_patient_but_those_kept_in_training_is_scored_once(tmp_path):
    study = tile_study(tmp_path, methods={"pooled": {}, "fedavg": {}})
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name},{path.name[:4]}" for path in tmp_path.glob("tiles/*/*")]
    (tmp_path / "manifest.csv").write_text("\n".join(["path,label,patient", *rows]), encoding="utf-8")
    kept = [f"--always=P{patient:03}" for patient in range(20)]
    printed = output("unseen_groups.py", study, tmp_path / "manifest.csv", "patient", "--folds", 1, *kept)
    assert "of 8 pictures" in printed and "P020" in printed and "P019" not in printed
