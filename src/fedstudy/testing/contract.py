"""What every method must do with every model that it accepts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest

from fedstudy.api import run
from fedstudy.data.records import Part
from fedstudy.predict.saved_model import load_model
from fedstudy.results.results_folder import Results
from fedstudy.study.loading.load import load_study
from fedstudy.testing.sample_study import COLUMNS, patients, train, write_study
from fedstudy.testing.simulated_sites import SimulatedSites
from fedstudy.testing.suite import Suite

_TWO, _THREE = ("no", "yes"), ("low", "middle", "high")
Finished = tuple[Results, pd.DataFrame]


def _awkward_cohort(names: Sequence[str]) -> pd.DataFrame:
    """Generates patients with gaps, collinear columns, a site of one class, and a level that only one site has."""
    table = patients({"north": 300, "south": 150, "tiny": 6}, classes=names)
    table.loc[table["hospital"] == "tiny", "outcome"] = names[0]
    table.loc[table["hospital"] != "north", "sex"] = "f"
    table = table.assign(months=table["age"] * 12)
    # A saved model gives no risk for an emptier row.
    return table[table.isna().sum(axis=1) <= 2].reset_index(drop=True)


class Contract(Suite):
    """Each arm learns, saves the model that was tested, and gives a fit that only its training rows decide."""

    @classmethod
    def _study(
        cls, folder: Path, table: pd.DataFrame, names: Sequence[str], split: str | None = None, **changes: Any
    ) -> Path:
        usual = {
            "data": {"classes": list(names), "columns": COLUMNS | {"months": {"type": "number"}}, "split": split},
            "model": {"hidden": None},
            "training": {"batch_size": 32},
            "methods": cls.arms,
            # Redrawn test rows need no bootstrap, which would take longer than all the training.
            "evaluation": {"repeats": 2, "test": 0.33, "validation": 0.1, "reference": list(cls.arms)[-1]},
        }
        return write_study(folder, table, **(usual | changes))

    @pytest.fixture(scope="class", params=[_TWO, _THREE], ids=["two", "three"])
    @classmethod
    def finished(cls, request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Finished:
        """Returns the results, and the first trial's test rows at one site. Only two classes get a report."""
        folder, table = tmp_path_factory.mktemp("contract"), _awkward_cohort(request.param)
        study = cls._study(folder, table, request.param)
        sites = SimulatedSites(load_study(study), folder / "work")
        tested = table.iloc[sites.sites["north"].rows(sites.trials[0], Part.TEST).patients]
        return (run(study, folder / "out") if request.param == _TWO else train(study, folder / "out")), tested

    def test_it_learns(self, finished: Finished, name: str) -> None:
        own = finished[0].summary.query("method == @name and site == 'north' and metric == 'auroc'")
        auroc = own["mean"].item()
        assert auroc == 0.5 if self.method_of(name).fixed_model else auroc > 0.55, f"{name} has an AUROC of {auroc}."

    def test_its_saved_model_gives_the_reported_result(self, finished: Finished, name: str) -> None:
        results, tested = finished
        folder = results.folder / "models" / "main" / name
        model = load_model(folder if (folder / "model.json").exists() else folder / "north")
        risks = model.predict_proba(tested)
        np.testing.assert_allclose(risks.sum(axis=1), 1)
        reported = results.metrics.query("method == @name and site == 'north' and metric == 'accuracy' and repeat == 0")
        right = tested["outcome"] == np.array(model.classes)[risks.argmax(axis=1)]
        np.testing.assert_allclose(right.mean(), reported["value"].item(), rtol=1e-6)

    def test_no_fit_depends_on_test_rows_row_order_or_a_repeated_task(self, tmp_path: Path) -> None:
        def sites(folder: Path, table: pd.DataFrame) -> SimulatedSites:
            evaluation, training = {"repeats": 1, "seeds": 2, "validation": 0.1}, {"rounds": 2, "local_epochs": 1}
            study = self._study(folder, table, _TWO, "part", evaluation=evaluation, training=training)
            return SimulatedSites(load_study(study), folder / "work")

        table = _awkward_cohort(_TWO)
        table["part"] = np.resize(["train", "train", "test"], len(table))
        before = sites(tmp_path / "a", table).fitted_bytes()
        other, tested = patients({"x": len(table)}, seed=7, gaps=0.3), table["part"] == "test"
        table.loc[tested, list(COLUMNS)] = other.loc[tested, list(COLUMNS)]
        twice = sites(tmp_path / "b", table.sample(frac=1, random_state=0))
        twice.tap(lambda site, request, reply: twice.sites[site].handle(request))
        changed = [key for key, fitted in twice.fitted_bytes().items() if fitted != before[key]]
        assert not changed, f"These fits changed: {changed}."
