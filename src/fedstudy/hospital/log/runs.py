"""`site log --runs` and `--run`: what left in each run, in words with which an officer can answer a patient.

All of it comes from the audit log, so it stays true whatever is approved or installed later.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from fedstudy.federation.failure import FAULTS, REFUSALS
from fedstudy.federation.remote import Begin
from fedstudy.hospital.consent.approval import Approval, record_of, stored_study, terms_of
from fedstudy.hospital.log import audit
from fedstudy.problems import Problem, StudyError, counted, listing

_SHOWN = 8  # letters of a run's id
_REASONS: dict[str | None, str] = {code: cause for code, (cause, _) in (FAULTS | REFUSALS).items()}
# The hub's words for this are for when every attempt has failed.
_REASONS["stale-keys"] = "its masks were out of date, as they are after a restart."


@dataclass
class Run:
    """One run's entries. Summaries are asked for before a run has an id, and count as a run if none follows."""

    name: str
    approved: audit.Entry | None  # the approval that stood when it began
    entries: list[audit.Entry] = field(default_factory=list)

    @property
    def title(self) -> str:
        note = self.approved and self.approved.note
        return note.rpartition(": ")[0] if note else f"study {self.entries[0].study}"

    @property
    def state(self) -> str:
        if not any(entry.run for entry in self.entries):
            return "no training followed"
        return "complete" if any(entry.event == "ended" for entry in self.entries) else "not complete"


def logged_runs(kit: Path) -> list[Run]:
    approved, asking, runs = dict[str, audit.Entry](), dict[str, Run](), dict[str, Run]()
    for entry in audit.entries(kit):
        if entry is None:
            raise audit.broken(kit, "A line is not an entry, so what left cannot be told in full.")
        if (study := entry.study) and entry.event == "approved":
            approved[study] = entry
        elif study and entry.run and entry.event != "received":
            run = runs.setdefault(entry.run, Run(entry.run, approved.get(study)))
            run.entries += [*runs.pop(asking.pop(study).name).entries, entry] if study in asking else [entry]
        elif study and entry.event == "answered":
            if study not in asking or _begins_again(asking[study], entry):
                name = f"line-{entry.number}"
                asking[study] = runs[name] = Run(name, approved.get(study))
            asking[study].entries.append(entry)
    return [run for run in runs.values() if any(entry.release for entry in run.entries)]


def _begins_again(run: Run, entry: audit.Entry) -> bool:
    return entry.task == Begin.__name__ and any(earlier.variant == entry.variant for earlier in run.entries)


def _when(entry: audit.Entry) -> str:
    return f"{datetime.fromisoformat(entry.time).astimezone():%Y-%m-%d %H:%M %Z}"


def _short(run: Run) -> str:
    return run.name if run.name.startswith("line-") else run.name[:_SHOWN]


def listed_runs(kit: Path) -> Iterator[str]:
    runs = logged_runs(kit)
    for run in runs:
        left = counted(sum(bool(entry.release) for entry in run.entries), "reply", "replies")
        yield f'Run {_short(run)}  {_when(run.entries[0])}  "{run.title}": {run.state}, {left} sent.'
    yield "To see what left in one, add --run ID." if runs else "This site has taken part in no run."


def account(kit: Path, name: str) -> Iterator[str]:
    """Yields the lines that say what left in the run whose id is, or starts with, `name`."""
    runs = logged_runs(kit)
    found = [run for run in runs if run.name == name] or [run for run in runs if run.name.startswith(name)]
    if len(found) != 1:
        cause = "Several runs start so." if found else "The log holds no such run."
        raise StudyError(Problem(f"--run {name}", cause, "List them with --runs."))
    (run,) = found
    yield f"Run {run.name}: {run.state}"
    for heading, points in account_of(kit, run).items():
        yield from ("", heading)
        yield from (f"  - {point}" for point in points)


def account_of(kit: Path, run: Run) -> dict[str, list[str]]:
    terms = _terms(kit, run)
    sections = {"The study": _study(run, terms), "What was read": _read(run, terms), "What left": _left(run)}
    return {heading: list(points) for heading, points in sections.items()}


def _terms(kit: Path, run: Run) -> audit.Terms | None:
    if run.approved and run.approved.terms:
        return run.approved.terms
    # 0.1.0 logged none, but its approval may still be in the kit.
    with suppress(OSError, StudyError):
        approval = Approval.read(record_of(kit, run.entries[0].study or ""))
        return terms_of(approval, stored_study(kit, approval))
    return None


def _study(run: Run, terms: audit.Terms | None) -> Iterator[str]:
    first, last = run.entries[0], run.entries[-1]
    yield f"Name: {run.title}"
    yield f"Hash: {first.study}"
    if terms:
        yield f"Aim: {terms.aim or 'none is given'}"
        yield f"Hub: {terms.hub or 'not recorded'}"
        yield f"Sites: {listing(terms.sites, len(terms.sites))}"
        yield from (f"It ran {plugin}." for plugin in terms.plugins)
    if run.approved:
        yield f"Approved on {_when(run.approved)} by {run.approved.by}."
    yield f"It ran from {_when(first)} to {_when(last)}, under fedstudy {first.version}."


def _read(run: Run, terms: audit.Terms | None) -> Iterator[str]:
    if terms is None:
        yield "The log does not say, and the approval is no longer in the kit."
        return
    yield from terms.source or [f"File: {terms.file}"]
    for patients in dict.fromkeys(entry.patients for entry in run.entries if entry.patients):
        yield f"The records of {counted(patients, 'patient')}."
    for held in dict.fromkeys(entry.held_back for entry in run.entries if entry.held_back):
        yield f"Held back in secret, so that this run cannot be compared with an earlier one: {held}."
    yield f"Columns: {listing(terms.columns, len(terms.columns))}{', with each image' * terms.images}."
    if terms.opt_outs:
        yield f"The patients who were then listed in {terms.opt_outs} were left out."
    yield from dict.fromkeys(entry.opt_outs for entry in run.entries if entry.opt_outs)


def _left(run: Run) -> Iterator[str]:
    kinds: dict[tuple[str, bool, str | None], list[audit.Entry]] = {}
    for entry in (entry for entry in run.entries if entry.release):
        kinds.setdefault((entry.leaves or str(entry.task), bool(entry.masked), entry.seen), []).append(entry)
    for (leaves, masked, seen), entries in kinds.items():
        arms = list(dict.fromkeys(entry.arm for entry in entries if entry.arm))
        what = leaves[0].upper() + leaves[1:].rstrip(".") + (f" (for {listing(arms, len(arms))})" if arms else "")
        often = counted(len(entries), "reply", "replies")
        yield f"{what}. {often}, {'masked' if masked else 'not masked'}. Seen by {seen}."
    if any(entry.release == "sum" for entry in run.entries):
        yield "What the hub made of the totals, such as a shared model, went to the other sites and into the results."
    yield "Nothing else about patients left: no row, patient id or image."
    for note, count in Counter(one.note for one in run.entries if one.event in ("refused", "failed")).items():
        yield f"The site gave no reply to {counted(count, 'request')}: {_REASONS.get(note, note)}"
