"""A study with every default filled in and every variant spelt out."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fedstudy.codes import code
from fedstudy.cores import cached_property
from fedstudy.data.cohort.simulate import HOLDOUT, Simulate
from fedstudy.data.conversion import converts
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.modalities import TABLES, Explanation
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.evaluation.evaluation_settings import Evaluation, Explain
from fedstudy.federation.task import Task
from fedstudy.methods.head_start.probe import probe_of
from fedstudy.methods.method import Arm
from fedstudy.plugins import Plugin, as_record
from fedstudy.settings import Settings
from fedstudy.study.catalogue import TASKS
from fedstudy.study.loading.document import without_folders
from fedstudy.study.loading.findings import Table
from fedstudy.study.privacy_settings import Privacy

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
        """Returns the sites' names, or None if only the data can tell them."""
        if self.simulate is None:
            return list(self.sites)
        if self.simulate.by is not None and self.simulate.only is None:
            return None
        dealt = self.simulate.only or self.simulate.numbered_sites()
        return [*dealt, HOLDOUT] if self.simulate.holdout else list(dealt)


@dataclass(frozen=True)
class Stage:
    """One [select] table."""

    key: str  # for messages
    method: str
    candidates: dict[str, dict[str, Any]]  # sets of changes, by label
    fixed: dict[str, Any]  # the changes under `set`, which hold while candidates are tried


class Step(NamedTuple):
    """How far a selection has come."""

    choices: tuple[int, ...] = ()  # a candidate's place in each stage so far
    trying: bool = False  # the last of them is being tried, and has not won


@dataclass(frozen=True)
class Selection:
    stages: list[Stage]
    at: Callable[[Step], "Variant"]  # resolves the variant at a step, or raises StudyError
    examples: Sequence["Variant"] = ()  # each candidate as it is tried and as it would be used, after first choices

    def resolved(self) -> list[dict[str, Any]]:
        """Returns each stage as it is written, with the arms that each candidate resolves to."""
        pairs = zip(self.examples[::2], self.examples[1::2], strict=True)
        arms = ({"tried": tried.resolved_arms(), "chosen": chosen.resolved_arms()} for tried, chosen in pairs)
        return [
            {
                "method": stage.method,
                "over": [without_folders("", changes) for changes in stage.candidates.values()],
                "set": without_folders("", stage.fixed),
                "candidates": dict(zip(stage.candidates, arms, strict=False)),
            }
            for stage in self.stages
        ]

    def allows(self, step: Step) -> bool:
        within = all(0 <= at < len(stage.candidates) for at, stage in zip(step.choices, self.stages, strict=False))
        return within and len(step.choices) in range(1 if step.trying else len(self.stages), len(self.stages) + 1)


