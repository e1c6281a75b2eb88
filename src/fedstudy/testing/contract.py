"""What every method must do with every model that it accepts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest

from fedstudy.api import run
from fedstudy.arrays import Mask
from fedstudy.data.records import Part
from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.predict.saved_model import load_model
from fedstudy.results.results_folder import Results
from fedstudy.study.loading.load import load_study
from fedstudy.testing.sample_study import COLUMNS, patients, train, write_study
from fedstudy.testing.simulated_sites import SimulatedSites
from fedstudy.testing.suite import Suite

_TWO, _THREE = ("no", "yes"), ("low", "middle", "high")
Finished = tuple[Results, pd.DataFrame]


_NULL = "null model"


def _concordance(scores: pd.Series, below: Mask) -> float:
    """Returns how often the first of a pair has the higher score, among the pairs that `below` marks [row, row]."""
    signs = np.sign(scores.to_numpy()[:, None] - scores.to_numpy())
    return float((signs[below].mean() + 1) / 2)


def _by_hand(kind: OutcomeKind, predicted: pd.DataFrame, tested: pd.DataFrame) -> tuple[str, float]:
    """Works out one metric from a saved model's predictions."""
    truth = tested["outcome"].to_numpy()
    if kind == "survival":
        times, event = tested["time"].to_numpy(), truth == "event"
        outlived = (times[:, None] < times) | ((times[:, None] == times) & ~event)
        return "c_index", _concordance(predicted["relative_hazard"], event[:, None] & outlived)
    if kind in ("number", "count"):
        return "mae", float(np.abs(predicted["predicted" if kind == "number" else "expected"] - truth).mean())
    risks = predicted.filter(regex="^p_")
    np.testing.assert_allclose(risks.sum(axis=1), 1)
    if kind == "class":
        return "accuracy", float((risks.idxmax(axis=1) == "p_" + truth).mean())
    return "loss", float(-np.log(risks.to_numpy()[risks.columns.to_numpy() == "p_" + truth[:, None]]).mean())


class Contract(Suite):
    """Each arm learns, saves the model that was tested, and gives a fit that only its training rows decide."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "finished" in metafunc.fixturenames:
            classes = {"two": _TWO, "three": _THREE} if self.outcome == "class" else {self.outcome: _TWO}
            metafunc.parametrize("finished", classes.values(), ids=classes, indirect=True, scope="class")
        super().pytest_generate_tests(metafunc)

    @classmethod
    def _awkward_cohort(cls, names: Sequence[str]) -> pd.DataFrame:
        """Generates patients with gaps, collinear columns, a site of one outcome, and a level of only one site."""
        table = cls.generated(patients({"north": 300, "south": 150, "tiny": 6}, classes=names))
        first = cls._keys(names)["data"]["classes"] or [0]
        table.loc[table["hospital"] == "tiny", "outcome"] = table["outcome"].min() if first == [0] else first[0]
        table.loc[table["hospital"] != "north", "sex"] = "f"
        table = table.assign(months=table["age"] * 12)
        # A saved model gives no risk for an emptier row.
        return table[table.isna().sum(axis=1) <= 2].reset_index(drop=True)

    @classmethod
    def _keys(cls, names: Sequence[str], split: str | None = None) -> dict[str, Any]:
        classes = {"classes": list(names)} if cls.outcome == "class" else {}
        return cls.keys(
            data={"columns": COLUMNS | {"months": {"type": "number"}}, "split": split} | classes,
            model={"hidden": None},
            training={"batch_size": 32},
            methods=cls.arms | {_NULL: {"type": "majority"}},
            # Redrawn test rows need no bootstrap, which would take longer than all the training.
            evaluation={"repeats": 2, "test": 0.33, "validation": 0.1, "reference": _NULL},
        )

    @pytest.fixture(scope="class")
    @classmethod
    def finished(cls, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Finished:
        """Returns the results, and the first trial's test rows at one site. Three classes get no report."""
        folder, table = tmp_path_factory.mktemp("contract"), cls._awkward_cohort(request.param)
        study = write_study(folder, table, **cls._keys(request.param))
        sites = SimulatedSites(load_study(study), folder / "work")
        tested = table.iloc[sites.sites["north"].rows(sites.trials[0], Part.TEST).patients]
        return (run(study, folder / "out") if request.param == _TWO else train(study, folder / "out")), tested

    def test_it_learns(self, finished: Finished, name: str) -> None:
        metric, direction = {"number": ("rmse", -1), "count": ("deviance", -1), "class": ("auroc", 1)}.get(
            self.outcome, ("c_index", 1)
        )
        results = finished[0].summary.query("site == 'north' and metric == @metric").set_index("method")["mean"]
        gain = direction * (results[name] / results[_NULL] - 1)
        assert direction < 0 or results[_NULL] == 0.5, "A model that knows nothing must rank no one."
        enough = 0.1 if direction > 0 else 0.03
        assert gain == 0 if self.method_of(name).fixed_model else gain > enough, f"{metric} is {results[name]}."

    def test_its_saved_model_gives_the_reported_result(self, finished: Finished, name: str) -> None:
        results, tested = finished
        folder = results.folder / "models" / "main" / name
        model = load_model(folder / "north" if (folder / "north").exists() else folder)
        metric, value = _by_hand(self.outcome, model.predict(tested), tested)
        reported = results.metrics.query("method == @name and site == 'north' and metric == @metric and repeat == 0")
        np.testing.assert_allclose(value, reported["value"].item(), rtol=1e-6, err_msg=metric)

    def test_no_fit_depends_on_test_rows_row_order_or_a_repeated_task(self, tmp_path: Path) -> None:
        def sites(folder: Path, table: pd.DataFrame) -> SimulatedSites:
            keys = self._keys(_TWO, "part") | {"training": {"rounds": 2, "local_epochs": 1}}
            keys["evaluation"] |= {"repeats": 1, "seeds": 2, "test": None}
            return SimulatedSites(load_study(write_study(folder, table, **keys)), folder / "work")

        table = self._awkward_cohort(_TWO)
        table["part"] = np.resize(["train", "train", "test"], len(table))
        before = sites(tmp_path / "a", table).fitted_bytes()
        other, tested = patients({"x": len(table)}, seed=7, gaps=0.3), table["part"] == "test"
        other = self.generated(other)
        # The tested patients' classes stay, since splits keep those in proportion.
        values = [*COLUMNS, *other.select_dtypes("number").columns.difference(list(COLUMNS))]
        table.loc[tested, values] = other.loc[tested, values]
        twice = sites(tmp_path / "b", table.sample(frac=1, random_state=0))
        twice.tap(lambda site, request, reply: twice.sites[site].handle(request))
        changed = [key for key, fitted in twice.fitted_bytes().items() if fitted != before[key]]
        assert not changed, f"These fits changed: {changed}."
