"""A study with every default filled in and every variant spelt out."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from fedstudy.data.codes import code
from fedstudy.data.schema import Schema
from fedstudy.data.simulate import HOLDOUT, Simulate
from fedstudy.data.source import Source
from fedstudy.evaluation.importance import Explain
from fedstudy.evaluation.settings import Evaluation
from fedstudy.methods.method import Arm
from fedstudy.models.boosting import Boosting
from fedstudy.models.network import Network
from fedstudy.settings import Settings
from fedstudy.study.privacy import Privacy

MAIN = "main"  # the variant's name when nothing varies
MEAN = "mean"  # the site name for the sites' weighted mean


class Origin(Settings):
    """Where a variant's sites come from: a file each, or one file that is dealt out."""

    seed: int
    data: Schema
    sites: dict[str, Source]
    source: Source
    simulate: Simulate | None

    def site_names(self) -> list[str] | None:
        """None if only the data can tell."""
        if self.simulate is None:
            return list(self.sites)
        if self.simulate.by is not None and self.simulate.only is None:
            return None
        return [
            *(self.simulate.only or self.simulate.numbered_sites()),
            *([HOLDOUT] if self.simulate.holdout else []),
        ]


@dataclass(frozen=True)
class Variant:
    name: str
    origin: Origin
    evaluation: Evaluation
    arms: dict[str, Arm]
    explain: Explain
    privacy: Privacy

    @property
    def schema(self) -> Schema:
        return self.origin.data

    @property
    def references(self) -> list[str]:
        baselines = [name for name, arm in self.arms.items() if arm.method.is_baseline]
        return list(dict.fromkeys(self.evaluation.reference or baselines or list(self.arms)[:1]))

    @property
    def training_sites(self) -> list[str]:
        """Of those under [sites], in name order."""
        return sorted((site for site in self.origin.sites if not self.is_test_site(site)), key=code)

    def is_test_site(self, site: str) -> bool:
        return is_test_site(site, self.origin, self.evaluation)

    def resolved(self) -> dict[str, Any]:
        """All that the sites may know of it, so without the sources."""
        return self.origin.model_dump(mode="json", exclude={"source", "sites"}) | {
            "sites": list(self.origin.sites),
            "evaluation": self.evaluation.model_dump(mode="json"),
            "explain": self.explain.model_dump(mode="json"),
            "privacy": self.privacy.model_dump(mode="json"),
            "methods": {name: _resolved(arm) for name, arm in self.arms.items()},
        }


def _resolved(arm: Arm) -> dict[str, Any]:
    settings = arm.model_dump(mode="json", exclude={"name", "threshold", "dp"})
    if not isinstance(arm.model, Network):
        settings["training"] = {"balance": settings["training"]["balance"]} if arm.training.balance else {}
    if isinstance(arm.model, Boosting) and arm.training.class_weights:
        settings["training"]["class_weights"] = True
    return settings


def is_test_site(site: str, origin: Origin, evaluation: Evaluation) -> bool:
    held_out = origin.simulate is not None and bool(origin.simulate.holdout) and site == HOLDOUT
    return held_out or code(site) in map(code, evaluation.test_sites)


@dataclass(frozen=True)
class Study:
    """What `load_study` returns and `run` takes. Only `name` is public."""

    name: str
    about: dict[str, str]
    variants: list[Variant]

    def resolved(self) -> dict[str, Any]:
        variants = {variant.name: variant.resolved() for variant in self.variants}
        return {"name": self.name, "about": self.about, "variants": variants}

    def digest(self) -> str:
        """Leaves out [about], so that the report's prose can be edited after a run."""
        return hashlib.sha256(json.dumps(self.resolved() | {"about": {}}).encode()).hexdigest()