@dataclass(frozen=True)
class Variant:
    """One complete set of a study's settings. Under [select] it starts as if each stage's first candidate had won."""

    name: str
    origin: Origin
    evaluation: Evaluation
    arms: dict[str, Arm]
    explain: Explain
    privacy: Privacy
    selection: Selection | None = None
    step: Step = field(default_factory=Step)
    steady: bool = False  # whether a site tests as many of a rare class in every repeat
    plugins: Sequence[Plugin] = ()  # those that its arms, candidates and metrics come from
    effect: Arm | None = None  # estimates a treatment's effect. It is fitted once on every row, and never tested

    @property
    def key(self) -> str:
        """A name for its stored work, which differs for each step of a selection."""
        if not self.step.choices:
            return self.name
        return f"{self.name}, {'trying' if self.step.trying else 'with'} {' '.join(map(str, self.step.choices))}"

    @property
    def possible(self) -> list["Variant"]:
        """Itself and its candidates, which between them show every setting that may be trained with."""
        return [self, *(self.selection.examples if self.selection else ())]

    @property
    def every_arm(self) -> dict[str, Arm]:
        """Its arms, the bases and heads that the sites first fit together for some of them, and any effect's."""
        bases = {arm.base.name: arm.base for arm in self.arms.values() if arm.base}
        probes = (probe_of(arm, self.schema) for arm in (bases | self.arms).values() if arm.method.takes_totals)
        heads: dict[str, Arm] = {probe.name: probe for probe in probes if probe}
        return heads | bases | self.arms | ({self.effect.name: self.effect} if self.effect else {})

    @property
    def tasks(self) -> set[type[Task[Any]]]:
        """The kinds of task that its sites can read: the built-in ones, and those of its plug-ins' methods."""
        return TASKS | {task for arm in self.every_arm.values() for task in arm.method.tasks}

    @property
    def is_plain(self) -> bool:
        """Whether its work can be spread over threads and processes. Torch and plug-ins keep state of their own."""
        return not (self.plugins or self.schema.modality.image)

    @property
    def embeds(self) -> bool:
        """Whether any arm or candidate needs a frozen network."""
        return any(arm.preprocess.embedding for variant in self.possible for arm in variant.arms.values())

    @property
    def predictors(self) -> list[str]:
        """The columns that any arm's or candidate's model is shown. The others only describe the patients."""
        arms = (arm for variant in self.possible for arm in variant.arms.values() if arm.preprocess.shows_columns)
        shown = {name for arm in arms for name in arm.own_schema(self.schema).columns}
        return [name for name in self.schema.columns if name in shown]

    @property
    def renderings(self) -> set[Rendering]:
        arms = (arm for variant in self.possible for arm in variant.arms.values())
        return {arm.preprocess.rendering() for arm in arms if arm.own_schema(self.schema).modality.image}

    @property
    def schema(self) -> Schema:
        return self.origin.data

    @property
    def references(self) -> list[str]:
        baselines = [name for name, arm in self.arms.items() if arm.method.is_baseline]
        return list(dict.fromkeys(self.evaluation.reference or baselines or list(self.arms)[:1]))

    @property
    def training_sites(self) -> list[str]:
        """The sites under [sites] that train, in name order."""
        return sorted((site for site in self.origin.sites if not self.is_test_site(site)), key=code)

    @property
    def redraws(self) -> bool:
        """Whether the training sites test other patients in each repeat."""
        return self.evaluation.repeats > 1 and not self.schema.split and not self.evaluation.leave_one_site_out

    def tells_sites_apart(self, arm: Arm) -> bool:
        """Whether the sites are to be told apart by their images, as this arm prepares them."""
        return self.evaluation.tell_sites_apart and arm.preprocess.normalise is not None

    def importances(self, arm: Arm) -> list[Explanation]:
        """Returns the ways in which this arm's columns are weighed."""
        return [one for one in self.explain.methods if one in TABLES.explanations and arm.weighs_columns]

    def may_lower_threshold(self, arm: Arm) -> bool:
        """Whether the arm's threshold moves from 0.5 if a class is rare. Weights and balancing move it anyway."""
        training, outcome = arm.training, self.schema.outcome
        weighted = training.balance or training.focal_alpha or (training.class_weights and arm.model.uses_class_weights)
        plain = arm.threshold is None and not (weighted or self.privacy.dp or arm.method.fixed_model)
        # No threshold gives a better accuracy than 0.5.
        return plain and outcome.kind == "class" and outcome.has_threshold and self.evaluation.metric != "accuracy"

    @cached_property
    def converted(self) -> set[str]:
        """The columns that some site has to recode."""
        sources, columns = list(self.origin.sites.values()) or [self.origin.source], self.schema.columns.items()
        return {name for name, column in columns if any(converts(source, name, column) for source in sources)}

    def is_test_site(self, site: str) -> bool:
        return is_test_site(site, self.origin, self.evaluation)

    def resolved(self) -> dict[str, Any]:
        """Returns every setting, written out. Sources are left out, since sites may not know each other's."""
        return self.origin.model_dump(mode="json", exclude={"source", "sites"}) | {
            "sites": list(self.origin.sites),
            "evaluation": self.evaluation.model_dump(mode="json"),
            "explain": self.explain.model_dump(mode="json"),
            "privacy": self.privacy.model_dump(mode="json"),
            "methods": self.resolved_arms(),
            "select": self.selection.resolved() if self.selection else [],
            **({"effect": self.effect.method.model_dump(mode="json", exclude={"type"})} if self.effect else {}),
            **({"plugins": as_record(self.plugins)} if self.plugins else {}),
        }

    def resolved_arms(self) -> dict[str, Any]:
        return {name: _resolved(arm) for name, arm in self.arms.items()}


