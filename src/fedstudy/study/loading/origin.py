"""Resolves and cross-checks [data], [source], [sites] and [simulate]."""

import json
from collections.abc import Iterable
from itertools import combinations, product

from fedstudy.codes import code
from fedstudy.data.cohort.simulate import MAX_SITES, Simulate
from fedstudy.data.readers.reader import reader_of
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source, SourceColumn
from fedstudy.problems import counted, suggest
from fedstudy.study.loading.cohort_checks import criteria_problems, join_problems, omop_problems
from fedstudy.study.loading.findings import Findings, Table, joined
from fedstudy.study.study import Origin

_PARTS = ["train", "validation", "test"]
_KNOWN_BEFORE = "entry", "exposure"  # these columns of the outcome may be features too


def resolve_origin(document: Table, seed: int, findings: Findings) -> Origin | None:
    schema = findings.settle(Schema, "data", document.get("data", {}))
    default = findings.settle(Source, "source", document.get("source", {})) or Source()
    own = {
        name: findings.settle(Source, f"sites.{name}", table) or Source()
        for name, table in findings.table("sites", document.get("sites", {})).items()
    }
    simulate = None
    if document.get("simulate", False) is not False:
        simulate = findings.settle(Simulate, "simulate", document["simulate"])
    _check_sites(own, simulate, findings)
    if schema is None:
        return None

    _check_names(schema, findings)
    if findings.sound("data.columns", "data.criteria_columns", "data.omop"):
        findings.add_all(criteria_problems(schema))
        findings.add_all(omop_problems(schema, schema.omop) if schema.omop and findings.sound("data") else ())
    elif schema.include:
        schema = schema.model_copy(update={"include": []})
    if (
        simulate
        and simulate.split != "iid"
        and not schema.named_strata
        and findings.sound("data.outcome", "data.classes")
    ):
        findings.add("simulate.split", "This deals classes unevenly, and the outcome has none.", 'Use "iid", or `by`.')
    if simulate and simulate.repeated_ids == "different-patients" and default.tables:
        cause = "A long table joins by id alone, so it would mix patients who share one."
        findings.add("simulate.repeated_ids", cause, "Give each site its own tables under [sites].")
    site_column = simulate.by if simulate else None
    check_source(default, "source", schema, findings, site_column)
    for name, source in own.items():
        check_source(source, f"sites.{name}", schema, findings, site_column)
    sites = {name: overridden(default, source) for name, source in own.items()}
    _check_files(sites, findings)
    for key, source in ({f"sites.{name}": source for name, source in sites.items()} or {"source": default}).items():
        _check_leak(source, key, schema, findings)
    return Origin(seed=seed, data=schema, sites=sites, source=default, simulate=simulate)


def overridden(default: Source, own: Source) -> Source:
    """Returns [source] with a site's own keys. The site's entry for a column replaces that column's whole entry."""
    given = {name: getattr(own, name) for name in own.model_fields_set}
    return default.model_copy(update=given | {"columns": default.columns | own.columns})


def check_source(source: Source, key: str, schema: Schema, findings: Findings, site_column: str | None = None) -> None:
    """Checks that each entry of a source's `columns` can give what the study declares."""
    # The usual reader is asked, since a plug-in's is not imported until its source is read.
    if findings.sound("data.kind", "data.patient"):
        findings.add_all(reader_of(schema, Source()).problems(schema, source), key)
    if findings.sound("data.patient", joined(key, "tables")):
        findings.add_all(join_problems(schema, source), key)
    levels = {name: column.levels for name, column in schema.read_columns.items()}
    judged = {one.column for one in schema.criteria if one.missing == "exclude"}
    levels |= {name: [] for name in schema.outcome_columns.values()} | {schema.label: schema.named_strata}
    if schema.split:
        levels[schema.split] = _PARTS
    known = [*levels, *filter(None, [schema.patient, site_column, source.index_date]), *schema.modality.file_columns]
    known += filter(None, [schema.pool_column])
    for name, column in source.columns.items():
        where = joined(key, "columns", name)
        if not findings.sound(f"data.columns.{name}", "data.label", "data.patient", "data.split", "simulate.by"):
            continue
        if name not in known:
            findings.add(where, "The study has no column of this name.", suggest(name, known))
        elif column.absent and name in judged:
            cause = "An inclusion criterion needs this column, so every record would be left out."
            findings.add(f"{where}.absent", cause, 'Add the column, or ask for missing = "include" in the criterion.')
        elif column.absent and name not in schema.read_columns:
            findings.add(f"{where}.absent", "Only a feature can be absent.", "Remove it.")
        elif name in schema.dates and (column.multiply or column.cuts):
            findings.add(where, "Dates cannot be multiplied or cut.", "Remove `multiply` and `cuts`.")
        elif name in levels and name not in schema.dates:
            _check_recoding(column, levels[name], where, findings)


