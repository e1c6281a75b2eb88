"""A REDCap export as one row for each record, with gaps for the checkboxes of forms that were never filled in."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Ints, Mask
from fedstudy.codes import code
from fedstudy.data.cells import Cells
from fedstudy.data.readers.files.layout import Table, Wanted, rows_named
from fedstudy.problems import Problem, StudyError, listing

AT = "@"  # joins a field to its event or instance: sbp@baseline, sbp@first

_EVENT, _FORM, _INSTANCE = "redcap_event_name", "redcap_repeat_instrument", "redcap_repeat_instance"
GROUP, _ID = "redcap_data_access_group", "record_id"
_BOX = re.compile(r"(.+?)___.+")
_EMPTY = r"(?i)|na"  # R writes NA
_UNSET = r"(?i)|na|0(\.0*)?|unchecked|incomplete"  # of a checkbox, or of a form's status
_OUTSET = re.compile(r"baseline|screen|enrol|randomi|admission|intake")


def is_export(header: Sequence[str]) -> bool:
    names = _raw_names(header)
    boxes = any(map(_BOX.fullmatch, names)) and any(name.endswith("_complete") for name in names)
    return boxes or not {_EVENT, _INSTANCE, GROUP}.isdisjoint(names)


def bookkeeping(header: Sequence[str]) -> set[int]:
    """Returns the places of REDCap's own columns, and of the record's id."""
    if not is_export(header):
        return set()
    own = re.compile(rf"{_ID}|redcap_.*|.*_(complete|timestamp)")
    places = {at for at, name in enumerate(_raw_names(header)) if own.fullmatch(name)}
    return places | {_id_place(header)} if _has_visits(header) else places


def companions(header: Sequence[str], names: Collection[str]) -> set[int]:
    """Returns the places of the other columns that are needed to read those with these names."""
    if not is_export(header):
        return set()
    fields, raw = {name.partition(AT)[0] for name in names}, _raw_names(header)
    places = {at for at, name in enumerate(header) if code(name) in fields}
    for form in _forms(raw).values():
        if any(at in places and _BOX.fullmatch(raw[at]) for at in form):
            places |= set(form)
    return bookkeeping(header) | places


def as_records(table: Table, wanted: Wanted) -> Table:
    if not is_export(table.header):
        return table
    table = replace(table, columns=table.columns | dict(_unasked_boxes(table)), from_redcap=True)
    if len(table.lines) and _has_visits(table.header):
        if table.problems:  # a row of totals would pass for one more event
            raise StudyError(*table.problems)
        table = _joined(table, wanted)
    return replace(table, columns={at: table.columns[at] for at in wanted.own_places(table.header)})


def choice_of_event(file: str, field: str, names: Sequence[str], how: str) -> Problem:
    cause = "REDCap has it at several events or instances of a record."
    choices = listing([f'"{name}"' for name in names], last="or")
    return Problem(f'{file}, column "{field}"', cause, f"Choose one with {how}: {choices}.")


def _raw_names(header: Sequence[str]) -> list[str]:
    """Returns REDCap's own names, even from an export of labels such as "Complete?" or "Drugs (choice=Aspirin)"."""
    names = ["_".join(name.casefold().split()) for name in header]
    if "complete?" not in names:
        return names
    own = {name.removeprefix("redcap_"): name for name in (_EVENT, _FORM, _INSTANCE, GROUP)}
    return [own.get(name) or re.sub(r"^complete\?.*", "_complete", name).replace("(choice=", "___") for name in names]


def _has_visits(header: Sequence[str]) -> bool:
    return not {_EVENT, _INSTANCE}.isdisjoint(_raw_names(header))


def _id_place(header: Sequence[str]) -> int:
    """Finds the record's id: the first field, if it was renamed, after any row numbers from R or pandas."""
    names = _raw_names(header)
    fields = (at for at, name in enumerate(names) if name and not name.startswith(("redcap_", "unnamed:")))
    return names.index(_ID) if _ID in names else next(fields, 0)


def _forms(names: Sequence[str]) -> dict[int, list[int]]:
    """Returns the places of each form's fields, by that of its status, which follows them unless it was moved."""
    forms: dict[int, list[int]] = {at: [] for at, name in enumerate(names) if name.endswith("_complete")}
    for at, name in enumerate(names):
        statuses = [status for status in forms if status >= at]
        if box := _BOX.fullmatch(name):
            statuses = [status for status in forms if names[status].startswith(f"{box[1]}_")] + statuses
            statuses += list(forms)[-1:]
        if statuses:
            forms[statuses[0]].append(at)
    return forms


def _unasked_boxes(table: Table) -> Iterator[tuple[int, Cells]]:
    """Yields the checkboxes with gaps for forms that nobody opened, for which REDCap writes 0."""
    own, raw = bookkeeping(table.header), _raw_names(table.header)
    for status, form in _forms(raw).items():
        groups: dict[str, list[int]] = {}
        for at in (at for at in form if at in table.columns and at not in own):
            box = _BOX.fullmatch(raw[at])
            groups.setdefault(box[1] if box else "", []).append(at)
        fields, marked = groups.pop("", []), ~table.columns[status].rows_fitting(_UNSET)
        ticks = {
            name: np.any([~table.columns[at].rows_fitting(_UNSET) for at in boxes], axis=0)
            for name, boxes in groups.items()
        }
        for name, boxes in groups.items():
            asked = marked | ticks[name]
            # Where staff leave filled forms as Incomplete, only the form's other answers show that it was opened.
            if 2 * (marked & ticks[name]).sum() < ticks[name].sum():
                answers = [~table.columns[at].rows_fitting(_EMPTY) for at in fields]
                asked = np.any([asked, *answers, *ticks.values()], axis=0)
            for at in boxes:
                yield at, table.columns[at].take(np.where(asked, np.arange(len(asked)), -1))


