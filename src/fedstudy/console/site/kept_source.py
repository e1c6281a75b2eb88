"""The source file that the console keeps for each proposal. A study's next version starts from the last one's.

A column that nobody has decided on is read from UNDECIDED, as in `harmonise`'s draft, so that reading stops there.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import tomlkit

from fedstudy.codes import code
from fedstudy.data.schema import Schema
from fedstudy.draft.harmonise.proposal import Target, targets_of
from fedstudy.draft.harmonise.source_draft import UNDECIDED
from fedstudy.files import write_whole
from fedstudy.hospital.consent.approval import name_in, stored_study, versions
from fedstudy.hospital.kit_files import KitFile
from fedstudy.hospital.post.inbox import Proposal
from fedstudy.hospital.post.reading import proposed_study
from fedstudy.problems import StudyError
from fedstudy.study.loading.document import anchored, read_toml

_SOURCES, _SOURCE, _NOTES = "sources", "source.toml", "matching.json"

QUERY = "url", "query", "password_from"

Rule = dict[str, Any]  # an entry of a source's `columns`


class _Notes(KitFile):
    title: str
    saved: datetime
    targets: dict[str, str]  # a digest of what the study declares of each column
    unfinished: dict[str, Rule]


def _digests(schemas: list[Schema]) -> dict[str, str]:
    return {
        one.name: hashlib.sha256(f"{one.role} {one.is_date} {one.column.model_dump_json()}".encode()).hexdigest()
        for schema in schemas
        for one in targets_of(schema)
    }


@dataclass
class KeptSource:
    path: Path
    title: str
    schemas: list[Schema]
    document: tomlkit.TOMLDocument
    unfinished: dict[str, Rule]  # for a column that is undecided, the entry as it was left

    @classmethod
    def of(cls, kit: Path, site: str, proposal: Proposal) -> Self:
        study = proposed_study(kit, proposal)
        schemas = [one.schema for one in study.variants if name_in(study, site) in one.origin.sites]
        kept = cls(kit / _SOURCES / proposal.study[:16] / _SOURCE, proposal.title, schemas, tomlkit.document(), {})
        notes = {path.with_name(_SOURCE): _Notes.read(path) for path in (kit / _SOURCES).glob(f"*/{_NOTES}")}
        alike = [path for path, one in notes.items() if code(one.title) == code(proposal.title) and path.exists()]
        last = kept.path if kept.path in alike else max(alike, key=lambda path: notes[path].saved, default=None)
        approved = versions(kit, proposal.title)
        if last != kept.path and approved and not (last and notes[last].saved > approved[-1].approved):
            # A command may have given that approval, with a list of opt-outs that must not be lost.
            source = approved[-1].source.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"salt"})
            kept.document, declared = tomlkit.parse(tomlkit.dumps(source)), dict[str, str]()
            with suppress(StudyError, ValueError):
                variants = stored_study(kit, approved[-1])["variants"].values()
                declared = _digests([Schema.model_validate(one["data"]) for one in variants])
            kept._follow(declared)
        elif last:
            read_toml(last)  # which explains a slip of syntax
            kept.document, kept.unfinished = tomlkit.parse(last.read_text("utf-8-sig")), dict(notes[last].unfinished)
            kept._follow(notes[last].targets)
        return kept

    def _follow(self, before: dict[str, str]) -> None:
        """Drops the columns that the study no longer has, and reopens those that are new or declared otherwise."""
        now = _digests(self.schemas)
        for name in before.keys() - now.keys():
            self._columns().pop(name, None)
            self.unfinished.pop(name, None)
        for name in (name for name in now if now[name] != before.get(name)):
            self.reopen(name, self.rule(name) or None)

    @property
    def targets(self) -> list[Target]:
        return list({one.name: one for schema in self.schemas for one in targets_of(schema)}.values())

    @property
    def keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = anchored(self.document.unwrap(), self.path.parent, "source")
        return keys

    @property
    def can_be_a_form(self) -> bool:
        """Whether it is one file or query, or nothing yet. Any other source is edited as text."""
        other = any(self.document.get(key) for key in ("reader", "omop", "tables"))
        return not other and all(schema.modality.columns_predict for schema in self.schemas)

    @property
    def place(self) -> dict[str, Any]:
        """The keys that say which table is read."""
        return {key: value for key, value in self.keys.items() if key in ("path", "sheet", *QUERY)}

    @property
    def undecided(self) -> list[str]:
        return [one.name for one in self.targets if self.is_undecided(one.name)]

    def is_undecided(self, name: str) -> bool:
        return bool(self.document.get("columns", {}).get(name, {}).get("from") == UNDECIDED)

    def rule(self, name: str) -> Rule | None:
        """Returns a column's entry, decided or not. It is None if nobody has looked at it."""
        if self.is_undecided(name):
            return self.unfinished.get(name)
        entry = self.document.get("columns", {}).get(name)
        return entry.unwrap() if entry else {}

    def decide(self, name: str, rule: Rule) -> None:
        self.unfinished.pop(name, None)
        if rule := {key: value for key, value in rule.items() if (key, value) != ("from", name)}:
            self._set(name, rule)
        else:
            self._columns().pop(name, None)

    def reopen(self, name: str, rule: Rule | None) -> None:
        self.unfinished.pop(name, None)
        self.unfinished |= {} if rule is None else {name: rule}
        self._set(name, {"from": UNDECIDED})

    def _set(self, name: str, rule: Rule) -> None:
        if self.is_undecided(name) or self.rule(name) != rule:
            (entry := tomlkit.inline_table()).update(rule)
            self._columns().pop(name, None)
            self._columns()[name] = entry

    def _columns(self) -> dict[str, Any]:
        if "columns" not in self.document:
            self.document["columns"] = tomlkit.table()
        columns = self.document["columns"]
        assert isinstance(columns, dict)
        return columns

    def save(self) -> None:
        write_whole(self.path, tomlkit.dumps(self.document))
        targets, now = _digests(self.schemas), datetime.now(UTC)
        notes = _Notes(title=self.title, saved=now, targets=targets, unfinished=self.unfinished)
        notes.write(self.path.with_name(_NOTES))
