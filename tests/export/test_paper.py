"""The Word file and its figures say what the results say, and nothing that real hospitals would keep back."""

import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import docx
import numpy as np
import pandas as pd
import pytest
from hospitals import Hospitals
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from published import COLUMN, keys_for, with_risks
from report.conftest import hostile  # noqa: F401
from studies import COLUMNS, NO_RULES, fedstudy, one, patients, rows, train, write_study
from treated import effect_tables, treated_patients

from fedstudy import StudyError
from fedstudy.export.disclosure import shareable_views
from fedstudy.export.export_folder import export
from fedstudy.export.threshold_counts import smoothed
from fedstudy.predict.scrubbing import scrub
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

REGRESSION = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"local": {}, "exact": {}}}
WITH_RARE = COLUMNS | {"gene": {"type": "category", "levels": ["usual", "other", "rare"]}}


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """One site has three patients, and three patients elsewhere have a rare level."""
    folder = tmp_path_factory.mktemp("sent")
    table = patients({"north": 400, "south": 300, "east": 250, "west": 200, "tiny": 3}, gaps=0)
    table["gene"] = np.where(table.index < 3, "rare", np.resize(["usual", "other"], len(table)))
    evaluation = {"repeats": 2, "subgroups": ["sex", "gene"], "final_fit": True}
    results = train(write_study(folder, table, data={"columns": WITH_RARE}, evaluation=evaluation, **REGRESSION))
    remarks = export(results.folder, folder / "export")
    return table, results, folder / "export", remarks


def tables(folder):
    """Each table's rows by their first cell, under the table's caption."""
    found, caption = {}, ""
    for part in docx.Document(folder / "paper.docx").iter_inner_content():
        if isinstance(part, docx.table.Table):
            found[caption] = {row.cells[0].text: [cell.text for cell in row.cells[1:]] for row in part.rows}
        else:
            caption = part.text
    return found


def titled(folder, words):
    (table,) = (table for caption, table in tables(folder).items() if words in caption)
    return table


def prose(folder):
    return "\n".join(paragraph.text for paragraph in docx.Document(folder / "paper.docx").paragraphs)


def test_the_paper_has_the_results_the_methods_and_the_equation(sent):
    table, results, out, _ = sent
    found = one(results.summary, method="exact", site="mean", metric="auroc")
    assert f"AUROC was {found['mean']:.3f} (95% interval {found.low:.3f} to {found.high:.3f})" in prose(out)
    assert "logistic regression" in prose(out) and "The model’s equation" in prose(out)
    assert "Every tested hospital also trained the model" in prose(out)
    assert titled(out, "Table 1.")["Records"][0] == f"{len(table):,}"
    assert float(titled(out, "Table 1.")["age"][0].split()[0]) == pytest.approx(table["age"].mean(), abs=0.1)
    odds = np.exp(one(results.coefficients, method="exact", term="age")["estimate"])
    assert float(titled(out, "Odds ratios of exact")["age"][0]) == pytest.approx(odds, abs=0.005)


def test_only_shared_models_go_with_it(sent):
    _, _, out, remarks = sent
    found = {path.relative_to(out / "models").as_posix() for path in (out / "models").rglob("*.*")}
    assert found == {"exact/model.onnx", "exact/calculator.html"}
    assert remarks == ["Each site has its own model in local. To export one of those, name its folder."]


def test_figures_have_a_journals_width_and_text_that_can_be_edited(sent):
    _, _, out, _ = sent
    names = ["1-flow", "2-risks", "3-hospitals", "4-effects"]
    files = {f"figure-{name}.{kind}" for name in names for kind in ("pdf", "svg", "tiff")}
    assert {path.name for path in (out / "figures").iterdir()} == files
    assert len(docx.Document(out / "paper.docx").inline_shapes) == len(names)
    with Image.open(out / "figures/figure-2-risks.tiff") as image:
        assert image.info["dpi"] == (600, 600) and image.width / 600 * 25.4 == pytest.approx(180, abs=0.1)
    assert ">Net benefit</text>" in (out / "figures/figure-2-risks.svg").read_text(encoding="utf-8")
    assert b"/Type3" not in (out / "figures/figure-2-risks.pdf").read_bytes()


def test_a_simulations_small_counts_are_hidden(sent):
    _, results, out, _ = sent
    assert one(results.cohort, site="all", item="gene", level="rare", statistic="count")["value"] == 3
    first = titled(out, "Table 1.")
    assert all(cell.startswith("hidden") for cell in first["rare"])
    # The two other levels and the total would give it back.
    assert any(first[level][0].startswith("hidden") for level in ("usual", "other"))
    assert "rare" in set(results.subgroups["level"])
    assert set(shareable_views(results)[0].tables.subgroups["column"]) == {"sex"}