@dataclass(frozen=True)
class _Visits:
    """The record, event, form and instance that each row of an export belongs to."""

    records: Ints  # counted in the file's order
    firsts: Ints  # each record's first row
    events: Ints
    event_names: list[str]  # without the arm, since a record follows one
    kinds: Ints  # equal for rows of one event and form
    instances: Ints  # 0 where nothing repeats

    @classmethod
    def of(cls, table: Table) -> "_Visits":
        raw = _raw_names(table.header)

        def texts(name: str, drop: str = "^na$") -> tuple[list[str], Ints]:
            if name not in raw:
                return [""], np.zeros(len(table.lines), np.int64)
            cells = table.columns[raw.index(name)]
            plain = [re.sub(drop, "", text.casefold()) for text in cells.texts.to_pylist()]
            distinct, places = np.unique(np.array(plain, dtype=str), return_inverse=True)
            return distinct.tolist(), places[cells.rows]

        (spelt, ids), (numbers, instances) = texts(raw[_id_place(table.header)], "^$"), texts(_INSTANCE)
        visits = np.column_stack([ids, texts(_EVENT)[1], texts(_FORM)[1], instances])
        _, visit, counts = np.unique(visits, axis=0, return_inverse=True, return_counts=True)
        if (unclear := (counts[visit] > 1) | ((ids == 0) & (spelt[0] == ""))).any():
            rows = rows_named(table.lines[unclear])
            cause = f"It is a REDCap export, but a record's id or event is lacking or comes twice, in {rows}."
            remedy = "Keep the id as the first column, and each project in its own file."
            raise StudyError(Problem(table.name, cause, remedy))
        _, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
        names, events = texts(_EVENT, r"_arm_\d+[a-z]?$| \(arm \d+: .*\)$")
        kinds = events * len(events) + texts(_FORM)[1]
        counted = np.array([int(float(number or 0)) for number in numbers])[instances]
        return cls(np.argsort(np.argsort(firsts))[places], np.sort(firsts), events, names, kinds, counted)

    def row_of_each(self, rows: Mask, last: bool = False) -> Ints:
        """Returns the row of each record's first or last instance among `rows`, or -1."""
        among = np.flatnonzero(rows)
        among = among[np.argsort(self.instances[among] * (-1 if last else 1), kind="stable")]
        records, first = np.unique(self.records[among], return_index=True)
        chosen = np.full(len(self.firsts), -1)
        chosen[records] = among[first]
        return chosen

    def readings(self, filled: Mask) -> dict[str, tuple[Ints, bool]]:
        """Returns each way to read a field, by its name's ending: each record's row, and if that is after baseline."""
        found, opening = {}, np.bincount(self.events[self.firsts]).argmax()
        for event in dict.fromkeys(self.events[filled].tolist()):
            rows, name = filled & (self.events == event), self.event_names[event]
            ending, later = AT + name if name else "", bool(event != opening and not _OUTSET.search(name))
            if np.bincount(self.records[rows]).max() > 1:
                found[f"{ending}{AT}first"] = self.row_of_each(rows), later
                found[f"{ending}{AT}last"] = self.row_of_each(rows, last=True), True
            else:
                found[ending] = self.row_of_each(rows), later
        return found


def _joined(table: Table, wanted: Wanted) -> Table:
    """Joins each record's rows. A field that was recorded more than once gets a column for each event or instance."""
    visits, own = _Visits.of(table), bookkeeping(table.header)
    asked = {name for name in wanted.names if AT in name} - set(map(code, table.header))
    fields = {*wanted.own_places(table.header)}
    fields |= {at for at in table.columns if any(name.startswith(code(table.header[at]) + AT) for name in asked)}
    readings, shared, varies = {}, np.ones(len(table.lines), bool), False
    for at in sorted(fields):
        cells = table.columns[at]
        filled = ~cells.rows_fitting(_EMPTY)
        same = filled.all() and (cells.rows == cells.rows[visits.firsts][visits.records]).all()
        readings[at] = {"": (visits.firsts, False)} if same or not filled.any() else visits.readings(filled)
        if at not in own and filled.any():
            varies |= "" not in readings[at]
            shared &= np.isin(visits.kinds, visits.kinds[filled])
    # If all fields are recorded together at several visits, those visits are the study's rows.
    if varies and not asked and np.bincount(visits.records[shared]).max(initial=0) > 1:
        return table

    header, columns, later, problems = list(table.header), {}, set(), []
    for at, ways in readings.items():
        name, once = table.header[at], len(ways) == 1 or at in own
        if once:
            rows, is_later = next(iter(ways.values()))
            columns[at] = table.columns[at].take(rows)
            later |= {code(name)} if is_later else set()
        elif code(name) in wanted.names and not wanted.everything:
            problems.append(choice_of_event(table.name, name, [name + ending for ending in ways], "`from`"))
        else:
            header[at] = ""
            columns[at] = table.columns[at].take(np.full(len(visits.firsts), -1))
        # A site where nobody had a second instance still has a first and a last.
        every = {ending + end: way for ending, way in ways.items() for end in (f"{AT}first", f"{AT}last")} | ways
        for ending, (rows, is_later) in every.items():
            if ending and (code(name + ending) in asked or (ending in ways and not once)):
                columns[len(header)] = table.columns[at].take(rows)
                header.append(name + ending)
                later |= {code(name + ending)} if is_later else set()
    if problems:
        raise StudyError(*problems)
    ids = table.columns[_id_place(table.header)].take(visits.firsts)
    return replace(table, header=header, columns=columns, lines=table.lines[visits.firsts], ids=ids, later=later)
