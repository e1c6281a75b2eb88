"""What the suites have in common: the arms that they test."""

from typing import TYPE_CHECKING, ClassVar

from fedstudy.methods.method import Method
from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.study.catalogue import METHODS, USUAL_MODELS, method_kind, model_kind
from fedstudy.study.loading.findings import Table
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

if TYPE_CHECKING:
    import pandas as pd
    import pytest

HORIZON = 12

# Settings with which a built-in method can run, or a built-in model is quick.
_TRAINING: Table = {"scaffold": {"optimizer": "sgd", "learning_rate": 0.2}}
_MODEL: Table = {"boosting": {"trees": 4, "learning_rate": 0.3}}


class Suite:
    """Subclass it under a name that starts with Test, and set `arms`. A test that takes `name` runs for each arm."""

    arms: ClassVar[dict[str, Table]]  # as the entries of [methods] in a study file
    outcome: ClassVar[OutcomeKind] = "class"

    def pytest_generate_tests(self, metafunc: "pytest.Metafunc") -> None:
        assert self.arms, "There is no arm to test."
        if "name" in metafunc.fixturenames:
            metafunc.parametrize("name", self.arms)

    @classmethod
    def keys(cls, **tables: Table) -> dict[str, Table]:
        """Returns these tables of a study, with the keys that its outcome adds."""
        horizons = {"horizons": [HORIZON]} if cls.outcome == "survival" else {}
        return tables | {"data": OUTCOMES[cls.outcome] | tables["data"], "evaluation": horizons | tables["evaluation"]}

    @classmethod
    def generated(cls, table: "pd.DataFrame") -> "pd.DataFrame":
        return table if cls.outcome == "class" else with_outcome(table, cls.outcome)

    def method_of(self, name: str) -> type[Method]:
        return method_kind(self.arms[name].get("type", name))


def arm(method: str, model: str = "mlp") -> Table:
    """Returns an entry of [methods], with the training that its method needs."""
    training = {"training": _TRAINING[method]} if method in _TRAINING else {}
    return {"type": method, "model": {"type": model}} | training


def arms_with(model: str | None = None, method: str | None = None, outcome: OutcomeKind = "class") -> dict[str, Table]:
    """Returns an arm for each method and model of tables that suit each other and the outcome.

    None stands for every built-in one.
    """
    return {
        f"{way}-{kind}": arm(way, kind) | {"model": {"type": kind} | _MODEL.get(kind, {})}
        for way in ([method] if method else METHODS)
        for kind in ([model] if model else USUAL_MODELS)
        if issubclass(model_kind(kind), method_kind(way).needs) and model_kind(kind).takes == "table"
        if outcome in model_kind(kind).outcomes
    }
