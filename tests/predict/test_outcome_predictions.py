"""Saved models of survival, numbers, counts and ordered classes."""

import json

import numpy as np
import pandas as pd
import pytest
from images import tile_study, write_tiles
from sklearn.metrics import mean_poisson_deviance
from studies import COLUMNS, one, patients, rows, train, write_study
from typer.testing import CliRunner

from fedstudy import StudyError, load_model, run
from fedstudy.cli.main import app
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

MODELS = {
    "survival": {"type": "cox", "baseline": "shared"},
    "number": {"type": "linear"},
    "count": {"type": "poisson"},
    "ordinal": {"type": "ordinal"},
}
TREES = {"trees": {"type": "exact", "model": {"type": "boosting", "trees": 5}}}
ARMS = [(kind, arm) for kind in MODELS for arm in ("exact", "trees") if (kind, arm) != ("ordinal", "trees")]


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """Gives each outcome's test rows and results. No follow-up is censored before the first horizon."""
    done = {}

    def of(kind):
        if kind not in done:
            table = with_outcome(patients({"north": 250, "south": 200}, gaps=0), kind)
            table["part"] = np.where(np.arange(len(table)) % 4, "train", "test")
            if kind == "survival":
                table = table[(table["outcome"] != "censored") | (table["time"] > 6)]
            study = write_study(
                tmp_path_factory.mktemp(kind),
                table,
                data=OUTCOMES[kind] | {"split": "part"},
                model=MODELS[kind] | {"hidden": None},
                training=None,
                methods={"exact": {}} | (TREES if (kind, "trees") in ARMS else {}),
                evaluation={"repeats": 1, "horizons": [6, 900] if kind == "survival" else None},
            )
            done[kind] = table[table["part"] == "test"].reset_index(drop=True), train(study)
        return done[kind]

    return of


def concordance(scores, earlier):
    """`earlier` [row, row] marks the pairs in which the first should score higher."""
    return ((np.sign(np.subtract.outer(scores, scores)) + 1) / 2)[earlier].mean()


def metrics_of(kind, tested, found):
    truth = tested["outcome"].to_numpy()
    if kind == "number":
        return {"rmse": np.sqrt(np.mean((truth - found["predicted"]) ** 2))}
    if kind == "count":
        np.testing.assert_allclose(found["expected"], found["rate"] * tested["years"])
        return {"deviance": mean_poisson_deviance(truth, found["expected"])}
    if kind == "ordinal":
        classes = OUTCOMES[kind]["classes"]
        risks, places = found[[f"p_{name}" for name in classes]].to_numpy(), np.array(list(map(classes.index, truth)))
        return {
            "c_index": concordance(risks @ [0, 1, 2], places[:, None] > places),
            "loss": -np.log(risks[np.arange(len(places)), places]).mean(),
        }
    times, events = tested["time"].to_numpy(), truth == "event"
    earlier = events[:, None] & ((times[:, None] < times) | ((times[:, None] == times) & ~events))
    return {
        "c_index": concordance(found["relative_hazard"].to_numpy(), earlier),
        "brier_6": np.mean(((events & (times <= 6)) - found["risk_6"]) ** 2),
    }


@pytest.mark.filterwarnings("ignore:There is no risk by time 900")
@pytest.mark.parametrize(("kind", "arm"), ARMS)
def test_predictions_give_the_runs_test_results(studies, kind, arm):
    tested, results = studies(kind)
    found = load_model(results.folder / "models/main" / arm).predict(tested)
    for metric, value in metrics_of(kind, tested, found).items():
        assert one(results.metrics, method=arm, site="all", metric=metric)["value"] == pytest.approx(value, rel=1e-6)


def test_risks_are_given_by_any_time_that_follow_up_supports(studies):
    tested, results = studies("survival")
    folder = results.folder / "models/main/exact"
    model = load_model(folder)
    assert model.horizons == json.loads((folder / "model.json").read_text())["horizons"] == [6, 900]
    with pytest.warns(UserWarning, match=r"no risk by time 900: .* supports none after time \d"):
        usual = model.predict(tested)
    assert usual["risk_900"].isna().all() and not usual["reason"].any()

    found = model.predict(tested, times=np.array([24, 2.5, 6]))
    risks = [f"risk_{time}" for time in (2.5, 6, 24)]
    assert list(found) == ["id", "relative_hazard", *risks, *(f"{name}_other" for name in risks), "filled", "reason"]
    np.testing.assert_allclose(found["risk_6"], usual["risk_6"])
    assert (np.diff(found[risks]) > 0).all() and (found["risk_24"] + found["risk_24_other"] < 1).all()
    for times, cause in {(6, 901): "no risk by time 901", (0,): "not all times", (np.nan,): "not all times"}.items():
        with pytest.raises(StudyError, match=cause):
            model.predict(tested, times=times)
    with pytest.raises(StudyError, match="does not predict classes"):
        model.predict_proba(tested)


