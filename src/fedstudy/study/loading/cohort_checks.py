"""Checks the keys that say who is in the cohort and how their columns are made: criteria, OMOP and long tables."""

from collections import Counter
from collections.abc import Iterator

from fedstudy.codes import code
from fedstudy.data.history_keys import OBSERVED, SEXES, Omop, sex_levels
from fedstudy.data.schema import Column, Schema
from fedstudy.data.source import Source
from fedstudy.problems import Problem, suggest

_NO_THEN_YES = 'Declare a number, or two levels with "no" first, such as levels = ["no", "yes"].'
_YES = ("yes", "y", "true", "1", "present")


def criteria_problems(schema: Schema) -> Iterator[Problem]:
    columns, outcome = schema.read_columns, set(map(code, schema.outcome_columns.values()))
    for one in schema.include:
        if one.column in columns:
            yield from (Problem("data.include", *fault) for fault in one.faults(columns[one.column].levels))
        elif code(one.column) in outcome:
            cause = f'"{one.column}" is part of the outcome, and patients who are chosen by it give wrong risks.'
            yield Problem("data.include", cause, "Remove the criterion.")
        else:
            remedy = f"Declare it in [data.criteria_columns], or mend the name. {suggest(one.column, columns)}"
            yield Problem("data.include", f'The study has no column "{one.column}".', remedy)
    if len({one.digest() for one in schema.criteria}) < len(schema.criteria):
        yield Problem("data.include", "A criterion is given twice.", "Keep one.")
    for name in schema.criteria_columns:
        if code(name) in map(code, schema.columns):
            yield Problem(f"data.criteria_columns.{name}", "This is a feature already.", "Remove it here.")


def omop_problems(schema: Schema, omop: Omop) -> Iterator[Problem]:
    declared, strata = schema.read_columns, schema.named_strata
    if not schema.patient:
        yield Problem("data.patient", "A cohort from OMOP needs a name for its ids.", 'Add patient = "person_id".')
    as_class = schema.outcome.kind == "class" and len(strata) == 2
    as_time = isinstance(schema.time, str) and not schema.entry and len(strata) <= 3
    if not (as_class or as_time) or schema.split or schema.modality.image or code(strata[0]) in _YES:
        cause = "OMOP gives a table whose outcome is two classes, or a status with one column of times."
        yield Problem("data.omop", cause, "List the event last in data.classes, and remove `entry` and `split`.")
    elif as_time and schema.unit not in (None, "days"):
        yield Problem("data.unit", "Times from OMOP are in days.", 'Set unit = "days".')
    if omop.index.domain == "death":
        yield Problem("data.omop.index", "Nobody can be followed after a death.", "Choose another event.")
    for name in (name for name in declared if name not in (*omop.names, OBSERVED)):
        remedy = "Add it to [data.omop.columns], or name it as data.omop.age or data.omop.sex."
        yield Problem("data.omop", f'Nothing says how the column "{name}" is made.', remedy)
    for name, times in Counter(omop.names).items():
        asked, column = omop.columns.get(name), declared.get(name)
        if times > 1:
            yield Problem("data.omop", f'The column "{name}" is made twice.', "Keep one.")
        elif column is None:
            yield Problem("data.omop", f'The study has no column "{name}".', suggest(name, declared))
        elif name == omop.sex:
            if len(sex_levels(column.levels)) < len(SEXES):
                yield Problem("data.omop.sex", "Its levels are not known.", 'Use ["female", "male"] or ["f", "m"].')
        elif asked and asked.take == "any":
            if not _holds_no_and_yes(column):
                yield Problem(f"data.omop.columns.{name}", "This gives no or yes.", _NO_THEN_YES)
        elif column.levels:
            yield Problem("data.omop", f'"{name}" is made as a number.', 'Declare it with type = "number".')


def join_problems(schema: Schema, source: Source) -> Iterator[Problem]:
    """Yields what is wrong with a source's long tables, under keys that are relative to the source."""
    declared, made = schema.read_columns, Counter(name for one in source.tables.values() for name in one.columns)
    if source.tables and not schema.patient:
        yield Problem("tables", "These join by patient, and the study has no column of ids.", "Set data.patient.")
    for table, keys in source.tables.items():
        # A column that the study lacks is passed over, so that one source serves a model with fewer columns.
        for name, asked in ((name, asked) for name, asked in keys.columns.items() if name in declared):
            key, column = f"tables.{table}.columns.{name}", declared[name]
            by_order = asked.take in ("lowest", "highest") and column.levels and source.rule(name).cuts is None
            if made[name] > 1:
                yield Problem(key, "Another table gives this column too.", "Keep one.")
            elif asked.take == "any" and not _holds_no_and_yes(column):
                yield Problem(key, "This gives no or yes.", _NO_THEN_YES)
            elif asked.take != "any" and not keys.value:
                yield Problem(key, "The table names no column of values.", f"Set `value` in tables.{table}.")
            elif by_order and not column.ordered:
                yield Problem(key, "The levels of this column have no order.", "Declare it ordered, or take the last.")
            elif asked.units and not keys.unit:
                yield Problem(key, "The table names no column of units.", f"Set `unit` in tables.{table}.")
        for name in set(schema.outcome_columns.values()) & set(keys.columns) - set(declared):
            cause = "A long table gives what came before the index date, which is no outcome."
            yield Problem(f"tables.{table}.columns.{name}", cause, "Put it in the main table.")


def _holds_no_and_yes(column: Column) -> bool:
    return not column.levels or (len(column.levels) == 2 and code(column.levels[0]) not in _YES)
