"""The benchmarks reach inside fedstudy, so they are run at a tiny size. No time is judged."""

import subprocess
import sys
from pathlib import Path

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
