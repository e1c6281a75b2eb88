"""A hospital's source file: the keys of [source], at the top level of a file of their own."""

from pathlib import Path

from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError
from fedstudy.study.loading.document import anchored, read_toml
from fedstudy.study.loading.findings import Findings, Table, keys_of
from fedstudy.study.loading.origin import check_source, overridden

_DATABASE = ("url", "query", "password_from")


def load_source(path: Path, schema: Schema, site: str | None = None) -> Source:
    """Reads a source file. A study file will do too, if it has the keys of `site` or its sites all have the same.

    A study file is written elsewhere, so it never says which database is opened or what is asked of one.
    """
    document, findings, site_column = read_toml(path), Findings(), None
    own: Table = {}
    if is_study := isinstance(document.get("data"), dict) and document.keys().isdisjoint(keys_of(Source)):
        sites = findings.table("sites", document.get("sites", {}))
        each = {name: findings.table(f"sites.{name}", keys) for name, keys in sites.items()}
        if site in each:
            own, others = anchored(each[site], path.absolute().parent, "source"), []
        else:
            own, *others = [
                keys | dict.fromkeys(("path", "exclude", "salt", *_DATABASE), False) for keys in each.values()
            ] or [{}]
        if any(other != own for other in others):
            remedy = "Copy the keys for this data into a source file of their own."
            raise StudyError(Problem(str(path), "This study's sites spell their data in different ways.", remedy))
        site_column = findings.table("simulate", document.get("simulate") or {}).get("by")
        document = findings.table("source", document.get("source", {}))
    elif isinstance(document.get("source"), dict):
        remedy = "Delete the line [source], and write [columns] for [source.columns]."
        raise StudyError(Problem(str(path), "A source file has its keys at the top, not under [source].", remedy))
    default = findings.settle(Source, "", anchored(document, path.absolute().parent, "source")) or Source()
    source = overridden(default, findings.settle(Source, "", own) or Source())
    if is_study and site is None:  # a prediction's records are given apart
        source = source.model_copy(update=dict.fromkeys(("path", *_DATABASE)))
    if is_study and (source.has_sql or (site and source.omop)):
        cause = "This is a study file, which cannot name a database, a query or a CDM for a hospital."
        raise StudyError(Problem(str(path), cause, "Write those in a source file of your own, and give that."))
    check_source(source, "", schema, findings, site_column)
    findings.raise_any(path)
    return source


def load_query(path: Path) -> Source:
    """Reads a source file that names only a query, from which a study or a whole source file is to be drafted."""
    document, findings = read_toml(path), Findings()
    if "query" not in document or document.keys() - set(_DATABASE):
        remedy = "Give a file with only `url`, `query` and any `password_from`."
        raise StudyError(Problem(str(path), "This does not name just a query.", remedy))
    source = findings.settle(Source, "", anchored(document, path.absolute().parent, "source"))
    findings.raise_any(path)
    return source or Source()
