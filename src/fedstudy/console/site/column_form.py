"""One of the study's columns as a part of a form, and the entry that its answers make."""

import re
from dataclasses import dataclass
from math import isfinite
from typing import Any, Literal, NamedTuple

from fedstudy.codes import code, padded_code
from fedstudy.console.site.kept_source import KeptSource, Rule
from fedstudy.console.uploads import in_words
from fedstudy.console.web import Visit
from fedstudy.cores import cached_property
from fedstudy.data.readers.blanks import blank_may_mean_no
from fedstudy.data.source import UNANSWERED
from fedstudy.draft.harmonise.proposal import Offered, Target
from fedstudy.draft.harmonise.source_draft import Entry, MatchedTable, entry_from
from fedstudy.problems import Problem, StudyError

# A menu's choices. Whatever comes from a file or a study starts with NAMED, so it cannot be taken for the others.
NAMED, OPEN, GAP, ABSENT = "=", "", "gap", "absent"
_WORDS = {
    'Replace each "?" by a level, or move its value to `missing`': "Choose what each means below",
    "What `map` and `missing` leave out is counted as undeclared": "Those will count as not recorded",
    "give its name as `from`": "choose its column",
    "the map just pairs": "the choices below just pair",
    "Add `multiply`": "Fill in “Multiply by”",
    "add map = { none = 0 }": "add map = { none = 0 } in the text",
    "`missing`": "“Codes for not recorded”",
    "`multiply`": "“Multiply by”",
    "`cuts`": "“Upper limits”",
}


class Code(NamedTuple):
    value: str
    label: str | None
    rows: int
    choice: str


@dataclass(frozen=True)
class ColumnForm:
    at: int
    target: Target
    offered: Offered | None
    rule: Rule
    doubts: list[str]  # with any of these, a person has to confirm it
    notes: list[str]
    is_decided: bool
    gaps: list[str]  # the codes that the whole source has for a gap

    @property
    def origin(self) -> str:
        return ABSENT if self.rule.get("absent") else NAMED + self.offered.name if self.offered else OPEN

    @property
    def kind(self) -> Literal["as it is", "amounts", "cut", "codes"]:
        if not self.offered or self.target.role == "patient" or self.target.is_date:
            return "as it is"
        if not self.target.column.levels:
            return "amounts"
        return "cut" if "cuts" in self.rule or (self.offered.is_numeric and not self.offered.guess.levels) else "codes"

    @cached_property
    def codes(self) -> list[Code]:
        """The values that may be shown. Any other is too rare, and could identify a patient."""
        if not (self.offered and self.kind == "codes"):
            return []
        offered, levels = self.offered, set(map(code, self.target.column.levels))
        listed = {code(key) for key in self.rule.get("map", {})} | levels
        return [
            Code(value, offered.label(value), rows, self._choice(value, offered.label(value)))
            for value, rows in offered.counts.items()
            if (offered.may_show(value) or code(value) in listed) and code(value) not in map(code, self.gaps)
        ]

    def _choice(self, value: str, label: str | None) -> str:
        spellings = {code(one) for one in (value, label) if one}
        if spellings & set(map(code, self.rule.get("missing", []))):
            return GAP
        recoding = {key: str(level) for key, level in self.rule.get("map", {}).items()}
        meant = [level for key, level in recoding.items() if padded_code(key) == padded_code(value)]
        meant += [level for key, level in recoding.items() if code(key) in spellings]
        if meant:
            return self._level(meant[0]) if meant[0] else GAP
        return self._level(label or "") or self._level(value)

    def _level(self, text: str) -> str:
        levels = self.target.column.levels
        found = [one for same in (padded_code, code) for one in levels if same(one) == same(text)]
        return NAMED + found[0] if found else OPEN

    @property
    def unshown_rows(self) -> int:
        shown = {code(one) for one in (*(each.value for each in self.codes), *self.gaps, *self.rule.get("missing", []))}
        return (
            sum(rows for value, rows in self.offered.counts.items() if code(value) not in shown) if self.offered else 0
        )

    @property
    def blank(self) -> str | None:
        """The choice for an empty cell, or None if there is nothing to ask."""
        if not (self.offered and self.kind == "codes"):
            return None
        if (meaning := self.rule.get("blank")) is not None:
            return self._level(str(meaning)) if meaning != "" else GAP
        return OPEN if blank_may_mean_no(self.offered.seen.cells) else None

    @property
    def other_gaps(self) -> list[Any]:
        shown = {code(text) for one in self.codes for text in (one.value, one.label) if text}
        return [one for one in self.rule.get("missing", []) if code(one) not in shown]

    @property
    def typed(self) -> dict[str, str]:
        lists = {"missing": self.other_gaps, "cuts": self.rule.get("cuts", [])}
        return {key: "; ".join(map(str, one)) for key, one in lists.items()} | {
            "multiply": str(self.rule.get("multiply", ""))
        }

    @property
    def needs_tick(self) -> bool:
        return bool(self.doubts) and not self.is_decided

    @property
    def is_open(self) -> bool:
        """Whether a choice in it has yet to be made."""
        uncut = self.kind == "cut" and not self.rule.get("cuts")
        return uncut or OPEN in (self.origin, self.blank, *(one.choice for one in self.codes))

    def answered(self, visit: Visit) -> Rule:
        """Returns the entry as it was filled in. Keys that the form does not show are kept."""
        rule = self.rule | {"from": self.offered.name} if self.offered else dict(self.rule)
        if self.kind == "as it is":
            return rule
        typed = {key: visit.text(f"{key}-{self.at}").strip() for key in self.typed}
        changed = {key for key, text in typed.items() if text != self.typed[key].strip()}
        # A list with commas would be one code that no cell has, and its numbers would pass for measurements.
        if "missing" in changed and re.search(r",|\d\s+-?\d", typed["missing"]):
            remedy = "Put a semicolon between codes, as in 999; 888, and write a decimal with a point."
            raise StudyError(Problem(self.target.name, f"“{typed['missing']}” could be one code or several.", remedy))
        rule["missing"] = _parts(typed["missing"]) if "missing" in changed else self.other_gaps
        if "multiply" in changed and self.kind != "codes":
            rule["multiply"] = self._number(typed["multiply"]) if typed["multiply"] else None
        if "cuts" in changed and self.kind == "cut":
            rule["cuts"] = [self._number(one) for one in _parts(typed["cuts"])]
        if self.kind == "codes":
            self._recode(
                rule, dict(zip(visit.texts(f"value-{self.at}"), visit.texts(f"means-{self.at}"), strict=False))
            )
        if self.blank is not None:
            rule["blank"] = _meaning(visit.text(f"blank-{self.at}"))
        return {key: value for key, value in rule.items() if value not in (None, [], {})}

    def _recode(self, rule: Rule, choices: dict[str, str]) -> None:
        shown = {code(text) for one in self.codes for text in (one.value, one.label) if text}
        rule["map"] = {key: level for key, level in rule.get("map", {}).items() if code(key) not in shown}
        has_twins = bool(self.offered and self.offered.seen.twins)  # `missing` cannot tell 01 from 1
        for one in self.codes:
            meaning = _meaning(choices.get(one.value, OPEN))
            if not (meaning or has_twins):
                rule["missing"].append(one.value)
            elif one.label or padded_code(meaning) != padded_code(one.value):
                rule["map"][one.value] = meaning

    def _number(self, text: str) -> float:
        try:
            if isfinite(number := float(text)):
                return int(number) if number.is_integer() and abs(number) < 1e15 else number
        except ValueError:
            pass
        remedy = "Write numbers like 0.5 and 1000, with a semicolon between several."
        raise StudyError(Problem(self.target.name, f"“{text}” is not a number.", remedy))


