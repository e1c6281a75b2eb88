"""Says whether a site's source changes a column in a way that only that site knows."""

from fedstudy.codes import code
from fedstudy.data.cells import is_number
from fedstudy.data.schema import Column
from fedstudy.data.source import Source, SourceColumn


def converts(source: Source, name: str, column: Column) -> bool:
    """Whether the site's file, read without its source, would give other values and no sign of it."""
    rule = source.columns.get(name, SourceColumn())
    gaps = set(map(code, [*source.missing, *rule.missing]))
    if rule.blank:
        return True
    if column.type == "number":
        return bool(rule.multiply or rule.map) or any(map(is_number, gaps))
    changed = {code(key) for key, level in rule.map.items() if code(key) != code(level)}
    return bool(rule.cuts or (changed | gaps) & set(map(code, column.levels)))
