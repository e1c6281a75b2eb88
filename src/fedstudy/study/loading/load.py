"""Reads a study file into a Study, or reports every problem that it has."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from fedstudy.data.cohort.simulate import Simulate
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.effect.effect_keys import EffectKeys
from fedstudy.evaluation.evaluation_settings import Evaluation, Explain
from fedstudy.models.training import Training
from fedstudy.plugins import Plugin
from fedstudy.preprocess.preprocess_settings import Preprocess, uncovered
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.settings import Settings
from fedstudy.study.catalogue import MODELS, plugin_of
from fedstudy.study.loading.arms import resolve_arms
from fedstudy.study.loading.checks import check_evaluation, check_sites, check_weights_files, with_site_signal
from fedstudy.study.loading.document import anchored, as_toml, changed, read_toml, with_kept_cards
from fedstudy.study.loading.effect_loading import has_effect, has_only_effect, resolve_effect, without_splits
from fedstudy.study.loading.findings import Findings, Table, keys_of
from fedstudy.study.loading.given_loading import with_given_columns
from fedstudy.study.loading.kind_keys import variant_problems
from fedstudy.study.loading.named_metrics import with_named_metrics
from fedstudy.study.loading.origin import clashes, resolve_origin
from fedstudy.study.loading.stages import check_design, read_stages, with_selection
from fedstudy.study.loading.variants import overlap, variant_changes
from fedstudy.study.named_keys import named_keys
from fedstudy.study.privacy_settings import Privacy
from fedstudy.study.study import Origin, Study, Variant

Written = str | Path | Mapping[str, Any]  # a study file, or its tables


class _Head(Settings):
    name: Annotated[str, Field(min_length=1)]
    seed: int = 0


_KINDS: list[tuple[str, type[Settings]]] = [
    ("effect", EffectKeys),
    ("", _Head),
    ("simulate", Simulate),
    ("source", Source),
    ("data", Schema),
    ("preprocess", Preprocess),
    *(("model", kind) for kind in MODELS.values()),
    ("training", Training),
    ("evaluation", Evaluation),
    ("privacy", Privacy),
]
_TABLES = [*dict.fromkeys(table for table, _ in _KINDS if table)]
_TABLES += ["sites", "methods", "explain", "vary", "variants", "select", "about", "keys", "networks"]
_HOMES = {key: table for table, kind in _KINDS for key in keys_of(kind) if key != "type"}


class StudyFileError(StudyError):
    """Also holds the sources that can still be read, so that the data's problems can be shown with these."""

    def __init__(self, *problems: Problem, readable: list[Origin] | None = None) -> None:
        super().__init__(*problems)
        self.readable = readable or []


class _Attempt(NamedTuple):
    variant: Variant | None
    readable: Origin | None
    problems: list[Problem]


def load_copy(path: Path, changes: Table) -> Study:
    """Reads a hospital's copy of a study file, beside which it keeps the card of each saved model."""
    return resolve_study(
        with_kept_cards(anchored(read_toml(path), path.parent), path.parent),
        with_kept_cards(anchored(changes, Path.cwd()), path.parent),
    )


def load_study(path: Written, changes: Mapping[str, Any] | None = None) -> Study:
    """Reads and checks a study file, or a dict of its tables, without opening its data.

    `changes` replaces values by dotted key, as `--set` does. Raises StudyError with every problem found.
    """
    changes = anchored(dict(changes or {}), Path.cwd())
    if isinstance(path, Mapping):
        return resolve_study(anchored(as_toml(path), Path.cwd()), changes)
    return resolve_study(anchored(read_toml(Path(path)), Path(path).absolute().parent), changes)


def resolve_study(document: Table, changes: Table) -> Study:
    """Does what `load_study` does, from a study file's tables in which every path is absolute."""
    findings = Findings(_HOMES)
    document = changed(document, changes, findings)
    about = findings.table("about", document.get("about", {}))
    for key, text in about.items():
        if not isinstance(text, str):
            findings.add(f"about.{key}", "This is not text.", "Put it in quotes.")

    by_variant = variant_changes(document, findings)
    for one, other in clashes(by_variant):
        findings.add("variants", f'"{one}" and "{other}" are the same name.', "Rename one.")
    for key in changes:
        if all(any(overlap(key, other) for other in varied) for varied in by_variant.values()):
            remedy = "Change [vary] or [variants] instead, as in --set 'vary={}'."
            findings.add(key, "Every variant sets this, so the change would do nothing.", remedy)
    attempts = {name: _selecting(name, document, varied) for name, varied in by_variant.items()}
    resolved = [attempt.variant for attempt in attempts.values() if attempt.variant]
    for key in changes:
        if resolved and all(_is_selected(key, variant) for variant in resolved):
            findings.add(key, "[select] chooses this, so the change would do nothing.", "Add --set select=false.")
    check_weights_files(resolved, findings)
    if any(overlap(key, "keys") for varied in by_variant.values() for key in varied):
        findings.add("keys", "A site has one key in every variant.", "Remove it from [vary] and [variants].")
    sites = list(dict.fromkeys(site for variant in resolved for site in variant.origin.sites))
    keys = named_keys(document, sites, findings) if len(resolved) == len(attempts) else {}
    problems = findings.problems + by_scope({name: attempt.problems for name, attempt in attempts.items()})
    if problems:
        raise StudyFileError(*problems, readable=[one.readable for one in attempts.values() if one.readable])
    return Study(document["name"], about, resolved, document, keys)


def _is_selected(key: str, variant: Variant) -> bool:
    stages = variant.selection.stages if variant.selection else []
    return any(all(any(overlap(key, one) for one in each) for each in stage.candidates.values()) for stage in stages)


