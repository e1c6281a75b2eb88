"""Adds a plug-in's metric to the outcome of a study that names it, and of no other."""

from collections.abc import Iterator

from fedstudy import plugins
from fedstudy.data.schema import Schema
from fedstudy.study.catalogue import with_plugin_metrics
from fedstudy.study.loading.findings import Findings, Table, joined

_TABLES = "evaluation", "training", "methods", "select"
_KEYS = "metric", "more_metrics", "keep_best", "keep_best_local"


def with_named_metrics(schema: Schema, document: Table, findings: Findings) -> tuple[Schema, list[plugins.Plugin]]:
    """Returns the schema and the plug-ins that it now uses. All candidates of [select] get the same metrics."""
    built_in, usable = list(schema.outcome.metrics), []
    for key, name in (found for table in _TABLES for found in _named(table, document.get(table))):
        if name not in built_in and name in plugins.names("metric"):
            with findings.catching(key):
                with_plugin_metrics(schema, [name])
                usable.append(name)
        elif name not in built_in and key == "evaluation.more_metrics":
            findings.choose(key, name, built_in + plugins.names("metric"), "a metric")
    return with_plugin_metrics(schema, usable), [plugins.find("metric", name) for name in usable]


def _named(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Yields each name of a metric within a table, with its dotted key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _named(joined(key, name), inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _named(key, inner)
    elif isinstance(value, str) and key.rpartition(".")[2] in _KEYS:
        yield key, value