def _check_recoding(column: SourceColumn, levels: list[str], where: str, findings: Findings) -> None:
    if column.cuts and not levels:
        cause = "Cuts make levels, and this column is a number."
        findings.add(f"{where}.cuts", cause, "Remove them, or declare a category.")
    elif column.cuts and len(column.cuts) + 1 != len(levels):
        cause = f"This makes {len(column.cuts) + 1} levels, and the study declares {len(levels)}."
        findings.add(f"{where}.cuts", cause, f"Give {counted(len(levels) - 1, 'cut')}.")
    elif levels and not column.cuts and column.multiply is not None:
        findings.add(f"{where}.multiply", "Levels cannot be multiplied.", "Remove it, or add cuts.")
    for target in dict.fromkeys(filter(code, column.recoding.values())):
        key = f"{where}.map" if target in column.map.values() else f"{where}.blank"
        if levels and not column.cuts:
            if code(target) not in map(code, levels):
                findings.add(key, f'"{target}" is not one of the declared levels.', suggest(target, levels))
        elif not _is_number(target):
            findings.add(key, f'"{target}" is not a number.', "Map to numbers, or list the code under `missing`.")


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) < float("inf")
    except ValueError:
        return False


def clashes(names: Iterable[str]) -> list[tuple[str, str]]:
    """Returns the pairs of names that differ only in letter case or spaces."""
    first: dict[str, str] = {}
    return [(first[code(name)], name) for name in names if first.setdefault(code(name), name) != name]


def _check_names(schema: Schema, findings: Findings) -> None:
    for one, other in clashes(schema.columns):
        findings.add(f"data.columns.{other}", f'This is the same name as "{one}".', "Remove or rename one.")
    for name in schema.required if findings.sound("data.columns") else ():
        findings.choose("data.required", name, schema.columns, "a column of [data.columns]")
    for name in schema.class_labels:
        if code(name) not in map(code, schema.named_strata):
            findings.add("data.class_labels", f'"{name}" is not one of data.classes.', "Mend it, or remove it.")
    named = schema.outcome_columns | {"patient": schema.patient, "split": schema.split}
    roles = {role: code(name) for role, name in named.items() if name}
    for name in schema.read_columns:
        for role in (role for role, column in roles.items() if column == code(name) and role not in _KNOWN_BEFORE):
            table, use = ("columns", "a feature") if name in schema.columns else ("criteria_columns", "a criterion")
            findings.add(f"data.{table}.{name}", f"This is also data.{role}, so it cannot be {use}.", "Remove it here.")
    for one, other in (pair for pair in combinations(roles, 2) if roles[pair[0]] == roles[pair[1]]):
        findings.add(f"data.{one}", f"This names the same column as data.{other}.", "Give each its own.")


def _check_leak(source: Source, key: str, schema: Schema, findings: Findings) -> None:
    told = {role: column for role, column in schema.outcome_columns.items() if role not in _KNOWN_BEFORE}
    for name, (role, column) in product(schema.columns, told.items()):
        if code(source.origin(name)) == code(source.origin(column)) and findings.sound(f"data.columns.{name}"):
            cause = f'The feature "{name}" is read from the same column as the {role.partition(".")[0]}.'
            findings.add(f"data.columns.{name}", cause, f"Remove the feature, or mend `from` in [{key}.columns].")


def _check_sites(own: dict[str, Source], simulate: Simulate | None, findings: Findings) -> None:
    if len(own) > MAX_SITES:
        findings.add("sites", f"There are over {MAX_SITES:,} sites.", "Merge or remove some.")
    if not findings.sound("simulate"):
        return
    if simulate is None:
        if not own and findings.sound("sites"):
            remedy = 'Add [sites.NAME] with a path for each, or [simulate] with by = "COLUMN" or sites = 4.'
            findings.add("sites", "The study has no sites.", remedy)
    elif own:
        findings.add("simulate", "A study has either [sites] or [simulate].", "Remove one of them.")
    elif (simulate.by is None) == (simulate.sites is None):
        findings.add("simulate", "It needs exactly one of `by` and `sites`.", 'Set by = "COLUMN", or sites = 4.')
    elif simulate.by is None and simulate.only:
        findings.add("simulate.only", "It picks among the values of `by`, which is not set.", "Remove it, or set `by`.")
    elif simulate.by is not None and simulate.split != "iid":
        findings.add("simulate.split", "With `by`, the column decides who goes where.", "Remove it, or use `sites`.")


def _check_files(sites: dict[str, Source], findings: Findings) -> None:
    first: dict[object, str] = {}
    for name, source in sites.items():
        place = source.path or source.url, source.sheet, source.query, source.cdm_schema
        other = first.setdefault((place, json.dumps(source.options, default=str)), name)
        key, what = ("path", "file") if source.path else ("url", "database or query")
        if (
            (source.path or source.query or (source.omop and source.url))
            and other != name
            and findings.sound(f"sites.{name}")
        ):
            cause = f"Site {other} reads the same {what}, so patients would be at both."
            findings.add(
                f"sites.{name}.{key}", cause, f"Give each site its own {what}, or deal one out with [simulate]."
            )