def test_a_tiny_site_cannot_be_had_by_taking_the_others_from_the_overall_result(sent):
    _, results, out, _ = sent
    assert {"tiny", "west"} < set(results.summary["site"])
    assert {"north", "south", "east"} == set(titled(out, "at each site")) & set(results.summary["site"])
    drawn = (out / "figures/figure-3-hospitals.svg").read_text(encoding="utf-8")
    assert ">north<" in drawn and ">west<" not in drawn and ">tiny<" not in drawn
    (view,) = shareable_views(results)
    naming = {name for name, table in view.tables.tables.items() if {"tiny", "west"} & set(table.get("site", ()))}
    # Real hospitals give these two as well.
    assert naming == {"cohort", "thresholds"}
    shown = rows(results.summary, method="exact", metric="auroc").query("site in ['north', 'south', 'east']")["mean"]
    pooled = one(view.tables.spread, method="exact", metric="auroc")
    assert (pooled["pooled_sites"], pooled["mean"]) == (3, pytest.approx(shown.mean()))
    assert shown.min() < pooled["pooled"] < shown.max()


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    """Two of the cases lie below the threshold."""
    table = with_risks({"north": 200, "south": 150, "west": 150})
    threshold = float(np.sort(table.loc[table["y"] == 1, "risk"])[1:3].mean())
    keys = keys_for(table, {"score": COLUMN}, evaluation={"threshold": threshold})
    return table, train(write_study(tmp_path_factory.mktemp("validated"), table, **keys))


def test_net_benefit_is_true_wherever_it_is_given_and_no_step_is_a_few_patients(validated):
    table, results = validated
    curves, cases = shareable_views(results)[0].tables.curves, table["y"].to_numpy() == 1
    points, found, spared = (rows(curves, curve=curve) for curve in ("net_benefit", "sensitivity", "specificity"))
    assert points["y"].tolist() == results.curves.loc[points.index, "y"].tolist()
    flagged = table["risk"].to_numpy() >= points[["x"]].to_numpy()
    true, false = (flagged & cases).sum(axis=1), (flagged & ~cases).sum(axis=1)
    # A patient in the threshold's own narrow bin can fall on either side.
    np.testing.assert_allclose(points["y"], (true - false * points["x"] / (1 - points["x"])) / len(table), atol=0.003)
    steps = np.abs(np.diff([[1, *found["y"], 0], [0, *spared["y"], 1]])) * [[cases.sum()], [(~cases).sum()]]
    assert len(points) > 8 and not np.isin(steps.round(), [1, 2, 3, 4]).any()


def test_a_rate_that_would_count_two_patients_is_withheld(validated):
    table, results = validated
    sensitivity = one(results.summary, site="mean", metric="sensitivity")["mean"]
    assert (1 - sensitivity) * table["y"].sum() == pytest.approx(2)
    (view,) = shareable_views(results)
    cell = view.estimate("score", "mean", "sensitivity")
    assert cell.text == "–" and "count of under 5" in cell.note and view.performance("score", "auroc").mean > 0.7


def test_a_site_with_an_extreme_outcome_shows_no_result(tmp_path):
    table = with_outcome(patients(dict.fromkeys("abcde", 100), gaps=0), "number")
    table.loc[0, "outcome"] = 98_765
    keys = REGRESSION | {"model": {"type": "linear", "hidden": None}, "methods": {"exact": {}}}
    (view,) = shareable_views(train(write_study(tmp_path, table, data=OUTCOMES["number"], **keys)))
    assert len(view.showing) == 3 and "a" not in view.showing and view.tables.summary["sd"].isna().all()


@pytest.mark.parametrize("real", [False, True])
def test_the_balance_of_a_column_does_not_give_back_its_hidden_counts(tmp_path, real):
    table = treated_patients()
    table["gene"] = np.where(table.index < 2, "rare", np.resize(["usual", "other", "third"], len(table)))
    keys = effect_tables()
    keys["data"]["columns"]["gene"] = {"type": "category", "levels": ["usual", "other", "third", "rare"]}
    results = (
        Hospitals(tmp_path, table, **keys).approve().run() if real else train(write_study(tmp_path, table, **keys))
    )
    balance = (results if real else shareable_views(results)[0].tables).balance
    assert real or rows(results.balance, confounder="gene")["control"].notna().any()
    gene = rows(balance, confounder="gene")
    assert len(gene) and gene.loc[:, "control":"before"].isna().all(axis=None) and gene["after"].notna().all()
    assert rows(balance, confounder="age")["control"].notna().all()