def test_a_count_is_expected_only_of_a_row_with_an_exposure(studies):
    tested, results = studies("count")
    model, new = load_model(results.folder / "models/main/exact"), tested.head(4).assign(years=[2, np.nan, 0, -1])
    with pytest.warns(UserWarning, match="years: no value above 0, .* in rows 2, 3 and 4"):
        found = model.predict(new)
    np.testing.assert_allclose(found["expected"], [2 * found["rate"][0], np.nan, np.nan, np.nan])
    pd.testing.assert_frame_equal(model.predict(new.drop(columns="years")), found.drop(columns="expected"))
    with pytest.raises(StudyError, match="does not predict the time to an event"):
        model.predict(new, times=[1])


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0
    return done.output


@pytest.mark.parametrize(("kind", "arm"), ARMS)
def test_the_commands_refuse_an_impossible_row_and_explain_the_others(studies, tmp_path, kind, arm):
    tested, results = studies(kind)
    model, data = results.folder / "models/main" / arm, tmp_path / "new.csv"
    tested.head(3)[["patient", *COLUMNS]].assign(sex=["f", "x", "m"]).assign(stage=["I", "V", "II"]).to_csv(data)
    times = ["--time", 3, "--time", 6] * (kind == "survival")
    assert "Wrote 2 predictions" in command("predict", model, data, "--out", tmp_path / "p.csv", *times)
    found = pd.read_csv(tmp_path / "p.csv")
    assert found.drop(columns=["id", "filled", "reason"]).isna().T.values.tolist()[0] == [False, True, False]
    assert found.drop(columns=["id", "reason"]).iloc[1].isna().all() and "stage is not" in found["reason"][1]

    assert "Explained 2 records" in command("explain", model, data, "--out", tmp_path)
    table = pd.read_csv(tmp_path / "explanations.csv")
    first = rows(table, row=1)
    score = first["baseline"].iloc[0] + first["contribution"].sum()
    column = {"survival": "relative_hazard", "number": "predicted", "count": "rate", "ordinal": "p_high"}[kind]
    link = {"number": score, "ordinal": 1 / (1 + np.exp(-score))}.get(kind, np.exp(min(score, 50)))
    assert link == pytest.approx(found[column][0], rel=1e-5)
    # One record's SHAP values less another's are the difference of their scores, so the baseline is everyone's.
    assert table["baseline"].dropna().to_numpy() == pytest.approx(first["baseline"].iloc[0], rel=1e-4, abs=1e-4)
    page = (tmp_path / "explanations.html").read_text(encoding="utf-8")
    assert ("class" in page.partition("</style>")[2].replace("class=", "")) == (kind == "ordinal")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["survival", "number"])
def test_pictures_are_scored_and_explained(tmp_path, kind):
    write_tiles(tmp_path / "tiles", 24, 2)
    files = sorted(path.relative_to(tmp_path).as_posix() for path in (tmp_path / "tiles").glob("*/*"))
    table = with_outcome(patients({"north": len(files)}), kind).assign(path=files)
    table.to_csv(tmp_path / "manifest.csv", index=False)
    study = tile_study(
        tmp_path,
        data={"label": "outcome", "patient": "patient"} | OUTCOMES[kind],
        source={"path": "manifest.csv", "patient_pattern": None},
        evaluation={"metric": None, "horizons": [6] if kind == "survival" else None},
        explain={"methods": ["gradcam"]},
    )
    folder = run(study, tmp_path / "out").folder
    assert "Highest" in (folder / "report.html").read_text(encoding="utf-8")
    model, column = folder / "models/main/fedavg", "risk_6" if kind == "survival" else "predicted"
    found = load_model(model).predict(tmp_path / files[0])
    command("explain", model, tmp_path / files[0], "--out", tmp_path / "why")
    explained = pd.read_csv(tmp_path / "why/explanations.csv")
    assert explained[column].tolist() == pytest.approx(found[column].tolist()) and found[column][0] > 0
    assert (tmp_path / "why" / explained["picture"][0]).is_file()
