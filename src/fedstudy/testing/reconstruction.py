"""Plants patients at real sites, keeps all that the hub receives, and looks for their values in it.

These searches find a value that leaves as it is, or divided by a number of patients. Passing them does not prove that
nothing can be worked out from a method's sums.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest

from fedstudy import plugins
from fedstudy.arrays import Floats
from fedstudy.federation.wire import encode
from fedstudy.results.results_folder import Results
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.study.loading.load import load_study
from fedstudy.testing.eavesdropper import Eavesdropper, numbers, numbers_in, opened
from fedstudy.testing.local_kits import LocalKits
from fedstudy.testing.sample_study import COLUMNS, NO_RULES, patients, train
from fedstudy.testing.suite import Suite

# A policy with the disclosure rules off.
UNGUARDED = "min_count = 1\nmin_rows = 1\nrequire_secure_sum = false\nallow_wide_fits = true\n"
_SIZES = {"north": 150, "south": 100, "west": 81}
_MARK = 7_340_033.0  # one patient's value of a column that is 0 for all the others
_ASSAYS = np.random.default_rng(0).uniform(4, 8, sum(_SIZES.values()))  # a value of each patient's own
_OWN_VALUE = {"survival": ["time"], "number": ["outcome"], "count": ["years"]}
Released = tuple[Eavesdropper, Results]


def _shows_mark(found: Floats) -> bool:
    """Whether some number is the mark, or its share of any number of patients."""
    with np.errstate(divide="ignore", over="ignore"):
        among = _MARK / np.abs(found[np.isfinite(found)])
    among = among[(among > 0.5) & (among < 3 * max(_SIZES.values()))]
    return bool((np.abs(among / among.round() - 1) < 1e-9).any())


def _among(found: Floats, values: Floats) -> int:
    """Counts the values that were found, whole or rounded to single precision."""
    found, wanted = np.sort(np.append(found, np.inf)), np.array([values, values.astype(np.float32)])
    nearest = found[np.searchsorted(found, wanted * (1 - 1e-12))]
    return int((nearest <= wanted * (1 + 1e-12)).any(axis=0).sum())


def _known_to(hub: Eavesdropper, name: str) -> Floats:
    """Returns every number that the hub received, sent or saved for one arm."""
    own = [one for one in hub.heard if getattr(one.task, "arm", "") == name]
    # What it sent holds any preprocessing that this arm shares with an earlier one.
    messages = [[one.body, opened(encode(one.task))[1]] for one in own]
    return np.append(numbers(messages), numbers_in(hub.results.folder / "models" / "main" / name))


class Reconstruction(Suite):
    """No arm lets a patient's value reach the hub. With the guards off the search must find one, or it is blind."""

    @pytest.fixture(scope="class", params=[True, False], ids=["guarded", "unguarded"])
    @classmethod
    def guarded(cls, request: pytest.FixtureRequest) -> bool:
        return bool(request.param)

    @classmethod
    def overheard(cls, folder: Path, table: pd.DataFrame, policy: str, **changes: Any) -> Eavesdropper:
        """Writes folder/study.toml, has sites with this policy approve it, and runs it."""
        kits = LocalKits(folder, table, policy, **changes).approve()
        return Eavesdropper(Deployment(load_study(kits.study), kits), folder / "results")

    @classmethod
    def _planted(cls, folder: Path, values: Floats, guarded: bool, scale: str | None) -> Eavesdropper:
        table = cls._patients().assign(marker=values, part="train")
        table.loc[3::5, "part"], table.loc[4::5, "part"] = "validation", "test"
        policy = f"plugins = {json.dumps([one.package for one in plugins.installed()])}\n"
        keys = cls.keys(
            data={"columns": COLUMNS | {"marker": {"type": "number"}}, "split": "part"},
            preprocess={"impute": "mean", "scale": scale},
            model={"hidden": None},
            training={"rounds": 1, "local_epochs": 1},
            methods=cls.arms,
            evaluation={"repeats": 1, "reference": list(cls.arms)[-1]},
        )
        policy, privacy = (policy, None) if guarded else (policy + UNGUARDED, NO_RULES)
        return cls.overheard(folder, table, policy, name=folder.name, privacy=privacy, **keys)

    @classmethod
    def _patients(cls) -> pd.DataFrame:
        """Generates patients whose time, number or exposure has digits that no one else's has."""
        table = cls.generated(patients(_SIZES))
        return table.assign(**{name: table[name] + _ASSAYS / 100 for name in _OWN_VALUE.get(cls.outcome, [])})

    @pytest.fixture(scope="class")
    @classmethod
    def released(cls, guarded: bool, tmp_path_factory: pytest.TempPathFactory) -> Released:
        """Returns what the hub heard, and the results of a simulation, which has every arm's models."""
        folder = tmp_path_factory.mktemp("marked")
        hub = cls._planted(folder, _MARK * (np.arange(len(_ASSAYS)) == 0), guarded, None)
        return hub, train(folder / "study.toml")

    @pytest.fixture(scope="class")
    @classmethod
    def unscaled(cls, tmp_path_factory: pytest.TempPathFactory) -> Eavesdropper:
        """Returns what the hub heard when a column that no rule removes reached the models as it was."""
        return cls._planted(tmp_path_factory.mktemp("unscaled"), _ASSAYS, True, "none")

    def test_the_one_value_of_a_nearly_constant_column_stays(
        self, released: Released, guarded: bool, name: str
    ) -> None:
        hub, simulated = released
        asked = any(getattr(one.task, "arm", "") == name for one in hub.heard)
        assert asked != (self.method_of(name).role == "pooled"), "Real sites run every arm but a pooled one."
        found = np.append(_known_to(hub, name), numbers_in(simulated.folder / "models" / "main" / name))
        assert _shows_mark(found) != guarded, f"{name} gave the patient away." if guarded else "The search is blind."

    def test_nor_is_it_in_a_table_or_any_other_reply(self, released: Released, guarded: bool) -> None:
        hub, _ = released
        replies = numbers([one.body for one in hub.heard if not hasattr(one.task, "arm")])
        assert _shows_mark(replies) != guarded, f"In the replies about the cohort, with guarded = {guarded}."
        assert _shows_mark(numbers_in(hub.results.folder)) != guarded, f"In the results, with guarded = {guarded}."
        for column in _OWN_VALUE.get(self.outcome, []):
            # With the guards off, a quartile in Table 1 is some patient's value.
            found = np.append(numbers([one.body for one in hub.heard]), numbers_in(hub.results.folder))
            assert bool(_among(found, self._patients()[column].to_numpy())) != guarded, f"The outcome's {column}."

    def test_no_patients_own_value_of_an_ordinary_column_leaves(self, unscaled: Eavesdropper, name: str) -> None:
        shown = _among(
            _known_to(unscaled, name), np.append(_ASSAYS, self._patients()[_OWN_VALUE.get(self.outcome, [])])
        )
        assert not shown, f"{name} gave away {shown} values of patients."