def by_scope(by_variant: Mapping[str, list[Problem]]) -> list[Problem]:
    """Returns each problem once. It names its variants, unless all of them have it."""
    scopes: dict[Problem, list[str]] = {}
    for variant, problems in by_variant.items():
        for problem in dict.fromkeys(problems):
            scopes.setdefault(problem, []).append(variant)
    return [
        problem
        if len(variants) == len(by_variant)
        else replace(problem, where=f"{problem.where} (in {listing(variants, most=3)})")
        for problem, variants in scopes.items()
    ]


def _selecting(name: str, document: Table, varied: Table) -> _Attempt:
    """Resolves one variant, with the candidates of its [select] if it has one."""
    if document.get("select", False) is False and not any(overlap(key, "select") for key in varied):
        return _attempt(name, document, varied)
    findings = Findings(_HOMES)
    document = changed(document, varied, findings)
    stages = read_stages(document, varied, findings)
    firsts = {key: value for stage in stages for key, value in next(iter(stage.candidates.values())).items()}
    variant, readable, problems = _attempt(name, document, firsts)
    if variant and (stages or findings.problems):
        check_design(variant, findings)
    if not stages or not variant or problems or findings.problems:
        return _Attempt(variant, readable, problems + findings.problems)

    def resolved(changed_document: Table) -> Variant:
        attempt = _attempt(name, changed_document, {})
        if attempt.problems or not attempt.variant:
            raise StudyError(*attempt.problems)
        return attempt.variant

    return _Attempt(with_selection(variant, document, stages, resolved, findings), readable, findings.problems)


def _attempt(name: str, document: Table, varied: Table) -> _Attempt:
    findings = Findings(_HOMES)
    document = changed(document, varied, findings)
    top = {key: value for key, value in document.items() if key not in _TABLES}
    head = findings.settle(_Head, "", top, beside=_TABLES)
    origin = resolve_origin(document, head.seed if head else 0, findings)
    evaluation = findings.settle(Evaluation, "evaluation", document.get("evaluation", {})) or Evaluation()
    if only_effect := has_only_effect(document):
        evaluation = without_splits(evaluation)
    metrics: list[Plugin] = []
    if origin:
        measured, metrics = with_named_metrics(origin.data.with_horizons(evaluation.horizons), document, findings)
        origin = origin.model_copy(update={"data": measured})
        if "metric" not in evaluation.model_fields_set:
            evaluation = evaluation.model_copy(update={"metric": next(iter(measured.outcome.metrics))})
    schema = origin.data if origin else None
    explain = findings.settle(Explain, "explain", document.get("explain", {})) or Explain()
    privacy = findings.settle(Privacy, "privacy", document.get("privacy", {})) or Privacy()
    arms = {} if only_effect else resolve_arms(document, schema, evaluation, privacy.dp, findings)
    if origin:
        schema = with_given_columns(origin.data, list(arms.values()))
        origin = origin.model_copy(update={"data": schema})
    if arms and not has_effect(document) and not any(arm.method.trains for arm in arms.values()):
        evaluation = evaluation.on_every_row()
    effect = resolve_effect(document, schema, privacy, findings)
    methods = document.get("methods")
    named = [arm for arm, table in methods.items() if table is not False] if isinstance(methods, dict) else []
    check_evaluation(evaluation, schema, named, findings, any(arm.method.trains for arm in arms.values()) or not arms)
    if privacy.dp and evaluation.bootstraps:
        findings.add_all([uncovered("evaluation.bootstraps", "Each resample trains on the same patients again")])
    evaluation = with_site_signal(evaluation, schema, privacy, findings)
    if origin is None:
        return _Attempt(None, None, findings.problems)
    if findings.sound("data.kind"):
        findings.add_all(variant_problems(origin, explain, arms.values()))
    for arm in (arm for arm in arms.values() if not arm.is_given):
        findings.add_all(arm.model.size_problems(arm.pipeline(origin.data)), f"methods.{arm.name}")
    sites = origin.site_names() if findings.sound("simulate") else None
    check_sites(sites or None, origin, evaluation, arms.values(), findings)
    parts = filter(None, (plugin_of(part) for arm in arms.values() for part in (arm.method, arm.model)))
    variant = Variant(
        name, origin, evaluation, arms, explain, privacy, plugins=sorted({*metrics, *parts}), effect=effect
    )
    return _Attempt(variant, _readable(origin, findings), findings.problems)


def _readable(origin: Origin, findings: Findings) -> Origin | None:
    """Returns the origin without the sites and columns that a wrong key would make us misread."""

    needed = origin.data.outcome_columns.values()

    def sound(table: str) -> bool:
        broken = findings.broken_in(table)
        return all(key.startswith("columns.") and key.split(".")[1] not in needed for key in broken)

    is_table = findings.broken_in("source") or findings.sound("source")
    if not (is_table and sound("source") and findings.sound("data.patient", "data.split")):
        return None
    if not findings.sound("data.include", "data.criteria_columns", "data.omop"):
        return None
    tables = ["data", "source", *(f"sites.{site}" for site in origin.sites)]
    columns = {
        name: column
        for name, column in origin.data.columns.items()
        if findings.sound(*(f"{table}.columns.{name}" for table in tables))
    }
    simulate = origin.simulate
    if simulate and not findings.sound("simulate"):
        simulate = Simulate(sites=1)
    sites = {site: source for site, source in origin.sites.items() if sound(f"sites.{site}")}
    data = origin.data.model_copy(update={"columns": columns})
    if any(one.column not in data.read_columns for one in data.criteria):
        return None
    if not columns and (data.modality.columns_predict or not findings.sound("data.kind")):
        return None
    return origin.model_copy(update={"data": data, "sites": sites, "simulate": None if origin.sites else simulate})
