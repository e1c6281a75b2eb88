"""`fedstudy harmonise`: drafts a hospital's source file against a study's columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedstudy.codes import code
from fedstudy.data.readers.files.layout import is_header
from fedstudy.data.readers.recode import Recoder
from fedstudy.data.source import SourceColumn
from fedstudy.draft.column_types import Seen
from fedstudy.draft.harmonise.match import Likeness, Match, match_columns, propose
from fedstudy.draft.harmonise.proposal import Offered, Target, targets_of
from fedstudy.draft.toml_text import Draft, comment, entries_of, entry, key, quoted
from fedstudy.draft.whole_tables import File, place_keys, read_files, reading_keys
from fedstudy.problems import Problem, StudyError, counted, listing
from fedstudy.study.study import Study

MOST_HINTS = 5  # a longer list of columns that could fit says nothing
MARKER = "DECIDE"
UNDECIDED = "UNDECIDED"  # a name that no file's column has, so that reading stops at it


@dataclass(frozen=True)
class _Entry:
    target: Target
    rule: dict[str, Any]
    doubts: list[str]
    notes: list[str]
    found: bool  # whether the file has a column for it

    def text(self, readable: Collection[str]) -> str:
        """Returns the entry's lines. `readable` are the codes of the names that could be read with no entry here."""
        name = self.target.name
        if not self.doubts:
            return entry(name, self.rule, " ".join(self.notes))
        lines = ["", comment(f"{MARKER} {key(name)}: {' '.join(self.doubts + self.notes)}")]
        if code(name) in readable:
            lines.append(comment(f"If left, reading stops at the {UNDECIDED} line. Delete it once you have decided."))
            stop = [entry(name, {"from": UNDECIDED})]
        else:
            lines.append(comment(f"If left, reading stops: the file has no column {quoted(name)}."))
            stop = []
        return "\n".join([*lines, f"# {entry(name, self.rule)}", *stop])


def draft_source(study: Study, data: Path, out: Path, encoding: str | None = None, sheet: str | None = None) -> Draft:
    """Drafts a source file for `data`, the only file that it opens. Its path is relative to the folder of `out`."""
    targets = targets_of(study.variants[0].schema)
    problems = []
    if any(targets_of(variant.schema) != targets for variant in study.variants):
        remedy = "Draft for one set of them, as with --set 'vary={}' --set 'variants={}'."
        problems.append(Problem("STUDY", "Its variants have different columns.", remedy))
    reading = reading_keys(encoding, sheet, problems)
    (file,) = read_files([data], reading, [name for target in targets for name in target.names], {})
    columns = [
        Offered(name, Seen(file.table.columns[at], file.decimal))
        for at, name in enumerate(file.table.header)
        if code(name) in file.columns
    ]
    matches = match_columns(targets, columns)
    # What was taken for the header may be a patient's row, and must then not be repeated.
    named = sum(match.likeness >= Likeness.RESPELT for match in matches.values())
    if named < 2 and not is_header(file.table.header):
        cause = "Its first row does not read as the names of its columns."
        raise StudyError(Problem(file.table.name, cause, "Add a header row that names each column once."))

    used = {match.offered.name for match in matches.values()}
    spare = [each for each in columns if named and each.name not in used and not each.guess.left_out]
    entries = [
        _matched(matches[target.name], file) if target.name in matches else _unmatched(target, file, spare)
        for target in targets
    ]
    overlap = _overlap(entries)
    # In a study, a site with no entry of its own takes the one in [source].
    readable = {*file.spellings, *(code(name) for each in study.variants for name in each.origin.source.columns)}
    keys = place_keys(data, out) | reading | file.decimal_key
    undecided, settled = [each for each in entries if each.doubts], [each for each in entries if not each.doubts]
    title = f"How this hospital's table is spelt, for the study {quoted(study.name)}. Keep it at the hospital."
    lines = [comment(title), comment(overlap)]
    if undecided:
        lines.append(comment(f"Under each {MARKER} is a proposal. Check it, correct it, and remove its #."))
    lines += ["", *entries_of(keys), "", "[columns]", *(each.text(readable) for each in settled + undecided)]
    if spare:
        lines += ["", comment(f"Not used: {listing([quoted(each.name) for each in spare], most=100)}.")]
    remarks = [overlap, *(f"Check {key(each.target.name)}: {' '.join(each.notes)}" for each in settled if each.notes)]
    remarks += [f"{MARKER} {key(each.target.name)}: {' '.join(each.doubts)}" for each in undecided]
    return Draft("\n".join(lines) + "\n", remarks)


def _matched(match: Match, file: File) -> _Entry:
    target, seen, proposal = match.target, match.offered.seen, match.proposal
    rule = {"from": match.offered.name} | proposal.rule
    if target.role == "feature" and not seen.filled.any():
        return _Entry(target, {"absent": True}, [f"The column {quoted(match.offered.name)} is empty."], [], found=False)
    doubts, notes = list(proposal.doubts), list(proposal.notes)
    if target.role != "patient" and not target.is_date and proposal.fits:
        # Read as the study will, so that an entry that would be refused is never offered as settled.
        recoder = Recoder("", seen.cells, file.table.lines, SourceColumn.model_validate(rule), [], None, file.decimal)
        if target.column.levels:
            recoder.levels(target.column.levels)
        else:
            recoder.numbers(target.column.range)
        doubts += [f"{problem.cause} {problem.remedy}" for problem in recoder.problems]
    if 0 < (share := seen.counts[seen.filled].sum() / len(file.table.lines)) < 0.5:
        notes.append(f"It is recorded in only {max(share, 0.01):.0%} of rows.")
    return _Entry(target, rule, doubts, notes, found=True)


def _unmatched(target: Target, file: File, spare: Sequence[Offered]) -> _Entry:
    if doubled := [name for name in target.names if code(name) in file.doubled]:
        doubt = f"Several columns are called {quoted(doubled[0])}: rename all but one, and draft again."
        return _Entry(target, {"from": doubled[0]}, [doubt], [], found=True)
    if target.role != "feature":
        doubts, rule = [f"No column was found for the {target.role}, which every site needs."], {"from": "?"}
    else:
        doubts, rule = ["No column was found. Confirm that it was never recorded, or give its name as `from`."], {}
    could = [quoted(each.name) for each in spare if _could_be(target, each)]
    notes = [f"By its values alone, it could be {listing(could, last='or')}."] if 0 < len(could) <= MOST_HINTS else []
    return _Entry(target, rule or {"absent": True}, doubts, notes, found=False)


def _could_be(target: Target, offered: Offered) -> bool:
    if target.role == "patient" or not (target.column.levels or target.column.range):
        return False
    proposal = propose(target, offered)
    if offered.guess.levels:
        return bool(target.column.levels) and proposal.fits
    return not proposal.doubts


def _overlap(entries: Sequence[_Entry]) -> str:
    features = [each for each in entries if each.target.role == "feature"]
    found, settled = sum(each.found for each in features), sum(not each.doubts for each in features)
    text = f"Overlap: {found:,} of the study's {counted(len(features), 'feature')} ({found / len(features):.0%})"
    text += f" found, of which {settled:,} settled and {found - settled:,} to decide."
    for each in entries:
        if each.target.role != "feature":
            state = "was not found" if not each.found else "is to decide" if each.doubts else "is settled"
            text += f" The {each.target.role} column {state}."
    return text
