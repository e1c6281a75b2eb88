"""Recodes one column in the study's terms. It applies missing, map, multiply and cuts, and then range or levels."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.codes import code, padded_code
from fedstudy.cores import cached_property
from fedstudy.data.cells import USUAL_GAPS, Cells, fitting, is_number, number_code, texts_of, zero_twins
from fedstudy.data.readers.files.layout import rows_named
from fedstudy.data.readers.numbers import DATE, DATE_FLAW, SHEET_ERROR, SHEET_FLAW, Flaw, is_clear, read_numbers
from fedstudy.data.records import Fault
from fedstudy.data.source import SourceColumn
from fedstudy.problems import Problem

GAP = -1
UNDECLARED = -2
_LARGEST = np.finfo(float).max

_UNCLEAR_ZEROS = Flaw(
    "a code that differs from another only in leading zeros or a last one, and is not listed as it is written,",
    "If they are different codes, keep their zeros in the file and list each as a level. If not, join them with `map`.",
)


@dataclass
class Recoder:
    """Works on a column's distinct spellings, and notes what is wrong with them in `problems`."""

    where: str
    cells: Cells
    lines: Ints
    rule: SourceColumn
    missing: Sequence[str]  # the source's codes for a gap
    decimal: str | None  # the source's `decimal` key
    usual_decimal: str | None  # the decimal mark that the file's columns show
    sites: Ints | None = None  # each row's site, if the file has several
    problems: list[Problem] = field(default_factory=list)

    def numbers(self, bounds: Sequence[float] | None) -> tuple[Floats, NDArray[np.int8]]:
        """Returns each row's number and its Fault."""
        values = self._numbers(bounds or [])
        low, high = bounds or (-_LARGEST, _LARGEST)
        outside = (values < low) | (values > high)
        return np.where(outside, np.nan, values) if outside.any() else values, outside * np.int8(Fault.OUT_OF_RANGE)

    def levels(self, levels: Sequence[str]) -> Ints:
        """Returns each row's place in `levels`, or GAP, or UNDECLARED."""
        if self.rule.cuts is not None:
            values = self._numbers(self.rule.cuts)
            cut = np.searchsorted(self.rule.cuts, values, side="left")
            return np.where(np.isnan(values), GAP, cut)
        places = {code(level): at for at, level in enumerate(levels)}
        if self.rule.multiply is None:
            cells, gaps = self._mapped(places)
        else:
            values = self._multiplied(self._by_spelling(), [])
            texts = texts_of([f"{value:.15g}" for value in values])
            cells, gaps = Cells(texts, np.ones(len(values), bool), self.cells.rows), np.isnan(values)
        found = np.full(len(gaps), UNDECLARED)
        own = np.asarray(pc.equal(cells.texts, self.cells.texts))  # neither mapped nor multiplied
        named = self._named(cells, levels, ~gaps, own)
        found[list(named)] = list(named.values())
        found[gaps] = GAP
        if (unknown := found == UNDECLARED).any():
            listed = self.cells.among({*places, *map(code, self.rule.map)}, self._comma)
            self.refuse(_UNCLEAR_ZEROS, unknown & own & self.cells.numeric & listed)
            self.refuse(SHEET_FLAW, unknown & fitting(cells.texts, SHEET_ERROR))
            # A spreadsheet makes a date of a level such as 1-2, and saves that as text in a CSV file.
            datelike = any(re.fullmatch(r"\d\d?[-/]\d\d?", code(key)) for key in (*levels, *self.rule.map))
            self.refuse(DATE_FLAW, unknown & (cells.stored | datelike) & fitting(cells.texts, DATE))
        return found[self.cells.rows]

    def names(self, by_label: bool = False) -> Cells:
        """Returns the column as written, with "" for its gaps. A name that `map` gives is no gap, even if it is NA."""
        cells, gaps = self._mapped({code(name) for name in self.rule.recoding.values()} - {""})
        self.refuse(SHEET_FLAW, ~gaps & fitting(cells.texts, SHEET_ERROR))
        texts = cells.texts
        if by_label and cells.labels:
            texts = texts_of([cells.labels.get(code(text), text).strip() for text in texts.to_pylist()])
        return Cells(pc.if_else(gaps, "", texts), cells.stored, cells.rows)

    @property
    def says_what_blank_means(self) -> bool:
        return self.rule.blank is not None or "" in (*self.missing, *self.rule.missing)

    def refuse(self, flaw: Flaw, spellings: Mask, start: str = "It has") -> None:
        if spellings.any():
            rows = rows_named(self.lines[spellings[self.cells.rows]])
            self.problems.append(Problem(self.where, f"{start} {flaw.kind} in {rows}.", flaw.remedy))

    def _numbers(self, edges: Sequence[float]) -> Floats:
        """Returns each row's number."""
        plain = None if self.rule.recoding else self.cells.plain
        if plain is None or not is_clear(plain, self.decimal, self.usual_decimal):
            return self._multiplied(self._by_spelling(), edges)[self.cells.rows]
        keys = [key for key in (*self.missing, *self.rule.missing) if is_number(key)]
        gaps = [float(number_code(key)) for key in keys if "," not in key or plain.mark == ","]
        values = np.where(np.isin(plain.values, gaps), np.nan, plain.values) if gaps else plain.values
        return self._multiplied(values, edges)

    def _by_spelling(self) -> Floats:
        cells, gaps = self._mapped(())
        values, flaws = read_numbers(cells, ~gaps, self.decimal, self.usual_decimal)
        for flaw, spellings in flaws.items():
            self.refuse(flaw, spellings, "It should hold numbers, but has")
        # A code written with a thousands mark, such as 9.999, is only known once it is read as a number.
        read = np.where(cells.stored, np.nan, values)
        for key, new in (*self.rule.map.items(), *((key, "") for key in (*self.missing, *self.rule.missing))):
            if is_number(key) and "," not in key:
                values[read == float(key)] = float(number_code(new)) if is_number(new) else np.nan
        return values

    def _multiplied(self, values: Floats, edges: Sequence[float]) -> Floats:
        if self.rule.multiply is not None:
            with np.errstate(over="ignore"):
                values = values * self.rule.multiply + 0.0
            # 1.1 x 100 is a hair above 110, and must not fall beyond a cut or bound there.
            for edge in edges:
                values[np.abs(values - edge) <= 1e-15 * abs(edge)] = edge
        return values

    def _mapped(self, declared: Collection[str]) -> tuple[Cells, Mask]:
        """Returns the spellings after `map`, and which of them are gaps."""
        cells = self.cells
        recoding, targets = list(self.rule.recoding), list(self.rule.recoding.values())
        listed = {code(key) for key in (*self.missing, *self.rule.missing)}
        usual = USUAL_GAPS - {*declared, *map(code, recoding)}
        gaps = cells.among(listed | usual, self._comma)
        gaps[list(cells.find_labelled({key for key in listed if not is_number(key)}))] = True

        changes = {at: targets[place] for at, place in self._named(cells, recoding, ~gaps, ~gaps).items()}
        if not changes:
            return cells, gaps
        changed = np.zeros(len(gaps), bool)
        changed[list(changes)] = True
        gaps[[at for at, new in changes.items() if code(new) in USUAL_GAPS - set(declared)]] = True
        texts = pc.replace_with_mask(cells.texts, changed, texts_of([changes[at].strip() for at in sorted(changes)]))
        # A code that the map gives is the study's, so the file's label for that code is not its label.
        given = {code(new) for new in changes.values()}
        labels = {key: label for key, label in cells.labels.items() if key not in given}
        return Cells(texts, cells.stored | changed, cells.rows, labels), gaps

    def _named(self, cells: Cells, names: Sequence[str], among: Mask, own: Mask) -> dict[int, int]:
        """Returns the place in `names` of each spelling that is one of them. `own` marks those that are unchanged.

        Leading zeros count only where they tell two of the names apart, or two values of one site.
        """
        places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            places.setdefault(code(name), []).append(place)
        named = {}
        for at, key in self._find(cells, places, among).items():
            fits = places[key]
            if len(fits) > 1 and own[at] and cells.stored[at]:  # a stored number has lost its zeros
                continue
            if len(fits) > 1 or (own[at] and at in self._twins):
                fits = [place for place in fits if padded_code(names[place]) == padded_code(cells.texts[at].as_py())]
            if fits:
                named[at] = fits[0]
        return named

    @cached_property
    def _twins(self) -> set[int]:
        return zero_twins(self.cells, self.sites)

    def _find(self, cells: Cells, codes: Collection[str], among: Mask) -> dict[int, str]:
        """Returns the spellings that `codes` name, by their stored value or by their value label."""
        by_value = {at: key for at, key in cells.find(codes, self._comma).items() if among[at]}
        by_label = {at: key for at, key in cells.find_labelled(codes).items() if among[at]}
        if all(by_value.get(at, key) == key for at, key in by_label.items()):
            return by_value | by_label
        # Codes 1 and 2 may be labelled "0" and "1". Then the reading that explains more values is meant.
        if len(by_value) == len(by_label):
            cause = "Its value labels are also its codes, in another order, so either could be meant."
            self.problems.append(Problem(self.where, cause, "Remove or reword the value labels."))
        return max(by_value, by_label, key=len)

    @property
    def _comma(self) -> bool:
        return (self.decimal or self.usual_decimal) == ","
