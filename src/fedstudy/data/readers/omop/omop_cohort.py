"""Makes a study's table from a CDM: a row for each person with the index event."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints
from fedstudy.codes import code
from fedstudy.data.cells import Cells
from fedstudy.data.cohort.mismatch import STRAY_PATIENTS, STRAY_SHARE
from fedstudy.data.history_keys import OBSERVED, Event, Omop, OmopColumn, sex_levels
from fedstudy.data.readers.dates import clock_of, days_of
from fedstudy.data.readers.files.layout import Table
from fedstudy.data.readers.numbers import decimal_mark
from fedstudy.data.readers.omop.cdm import Cdm, whole_numbers
from fedstudy.data.readers.recode import Recoder
from fedstudy.data.readers.windows import Dated, before, chosen, converted, has_any, midway, pairs_between
from fedstudy.data.schema import Column, Schema
from fedstudy.data.source import Source, SourceColumn
from fedstudy.problems import Problem, StudyError, counted, listing

NAME = "The OMOP cohort"

# By domain: the table and its date. Versions 5.3 and 5.4 name these alike.
_TABLES = {
    "condition": ("condition_occurrence", "condition_start_date"),
    "drug": ("drug_exposure", "drug_exposure_start_date"),
    "procedure": ("procedure_occurrence", "procedure_date"),
    "measurement": ("measurement", "measurement_date"),
    "observation": ("observation", "observation_date"),
    "device": ("device_exposure", "device_exposure_start_date"),
    "visit": ("visit_occurrence", "visit_start_date"),
    "death": ("death", "death_date"),
}
_PERSON = "person_id"
_BIRTH = "year_of_birth", "month_of_birth", "day_of_birth"
_PERIOD = "observation_period_start_date", "observation_period_end_date"
_OF_PERSON = "person_source_value", "care_site_id", "location_id"  # these may be the patient's id, or the site


@dataclass
class OmopCohort:
    cdm: Cdm
    schema: Schema
    omop: Omop
    source: Source
    remarks: list[str] = field(default_factory=list)

    def table(self, origins: Collection[str], labelled: bool) -> Table:
        """Returns the columns of these names. A cell is empty where the CDM cannot tell its value."""
        people, ids, index = self._people([name for name in _OF_PERSON if name in map(code, origins)])
        start, end = self._observation(ids, index) if self.omop.observation_periods else (-np.inf, np.inf)
        declared = {name: column for name, column in self.schema.read_columns.items() if name in origins}
        made: dict[str, NDArray[Any]] = {str(self.schema.patient): ids, OBSERVED: index.days - start}
        if (name := self.omop.age) in declared:
            made[name] = self._ages(people, index)
        if (name := self.omop.sex) in declared:
            levels = sex_levels(declared[name].levels)
            made[name] = np.array([levels.get(one, "") for one in _ids(people, "gender_concept_id").tolist()])
        observed = made[OBSERVED] >= (self.omop.observed or 0)
        for name in (name for name in self.omop.columns if name in declared):
            values = self._column(name, declared[name], ids, index)
            if self.omop.columns[name].take == "any":
                values = _named(np.where((values > 0) | observed, values, np.nan), declared[name].levels)
            made[name] = values
        if labelled:
            made |= self._outcome(ids, index, end - index.days)
        cells = {name: Cells.from_series(pd.Series(values)) for name, values in made.items()}
        cells |= {name: people.find(name) for name in _OF_PERSON if name in people.header}
        return Table(NAME, list(cells), dict(enumerate(cells.values())), np.arange(1, len(ids) + 1))

    def _people(self, more: list[str]) -> tuple[Table, Ints, Dated]:
        """Returns the rows of `person` that have the index event, their ids in order, and their index dates."""
        rows, days = self._events("index", self.omop.index, None)
        firsts = pd.Series(days).groupby(_ids(rows, _PERSON)).min()
        among = {_PERSON: firsts.index.to_numpy(np.int64)}
        people = self.cdm.read("person", ["gender_concept_id", _BIRTH[0], *more], among, _BIRTH[1:])
        ids, order = np.unique(_ids(people, _PERSON), return_index=True)
        if not len(ids):
            raise StudyError(Problem(NAME, "Nobody has the index event.", "Check the concepts of data.omop.index."))
        if len(ids) < len(people.lines):
            raise StudyError(Problem(people.name, "A person_id has several rows.", "Keep one for each person."))
        if strays := len(firsts) - len(ids):
            self.remarks.append(f"OMOP: passed over {counted(strays, 'id')} with the index event and no row in person.")
        columns = {at: cells.take(order) for at, cells in people.columns.items()}
        index = Dated(np.arange(len(ids)), np.asarray(firsts[ids], np.float64), np.full(len(ids), np.nan))
        return Table(people.name, people.header, columns, people.lines[order]), ids, index

    def _observation(self, ids: Ints, index: Dated) -> tuple[Floats, Floats]:
        """Returns the ends of the observation around each index date, or NaN. Periods that touch count as one."""
        rows = self.cdm.read("observation_period", _PERIOD, {_PERSON: ids})
        person, (start, end) = np.searchsorted(ids, _ids(rows, _PERSON)), self._days(rows, *_PERIOD)
        periods = pd.DataFrame({"person": person, "start": start, "end": end}).sort_values(["person", "start", "end"])
        reached = periods.groupby("person")["end"].cummax().groupby(periods["person"]).shift()
        spells = periods.groupby((~(periods["start"] <= reached + 1)).cumsum())
        whole = spells.agg({"person": "first", "start": "min", "end": "max"})
        day = index.days[whole["person"].to_numpy(np.int64)]
        around = whole[(whole["start"] <= day) & (day <= whole["end"])].set_index("person").reindex(index.patients)
        return around["start"].to_numpy(np.float64), around["end"].to_numpy(np.float64)

    def _ages(self, people: Table, index: Dated) -> Floats:
        """Returns completed years. An unknown month or day of birth is taken to be in the middle."""
        year, month, day = (_ids(people, name) for name in _BIRTH)
        birthday = np.where(month > 0, month * 100 + np.where(day > 0, day, 15), 701)
        dates = pd.DatetimeIndex(index.days.astype("datetime64[D]"))
        years = dates.year.to_numpy() - year
        early = (dates.month.to_numpy() * 100 + dates.day.to_numpy() < birthday) & (years != 0)
        return np.where(year > 0, years - early, np.nan)

    def _column(self, name: str, declared: Column, ids: Ints, index: Dated) -> Floats:
        asked = self.omop.columns[name]
        rows, days = self._events(f"columns.{name}", asked, ids)
        stamp = f"{asked.domain}_datetime"
        clock = clock_of(self._recoder(rows, stamp))[0] if stamp in rows.header else days * np.nan
        events = Dated(np.searchsorted(ids, _ids(rows, _PERSON)), days, clock)
        window = before(index, events, self.omop.look_back_of(asked), asked.same_day)
        if asked.take == "any":
            return has_any(window, len(ids)).astype(np.float64)
        values = self._values(name, rows, asked, np.isin(np.arange(len(days)), window.rows))
        low, high = declared.range or (-np.inf, np.inf)
        plausible = np.where((values < low) | (values > high), np.nan, values)
        best = midway(*chosen(window, events, plausible, asked.take, len(ids)))
        # A person with no plausible value keeps another, so that it is counted and another unit is noticed.
        return np.where(np.isnan(best), chosen(window, events, values, "highest", len(ids))[0], best)

    def _values(self, name: str, rows: Table, asked: OmopColumn, used: NDArray[np.bool_]) -> Floats:
        """Returns the values of the `used` rows in the study's unit."""
        values, within = np.full(len(used), np.nan), rows.without(~used)
        recoder = self._recoder(within, "value_as_number")
        recoder.usual_decimal = self.source.decimal or decimal_mark(within, [recoder.cells])
        values[used] = recoder.numbers(None)[0]
        if recoder.problems:
            raise StudyError(*recoder.problems)
        units = _ids(rows, "unit_concept_id")
        places, distinct = pd.factorize(units)
        factors = np.array([asked.units.get(str(unit), np.nan) for unit in distinct.tolist()], dtype=np.float64)[places]
        if (unknown := np.isnan(factors) & ~np.isnan(values)).any():
            cause = f"It has values in the units {listing(np.unique(units[unknown]).tolist())}, which `units` lacks."
            if unknown.sum() > max(STRAY_PATIENTS, STRAY_SHARE * (~np.isnan(values)).sum()):
                raise StudyError(Problem(f"data.omop.columns.{name}", cause, "Ask for their factors to be added."))
            self.remarks.append(f"OMOP, {name}: {cause} Passed over: {counted(int(unknown.sum()), 'value')}.")
        return converted(values, factors)

    def _outcome(self, ids: Ints, index: Dated, observed: Floats) -> dict[str, NDArray[Any]]:
        """Returns the label, and any time. `observed` is the days from the index date to the end of observation."""
        within, strata = self.omop.outcome.within, self.schema.named_strata
        event = self._days_to("outcome", self.omop.outcome, ids, index, 1)
        death = self._days_to("death", Event(domain="death"), ids, index, -50_000)
        end = np.minimum(np.minimum(observed, within), death)
        happened, died = event <= end, death <= end
        if self.schema.ends:
            # With a third status, death competes with the event. Otherwise it censors.
            status = np.where(happened, len(strata) - 1, died * (len(strata) > 2))
            known, more = death > 0, {self.schema.ends[0]: np.where(death > 0, np.minimum(event, end), np.nan)}
        else:
            # Someone who was lost before the window closed may have had the event elsewhere.
            status, known, more = happened * 1, (happened | died | (end == within)) & (death > 0), {}
            if lost := int((~known & (death > 0) & ~np.isnan(observed)).sum()):
                left = f"{counted(lost, 'person', 'people')} left observation before day {within:,} without the event"
                self.remarks.append(f"OMOP: {left}, and so have no outcome. A study of survival would keep them.")
        return {self.schema.label: _named(np.where(known & ~np.isnan(end), status, np.nan), strata), **more}

    def _days_to(self, key: str, asked: Event, ids: Ints, index: Dated, first: int) -> Floats:
        """Returns the days to each person's first such event from day `first` of the window on, or infinity."""
        rows, days = self._events(key, asked, ids)
        events = Dated(np.searchsorted(ids, _ids(rows, _PERSON)), days, days * np.nan)
        window = pairs_between(index, events, first, self.omop.outcome.within)
        return np.nan_to_num(chosen(window, events, days, "lowest", len(ids))[0] - index.days, nan=np.inf)

    def _events(self, key: str, asked: Event, ids: Ints | None) -> tuple[Table, Floats]:
        (table, date), among = _TABLES[asked.domain], {}
        if asked.concepts:
            among[f"{asked.domain}_concept_id"] = self._concepts(key, asked)
        if ids is not None:
            among[_PERSON] = ids
        valued = isinstance(asked, OmopColumn) and asked.take != "any"
        columns, optional = ["value_as_number", "unit_concept_id"] * valued, [f"{asked.domain}_datetime"] * valued
        rows = self.cdm.read(table, [_PERSON, date, *columns], among, optional)
        if asked.concepts and not len(rows.lines):
            self.remarks.append(f"OMOP, {key}: nobody in the cohort has such a record at any time.")
        return rows, self._days(rows, date)[0]

    def _concepts(self, key: str, asked: Event) -> Ints:
        named = np.unique([*asked.concepts, *asked.without]).astype(np.int64)
        if problems := list(self._concept_problems(key, asked, named)):
            raise StudyError(*problems)
        above = below = named
        if asked.descendants:
            pairs = self.cdm.read("concept_ancestor", ["descendant_concept_id"], {"ancestor_concept_id": named})
            above, below = _ids(pairs, "ancestor_concept_id"), _ids(pairs, "descendant_concept_id")
            if lacking := np.setdiff1d(named, above).tolist():
                self.remarks.append(f"OMOP, {key}: concept_ancestor lacks {listing(lacking)}, so no descendant counts.")
        wanted, unwanted = ([*own, *below[np.isin(above, own)]] for own in (asked.concepts, asked.without))
        return np.setdiff1d(np.array(wanted, np.int64), np.array(unwanted, np.int64))

    def _concept_problems(self, key: str, asked: Event, named: Ints) -> Iterator[Problem]:
        """A concept of another table, or a source code such as ICD's, would match no record and look like "no"."""
        found = self.cdm.read("concept", ["domain_id", "standard_concept"], {"concept_id": named})
        ids, where = _ids(found, "concept_id"), f"data.omop.{key}"
        if lacking := np.setdiff1d(named, ids).tolist():
            self.remarks.append(f"OMOP, {key}: this vocabulary has no concept {listing(lacking)}.")
        if others := ids[~found.find("standard_concept").rows_fitting("[SC]")].tolist():
            yield Problem(where, f"These concepts are not standard: {listing(others)}.", "Give those that they map to.")
        elsewhere = "|".join(domain for domain in _TABLES if domain != asked.domain)
        if others := ids[found.find("domain_id").rows_fitting(f"(?i){elsewhere}")].tolist():
            yield Problem(where, f"These concepts are of another domain: {listing(others)}.", "Mend `domain`.")

    def _days(self, rows: Table, *names: str) -> list[Floats]:
        if not len(rows.lines):
            return [np.zeros(0) for _ in names]
        recoders = [self._recoder(rows, name) for name in names]
        found = days_of(recoders, self.source.date_order)
        problems = [problem for one in recoders for problem in one.problems]
        undated = (one.where for one, days in zip(recoders, found, strict=True) if np.isnan(days).any())
        if problems := problems or [Problem(where, "A row has no date.", "Fill it in.") for where in undated]:
            raise StudyError(*problems)
        return found

    def _recoder(self, rows: Table, name: str) -> Recoder:
        where, source = f"{rows.name}, {name} (of the rows that the study needs)", self.source
        return Recoder(where, rows.find(name), rows.lines, SourceColumn(), source.missing, source.decimal, None)


def _ids(rows: Table, name: str) -> Ints:
    return whole_numbers(rows.find(name), f"{rows.name}, {name}")


def _named(places: Floats, levels: list[str]) -> NDArray[Any]:
    """Returns the levels at these places, with "" for NaN. A number stays as it is."""
    return np.array([*levels, ""])[np.nan_to_num(places, nan=-1).astype(int)] if levels else places
