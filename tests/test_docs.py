"""The documented commands run, and the references name every key."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from images import scan_study, tile_study
from private import private_study
from studies import fedstudy, rows, train, write_study

import fedstudy as package
from fedstudy.data.schema import Column, Schema
from fedstudy.data.simulate import Simulate
from fedstudy.data.source import Source, SourceColumn
from fedstudy.evaluation.metrics import METRICS
from fedstudy.evaluation.settings import Evaluation, Explain
from fedstudy.experiment.results import COLUMNS
from fedstudy.models.privacy import DifferentialPrivacy
from fedstudy.models.training import Training
from fedstudy.preprocess.augment import Augment
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.step import Preprocess
from fedstudy.study.catalogue import METHODS, MODELS
from fedstudy.study.findings import keys_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("README.md", ["fedstudy-demo/report.html", "fedstudy-demo/study.toml", "results/report.html"]),
        (
            "docs/tutorial.md",
            ["results/report.html", "predictions.csv", "explanations/explanations.html", "results-python/report.html"],
        ),
    ],
)
def test_the_documented_commands_run(checkout, page, made):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("fedstudy "):
            done = fedstudy(*shlex.split(line, comments=True)[1:], cwd=checkout)
            assert done.returncode == 0, f"{line}\n{done.stderr}"
    for program in blocks(page, "python"):
        subprocess.run([sys.executable, "-c", program], cwd=checkout, check=True)
    assert [name for name in made if not (checkout / name).exists()] == []


@pytest.mark.parametrize("page", ["images", "scans", "selection", "ensemble"])
def test_the_imaging_pages_settings_are_known_keys(tmp_path, page):
    write = {"images": tile_study, "scans": scan_study}.get(page)
    for block in blocks(f"docs/{page}.md", "toml"):
        changes = tomllib.loads(block)
        if write:
            study = write(tmp_path, 0, simulate={"sites": 3})
        else:
            evaluation = {"repeats": 1, "validation": 0.2}
            study = write_study(tmp_path, model={"hidden": [8, 4]}, methods={"fedprox": {}}, evaluation=evaluation)
        assert package.load_study(study, changes).digest() != package.load_study(study).digest()


def test_the_demo_learns_and_can_be_run_again(tmp_path):
    assert [fedstudy("demo", "table", "--out", tmp_path).returncode for _ in range(2)] == [0, 0]
    summary = rows(pd.read_csv(tmp_path / "summary.csv"), site="mean", metric="auroc")
    assert summary["method"].tolist() == ["local", "pooled", "fedavg"] and (summary["mean"] > 0.97).all()


@pytest.mark.parametrize(("example", "changes"), [("registry", {"evaluation.repeats": 4}), ("scenarios", {})])
def test_the_other_examples_learn(tmp_path, example, changes):
    results = package.run(package.load_study(ROOT / "examples" / f"{example}.toml", changes), tmp_path)
    assert rows(results.summary, method="fedavg", site="mean", metric="auroc")["mean"].min() > 0.7


def test_the_cohorts_example_learns_the_generated_risk_factors(tmp_path):
    results = train(ROOT / "examples" / "cohorts.toml", tmp_path, {"evaluation.seeds": 1})
    assert rows(results.summary, method="exact_logistic", site="mean", metric="auroc")["mean"].item() > 0.7
    # Of the columns, only sex has no part in the generated outcome.
    assert rows(results.importance, method="exact_logistic", kind="shap")["feature"].iloc[-1] == "sex"


@pytest.mark.parametrize("example", ["cells", "tissue", "scans"])
def test_the_published_imaging_protocols_are_sound_studies(tmp_path, example):
    whole = re.sub(r"(?m)^# (?=\[\[select|method|over)", "", text(f"examples/{example}.toml"))
    (tmp_path / "study.toml").write_text(whole, encoding="utf-8")
    variants = package.load_study(tmp_path / "study.toml").variants
    stages = {len(variant.selection.stages) if variant.selection else 0 for variant in variants}
    assert (len(variants), stages) == {"cells": (3, {0}), "tissue": (1, {1}), "scans": (3, {6})}[example]


def test_the_references_example_is_a_sound_study(checkout):
    (checkout / "study.toml").write_text(blocks("docs/study-file.md", "toml")[0], encoding="utf-8")
    assert fedstudy("check", "study.toml", cwd=checkout).returncode == 0


def test_every_key_metric_and_column_is_documented():
    kinds = [
        Schema,
        Column,
        Source,
        SourceColumn,
        Simulate,
        Preprocess,
        Training,
        Balance,
        Augment,
        Evaluation,
        Explain,
    ]
    keys = {key for kind in [*kinds, *MODELS.values(), *METHODS.values()] for key in keys_of(kind)}
    reference = "".join(
        text(page) for page in PAGES if page.stem in ("study-file", "data", "trees", "images", "scans", "ensemble")
    )
    assert [key for key in [*keys, *METHODS] if f"`{key}`" not in reference] == []
    assert [name for name in METRICS if f"`{name}`" not in text("docs/statistics.md")] == []
    tables = text("docs/commands.md").replace("test_METRIC...", ",".join(f"test_{name}" for name in METRICS))
    assert [name for name, columns in COLUMNS.items() if ",".join(columns[1:]) not in tables] == []


def test_differential_privacy_is_documented(tmp_path):
    page = "docs/differential-privacy.md"
    assert [
        name for name in (*keys_of(DifferentialPrivacy), *COLUMNS["privacy"]) if f"`{name}`" not in text(page)
    ] == []
    example = tomllib.loads(blocks(page, "toml")[0])
    (variant,) = package.load_study(private_study(tmp_path, **example)).variants
    assert variant.arms["fedavg"].dp == DifferentialPrivacy()


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)[^)]*\)", text(page))]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
