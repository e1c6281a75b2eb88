"""What a REDCap data dictionary says of an export's columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedstudy.codes import code
from fedstudy.data.cells import is_number
from fedstudy.data.readers.files.layout import Wanted
from fedstudy.data.readers.files.redcap import AT
from fedstudy.data.readers.files.table_file import read_table
from fedstudy.data.source import Source
from fedstudy.draft.column_types import MOST_LEVELS, Guess, Seen, count_levels, gap_codes
from fedstudy.problems import Problem, StudyError

# As the web page downloads it, and as the API does.
_COLUMNS = {
    "name": ("Variable / Field Name", "field_name"),
    "kind": ("Field Type", "field_type"),
    "choices": ("Choices, Calculations, OR Slider Labels", "select_choices_or_calculations"),
    "identifier": ("Identifier?", "identifier"),
}


@dataclass(frozen=True)
class Field:
    kind: str
    choices: dict[str, str]  # labels by code, in the form's order
    identifier: bool


def read_dictionary(path: Path, encoding: str | None) -> dict[str, Field]:
    """Returns the fields of a data dictionary, by the codes of their names."""
    names = {code(name): role for role, spellings in _COLUMNS.items() for name in spellings}
    table = read_table(Source(path=str(path.absolute()), encoding=encoding), Wanted(names))
    found = {names[code(table.header[at])]: cells.by_row() for at, cells in table.columns.items()}
    if len(found) < len(_COLUMNS):
        remedy = "Give the file from REDCap's page Data Dictionary."
        raise StudyError(Problem(path.name, "It is not a REDCap data dictionary.", remedy))
    return {
        code(name): Field(code(kind), _choices(code(kind), choices), code(identifier) == "y")
        for name, kind, choices, identifier in zip(*(found[role] for role in _COLUMNS), strict=True)
    }


def _choices(kind: str, text: str) -> dict[str, str]:
    if kind not in ("radio", "dropdown"):
        return {"yesno": {"0": "no", "1": "yes"}, "truefalse": {"0": "false", "1": "true"}}.get(kind, {})
    pairs = (choice.partition(",") for choice in re.sub(r"</?[a-z][^<>]*>", "", text).split("|"))
    return {code(value): " ".join(label.split()) for value, _, label in pairs if code(value)}


def field_of(name: str, fields: Mapping[str, Field]) -> Field | None:
    return fields.get(re.split(f"{AT}|___", code(name))[0])


def as_described(guess: Guess, field: Field | None, seen: Sequence[Seen]) -> Guess:
    """Corrects the guess at a feature by the dictionary, which knows a code from a number."""
    if field is None or not any(each.filled.any() for each in seen):
        return guess
    if field.identifier:
        return Guess(guess.name, left_out="the dictionary marks it as an identifier")
    if field.kind in ("notes", "file"):
        return Guess(guess.name, left_out="the dictionary says that it holds notes or files")
    if field.kind in ("calc", "slider") and not guess.left_out:
        return replace(guess, levels=[], checks=[])
    if not field.choices or len(levels := list(count_levels(seen, measured=False))) < 2:
        return guess
    if len(levels) > MOST_LEVELS:
        return Guess(guess.name, left_out=f"it has {len(levels):,} different codes, too many for a category")
    return labelled(Guess(guess.name, levels, gap_codes(seen, measured=False)), field)


def labelled(guess: Guess, field: Field | None) -> Guess:
    """Replaces the levels by their choices' labels, if each label tells its code from the rest."""
    labels = [field.choices.get(code(level), "") if field else "" for level in guess.levels]
    if not all(labels) or len(set(map(code, labels))) < len(labels) or any(map(is_number, labels)):
        return guess
    return replace(guess, levels=labels, map=dict(zip(guess.levels, labels, strict=True)))