@given(st.lists(st.floats(0.02, 0.98), min_size=10, max_size=60))
def test_a_smoothed_curve_stays_near_and_bends_only_between_groups_of_five(risks):
    along = np.linspace(0.01, 0.99, 99)
    counts = (np.array(risks) < along[:, None]).sum(axis=1)
    smooth = smoothed(along, counts / len(risks), len(risks)) * len(risks)
    assert (np.diff(smooth) > -1e-9).all()
    bends = smooth[1:-1][np.abs(np.diff(smooth, 2)) > 1e-9]
    bends = bends[bends < len(risks) - 5 + 1e-9]
    assert (np.diff([0, *bends]) > 5 - 1e-9).all()
    np.testing.assert_allclose(bends, np.interp(bends, smooth, counts), atol=1e-6)


@pytest.mark.slow
def test_models_that_were_fitted_without_the_rules_stay_behind(tmp_path):
    results = train(write_study(tmp_path, privacy=NO_RULES, evaluation={"repeats": 1}, **REGRESSION))
    (remark,) = export(results.folder, tmp_path / "export")
    assert "lowered the rules" in remark and not (tmp_path / "export/models").exists()
    assert "equation" not in prose(tmp_path / "export") and "Odds ratio" not in str(tables(tmp_path / "export"))


def test_a_handful_of_patients_is_refused_and_nothing_is_left(tmp_path):
    table, methods = patients({"north": 9, "south": 9}), {"majority": {}}
    results = train(write_study(tmp_path, table, privacy=NO_RULES, methods=methods, evaluation={"repeats": 1}))
    before = set(tmp_path.iterdir())
    with pytest.raises(StudyError, match="so few patients"):
        export(results.folder, tmp_path / "export")
    assert set(tmp_path.iterdir()) == before


@pytest.mark.slow
def test_the_command_exports_one_model_and_overwrites_nothing(sent, tmp_path):
    model = sent[1].folder / "models/main/exact"
    done = fedstudy("export", model, cwd=tmp_path)
    assert done.stdout == "Wrote calculator.html and model.onnx in export.\n"
    (tmp_path / "export/model.onnx").write_text("mine")
    again = fedstudy("export", model, cwd=tmp_path)
    assert again.returncode and "in use already" in again.stderr
    assert (tmp_path / "export/model.onnx").read_text() == "mine"


def test_what_the_first_release_wrote_is_exported_only_once_it_is_safe(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/0.1.0.zip") as archive:
        archive.extractall(tmp_path / "old")
    model = min((tmp_path / "old").glob("*/models/main/*/model.json")).parent
    with pytest.raises(StudyError, match="no rules on small numbers"):
        export(model.parents[2], tmp_path / "export")
    with pytest.raises(StudyError, match="fedstudy scrub"):
        export(model, tmp_path / "export")
    scrub(model)
    assert export(model, tmp_path / "export") == [] and (tmp_path / "export/model.onnx").exists()


@pytest.mark.slow
def test_names_stay_text(hostile, tmp_path):  # noqa: F811
    remarks = export(hostile.folder, tmp_path / "export")
    assert "</title><img src=x>" in prose(tmp_path / "export") and "<s>f" in titled(tmp_path / "export", "Table 1.")
    assert "The figures’ font lacks some letters of your names. Only the SVG files show them." in remarks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["survival", "number", "count", "ordinal"])
def test_every_outcome_has_a_paper(tmp_path, kind):
    model = {"survival": "cox", "number": "linear", "count": "poisson"}.get(kind, kind)
    keys = REGRESSION | {"model": {"type": model, "hidden": None, "splines": ["age"]}, "data": OUTCOMES[kind]}
    table = with_outcome(patients({"north": 400, "south": 300, "west": 300}), kind)
    results = train(write_study(tmp_path, table, evaluation={"repeats": 1, "test": 0.4}, **keys))
    export(results.folder, out := tmp_path / "export")
    metric = results.comparisons["metric"].iloc[0]
    shown = float(titled(out, "Table 2.")["exact (federated)"][0].split()[0])
    assert shown == pytest.approx(one(results.summary, method="exact", site="mean", metric=metric)["mean"], rel=2e-3)
    assert not re.search(r"\b(nan|inf)\b", prose(out) + str(tables(out)))
    assert list((out / "figures").glob("*-curved-effects.pdf")) and (out / "models/exact/calculator.html").exists()


@pytest.mark.slow
def test_libreoffice_opens_it_and_finds_the_tables_cells(sent, tmp_path):
    if not shutil.which("soffice"):
        pytest.skip("LibreOffice is not on PATH")
    out, profile = sent[2], f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    convert = ["soffice", profile, "--headless", "--convert-to", "html", "--outdir", tmp_path, out / "paper.docx"]
    subprocess.run(convert, check=True, capture_output=True)
    found = pd.read_html(tmp_path / "paper.html", flavor="lxml")
    assert len(found) == len(tables(out)) and "Records" in found[0].iloc[:, 0].tolist()