def _parts(text: str) -> list[str]:
    return [one.strip() for one in text.split(";") if one.strip()]


def _meaning(choice: str) -> str:
    return choice.removeprefix(NAMED) if choice.startswith(NAMED) else "" if choice == GAP else UNANSWERED


def column_form(at: int, proposed: Entry, table: MatchedTable, kept: KeptSource) -> ColumnForm:
    """Returns a column as it was decided, or as it was left, or else as `harmonise` proposes it."""
    target = proposed.target
    left, decided = kept.rule(target.name), not kept.is_undecided(target.name)

    def column_of(rule: Rule) -> Offered | None:
        name = None if rule.get("absent") else code(rule.get("from", target.name))
        return next((one for one in table.columns if code(one.name) == name), None)

    if left is not None and not left.get("absent") and column_of(left) is None:
        left, decided = None, False
    entry, offered = proposed, column_of(proposed.rule if left is None else left)
    if offered is not column_of(proposed.rule):
        entry = entry_from(target, offered, table.file) if offered else Entry(target, {}, [], [], found=False)
    doubts = list(entry.doubts)
    if left is not None and not (decided or doubts) and _plain(left) != _plain(entry.rule):
        doubts = ["This is as it was left, and the file or the study may have changed since."]
    doubts, notes = ([in_words(one, _WORDS) for one in texts] for texts in (doubts, entry.notes))
    rule = entry.rule if left is None else left
    return ColumnForm(at, target, offered, rule, doubts, notes, decided, kept.keys.get("missing", []))


def _plain(rule: Rule) -> Rule:
    return {key: value for key, value in rule.items() if key != "from"}