def _resolved(arm: Arm) -> dict[str, Any]:
    """Returns an arm's settings, without the keys that do nothing for its model or kind of data."""
    settings = arm.model_dump(mode="json", exclude={"name", "threshold", "dp", "base", "stage", "rules"})
    settings["base"] = arm.base and arm.base.method.model_dump(mode="json")
    for key in () if arm.preprocess.shows_columns else TABLES.preprocess_keys:
        if not (key == "scale" and arm.preprocess.embedding):
            del settings["preprocess"][key]
    if not arm.model.trains_in_rounds:
        settings["training"] = {"balance": settings["training"]["balance"]} if arm.training.balance else {}
    if arm.model.uses_class_weights and arm.training.class_weights:
        settings["training"]["class_weights"] = True
    return settings


def is_test_site(site: str, origin: Origin, evaluation: Evaluation) -> bool:
    held_out = origin.simulate is not None and bool(origin.simulate.holdout) and site == HOLDOUT
    return held_out or evaluation.test == 1 or code(site) in _codes(*evaluation.test_sites)


@lru_cache(maxsize=8)
def _codes(*sites: str) -> frozenset[str]:
    return frozenset(map(code, sites))


@dataclass(frozen=True)
class Study:
    """What `load_study` returns and `run` takes. Only `name` is public."""

    name: str
    about: dict[str, str]
    variants: list[Variant]
    document: Table = field(repr=False, compare=False)  # the study file, after any --set
    keys: dict[str, str] = field(default_factory=dict)  # by site, the fingerprint of its key for secure sums

    def with_keys(self, keys: Mapping[str, str]) -> "Study":
        """Returns the study with these keys for the sites that it names none for."""
        known = {site: key for site in self.sites if (key := self.keys.get(site) or keys.get(site))}
        return replace(self, keys=known, document=self.document | {"keys": known}) if known != self.keys else self

    @property
    def aim(self) -> str:
        return self.about.get("aim", "")

    @property
    def sites(self) -> list[str]:
        """Those that any variant names."""
        return list(dict.fromkeys(site for variant in self.variants for site in variant.origin.sites))

    @property
    def possible(self) -> list[Variant]:
        return [one for variant in self.variants for one in variant.possible]

    @property
    def saved_models(self) -> set[tuple[str, Path]]:
        """Each arm that tests a saved model, with that model's folder."""
        arms = (arm for variant in self.possible for arm in variant.arms.values())
        return {(arm.name, folder) for arm in arms if (folder := arm.method.saved_folder)}

    @property
    def plugins(self) -> list[Plugin]:
        """The plug-ins that its models, methods and metrics come from. Each site chooses its own reader."""
        return sorted({plugin for variant in self.variants for plugin in variant.plugins})

    def resolved(self) -> dict[str, Any]:
        variants = {variant.name: variant.resolved() for variant in self.variants}
        keys = {"keys": self.keys} if self.keys else {}
        return {"name": self.name, "about": self.about, "variants": variants, **keys}

    def approvable(self) -> dict[str, Any]:
        """Returns what a site approves: every setting and the aim. The rest of [about] is the report's prose."""
        return self.resolved() | {"about": {"aim": self.aim}}

    def digest(self) -> str:
        """Returns the hash by which a hub and its sites know the study. A new default or plug-in version changes it."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(json.dumps(self.approvable()).encode()).hexdigest()
