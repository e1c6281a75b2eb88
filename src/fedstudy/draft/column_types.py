"""What a column is, judged from its values at every site: a number, a category, or no feature at all."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask
from fedstudy.codes import code, padded_code
from fedstudy.cores import cached_property
from fedstudy.data.cells import USUAL_GAPS, Cells, fitting, is_number, number_code, texts_of, zero_twins
from fedstudy.data.readers.blanks import NO_FOR_YES, blank_may_mean_no
from fedstudy.data.readers.numbers import DATE, SHEET_ERROR, Flaw, read_numbers
from fedstudy.draft import names, numerals
from fedstudy.problems import counted, listing

MOST_LEVELS = 50
FEW = 12  # distinct values; more than this must be well filled to count as levels

IDENTIFIER = "it looks like an identifier or a row number"
MANY_CODES = "it looks like codes, and has too many for a category; group them with `map`"
NOT_GIVEN = "not given"
DATES = "it holds dates or times; derive a number from them, such as an age"
FREE_TEXT = "it looks like free text or an identifier"

_PADDED = r"0\d{2,}\.?\d*"  # 01 is only how some people type 1
_CODED = rf"{_PADDED}|\d{{3}}\.\d0"  # 250.10 is not the diagnosis 250.1
_GAP_CODES = {"?", "??", "???", "missing", "#missing", "notrecorded", "notavailable"}
# Among words, these can be an answer.
_GAP_CODES_OF_NUMBERS = {"-", "--", "---", "–", "—", "unknown", "unk", "notknown", "notdone", "n.d.", "k.a."}
_GAP_LABEL = re.compile(
    r"(?i)missing|unknown|refus|declin|don.?t know|\bn/a\b|\bnot (known|done|recorded|applic|asked)"
)
_SENTINELS = (
    *(-9999, -999, -888, -777, -99, -98, -88, -77, -9, -8, -7, -1),
    *(9, 77, 88, 98, 99, 777, 888, 997, 998, 999, 7777, 8888, 9997, 9998, 9999, 99999, 99.9, 999.9),
)

# The second of each pair is the one that a study looks for.
_PAIRS = (
    "no yes, n y, false true, f t, negative positive, neg pos, - +, control case, benign malignant, b m, "
    "alive dead, alive died, alive deceased, survived died, absent present, normal abnormal, "
    "healthy diseased, nein ja, non oui"
)
PAIRS = [pair.split() for pair in _PAIRS.split(",")]


@dataclass(frozen=True)
class Seen:
    """A column in one file."""

    cells: Cells
    decimal: str | None  # the file's mark
    sites: Ints | None = None  # each row's site, if the file has several

    @cached_property
    def counts(self) -> Ints:
        """The number of rows that have each spelling."""
        return np.bincount(self.cells.rows, minlength=len(self.cells.texts))

    @cached_property
    def filled(self) -> Mask:
        """Spellings that are no gap, even in a category."""
        return ~self.cells.among((USUAL_GAPS - {"none"}) | _GAP_CODES)

    @cached_property
    def measured(self) -> Mask:
        """Spellings that are no gap in a number column."""
        return ~self.cells.among(USUAL_GAPS | _GAP_CODES | _GAP_CODES_OF_NUMBERS)

    @property
    def says_none(self) -> bool:
        """Whether it has "none", which is a gap among numbers but may have meant zero."""
        return bool(self.cells.among({"none"}).any())

    @cached_property
    def twins(self) -> list[str]:
        """Spellings that differ only in leading zeros from another at the same site."""
        return sorted(self.cells.texts[at].as_py() for at in zero_twins(self.cells, self.sites))

    @cached_property
    def numbers(self) -> tuple[Floats, dict[Flaw, Mask]]:
        return read_numbers(self.cells, self.measured, None, self.decimal)

    @property
    def recorded(self) -> Floats:
        """The number in each row that has one."""
        values: Floats = self.numbers[0][self.cells.rows]
        return values[~np.isnan(values)]


@dataclass(frozen=True)
class Guess:
    """How a column is drafted, or why it is left out."""

    name: str
    levels: list[str] = field(default_factory=list)  # none for a number
    missing: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # sentences about what the user should look at
    left_out: str | None = None  # the reason
    map: dict[str, str] = field(default_factory=dict)  # from the file's codes to the levels
    no: str | None = None  # the level that a blank may mean, if the user has to be asked
    blank: str | None = None  # the level that blanks are given without asking
    range: list[float] | None = None


def with_labels(cells: Cells) -> Cells:
    """Replaces SPSS and Stata codes by their labels, if each has a label that tells it from the rest."""
    labels = [code(label) for label in cells.labels.values()]
    if not labels or len(set(labels)) < len(labels) or len(cells.texts) > len(labels) + 1:
        return cells
    texts = [cells.labels.get(code(text)) if text else "" for text in cells.texts.to_pylist()]
    if any(is_number(label) or not label for label in labels) or None in texts:
        return cells
    return Cells(texts_of([str(text).strip() for text in texts]), np.zeros(len(texts), bool), cells.rows)


def guess_column(name: str, files: Sequence[Seen]) -> Guess:
    filled = sum(int(seen.counts[seen.filled].sum()) for seen in files)
    distinct = max(int(seen.filled.sum()) for seen in files)
    if not filled:
        return Guess(name, left_out="it is empty")
    if names.is_personal(name):
        return Guess(name, left_out="its name suggests that it identifies a person")
    if names.is_id(name) and (distinct > FEW or 3 * distinct > filled or (names.patient_rank(name) and distinct > 2)):
        return Guess(name, left_out=IDENTIFIER)
    has_words = any((seen.filled & ~seen.cells.numeric).any() for seen in files)
    if (has_words and _share(files, DATE) > 0.5) or (distinct > FEW and names.is_date(name)):
        return Guess(name, left_out=DATES)
    if any(seen.twins for seen in files) and _share(files, _CODED if distinct <= MOST_LEVELS else _PADDED) > 0.01:
        return _guess_codes(name, files, filled)
    if not is_numeric(files):
        return _guess_category(name, files, filled, distinct)
    if distinct > 6 and (names.is_code(name) or names.is_id(name)):
        return _guess_codes(name, files, filled)
    return _guess_number(name, files)


def is_numeric(files: Sequence[Seen]) -> bool:
    """Says whether the column is mostly numbers, unlike stages 1, 2, 3a and 3b."""
    measured = sum(int(seen.counts[seen.measured].sum()) for seen in files)
    numbers = sum(len(seen.recorded) for seen in files)
    varied = max(int((~np.isnan(seen.numbers[0])).sum()) for seen in files) > FEW
    return numbers > 0 and numbers >= (0.5 if varied else 0.8) * measured


def count_levels(files: Sequence[Seen], measured: bool, zeros: bool = True) -> dict[str, int]:
    """Counts the rows of each level, under its commonest spelling, in an order that owes nothing to the rows'.

    With `zeros`, 042 and 0042 are two levels if one site has both.
    """
    spellings: dict[str, Counter[str]] = {}
    twins = {code(text) for seen in files for text in seen.twins if zeros and re.match(_CODED, text)}
    for seen in files:
        for at, text in seen.cells.spellings(seen.measured if measured else seen.filled).items():
            plain = number_code(text) if is_number(text) else " ".join(text.split())
            plain = padded_code(text) if code(text) in twins else plain
            spellings.setdefault(padded_code(plain), Counter())[plain] += int(seen.counts[at])
    order = next((pair for pair in PAIRS if set(pair) == set(spellings)), None) or sorted(spellings, key=_natural)
    return {max(sorted(spellings[key]), key=spellings[key].__getitem__): spellings[key].total() for key in order}


def joined_zeros(guess: Guess, seen: Seen) -> dict[str, str]:
    """Returns the `map` that says that 01 is 1, where a site has both and the draft has one level."""
    targets = guess.map or {level: level for level in guess.levels}
    by_code, exact = {code(key): level for key, level in targets.items()}, set(map(padded_code, targets))
    unlisted = [text for text in seen.twins if padded_code(text) not in exact] if targets else []
    return {padded_code(text): by_code[code(text)] for text in unlisted if code(text) in by_code}


def gap_codes(files: Sequence[Seen], measured: bool) -> list[str]:
    """Returns the spellings of a gap that the study file has to list."""
    codes = _GAP_CODES | _GAP_CODES_OF_NUMBERS if measured else _GAP_CODES
    found = sorted(text for seen in files for text in seen.cells.spellings(seen.cells.among(codes)).values())
    return list({code(text): text for text in found}.values())


def _natural(key: str) -> tuple[int, float, list[str]]:
    """Sorts numbers by size and then words, with stage 2 before stage 10."""
    return (0, float(key), [key]) if is_number(key) else (1, 0, [re.sub(r"\d+", lambda n: n[0].zfill(9), key), key])


def _share(files: Sequence[Seen], pattern: str) -> float:
    fit = sum(int(seen.counts[seen.filled & fitting(seen.cells.texts, pattern)].sum()) for seen in files)
    return fit / sum(int(seen.counts[seen.filled].sum()) for seen in files)


def _guess_number(name: str, files: Sequence[Seen]) -> Guess:
    flaws: Counter[Flaw] = Counter()
    for seen in files:
        flaws.update({flaw: int(seen.counts[at].sum()) for flaw, at in seen.numbers[1].items()})
    if flaws:
        kinds = listing([f"{flaw.kind} in {counted(rows, 'row')}" for flaw, rows in flaws.items()])
        remedy = next(iter(flaws)).remedy.removesuffix(".")
        return Guess(name, left_out=f"it is mostly numbers, but has {kinds}. {remedy}")
    rows = np.concatenate([seen.recorded for seen in files])
    values = np.unique(rows)
    whole = bool((values == np.trunc(values)).all())
    if len(values) == 1:
        return Guess(name, left_out="it has only one value")
    if whole and len(values) > FEW and _share(files, r"(19|20)\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])") > 0.95:
        return Guess(name, left_out=DATES)
    padded = len(values) > FEW and _share(files, r"0\d{3,}") > 0.05
    if whole and (padded or numerals.numbers_rows(name, max((seen.recorded for seen in files), key=len))):
        return Guess(name, left_out=IDENTIFIER)

    if (_share(files, _PADDED) > 0.05 and not numerals.is_dense(values)) or (whole and numerals.is_scattered(rows)):
        return _guess_codes(name, files, len(rows))

    guess = Guess(name, missing=gap_codes(files, measured=True))
    labelled = (key for seen in files for key, label in seen.cells.labels.items() if _GAP_LABEL.search(label))
    odd = list(dict.fromkeys(sentinels(values) + [key for key in labelled if is_number(key) and float(key) in values]))
    codes = values[~np.isin(values, [float(each) for each in odd])]
    if has_stray_zero(codes) and not names.is_given(name):
        odd, codes = [*odd, "0"], codes[codes != 0]
    if any(seen.says_none for seen in files):
        guess.checks.append('"none" is read as a gap; if it means zero, set `map` = { none = 0 }.')
    if not len(codes):
        return Guess(name, left_out="it has only codes for a gap")
    digits = whole and codes.min() >= -1 and codes.max() <= 9
    if len(codes) <= 6 and (digits or names.is_code(name) or names.is_id(name)):
        return replace(guess, levels=list(count_levels(files, measured=True)))
    if whole and not odd and numerals.is_unordered(rows):
        return _guess_codes(name, files, len(rows))
    if any(re.match(r"0\d", text) for seen in files for text in seen.twins):
        guess.checks.append("Some of its numbers have leading zeros; if they are codes, declare a category.")
    return replace(guess, missing=[*guess.missing, *odd])


def _guess_codes(name: str, files: Sequence[Seen], filled: int) -> Guess:
    """Drafts a column of numbers that stand for things, so that their size means nothing."""
    many = max(int(seen.measured.sum()) for seen in files) > 10 * MOST_LEVELS
    levels = [] if many else list(count_levels(files, measured=True))
    if many or len(levels) > MOST_LEVELS or filled < len(levels) * (10 if len(levels) > FEW else 2):
        return Guess(name, left_out=MANY_CODES)
    check = "Its numbers look like codes, so it is drafted as a category."
    return Guess(name, levels, gap_codes(files, measured=True), [check])


def with_blank_as_no(guess: Guess, files: Sequence[Seen]) -> Guess:
    """Gives a column of "yes" and blanks two levels, though only one may ever have been typed."""
    if not any(blank_may_mean_no(seen.cells, seen.sites) for seen in files):
        return guess
    levels = list(count_levels(files, measured=False))
    yes = next(level for level in levels if code(level) in NO_FOR_YES)
    no = next((level for level in levels if code(level) in NO_FOR_YES.values()), NO_FOR_YES[code(yes)])
    levels = [no, *(level for level in levels if level != no)]
    return Guess(guess.name, levels, gap_codes(files, measured=False), no=no)


def with_blank_as_level(guess: Guess, files: Sequence[Seen]) -> Guess:
    """Makes many blanks a level, which is right whether they mean none, as they often do for drugs, or unknown."""
    codes = set(map(code, guess.levels))
    has_none = any(re.match(r"(?i)(\d_)?(no|none|nil|never|not|kein\w*|n)\b", level) for level in guess.levels)
    if guess.no or not codes or has_none or any(map(is_number, codes)) or any(codes == set(pair) for pair in PAIRS):
        return guess
    blank = sum(int(seen.counts[seen.cells.among({""})].sum()) for seen in files)
    if blank < max(10, sum(len(seen.cells.rows) for seen in files) / 5):
        return guess
    check = f'Many rows are blank, which may mean none, so they are the level "{NOT_GIVEN}".'
    return replace(guess, levels=[NOT_GIVEN, *guess.levels], blank=NOT_GIVEN, checks=[*guess.checks, check])


def sentinels(values: Floats) -> list[str]:
    """Returns the usual codes for a gap that lie far from a column's other values."""
    rest = values[~np.isin(values, _SENTINELS)]
    if not len(rest):
        return []

    def is_far(value: float) -> bool:
        alone_negative = value < 0 <= rest[0] and (value != -1 or len(rest) > 1)
        return bool(value > max(1.5 * rest[-1], 0) or value < 2 * rest[0] < 0 or alone_negative)

    return [f"{value:g}" for value in compress(_SENTINELS, np.isin(_SENTINELS, values)) if is_far(value)]


def has_stray_zero(values: Floats) -> bool:
    """Says whether 0 lies far below the other distinct values, as for a blood pressure that was not taken."""
    rest = values[values != 0]
    if len(rest) == len(values) or len(rest) <= FEW:
        return False
    return bool(rest[0] > max(5 * np.median(np.diff(rest)), 0.2 * np.median(rest)))


def _guess_category(name: str, files: Sequence[Seen], filled: int, distinct: int) -> Guess:
    if _share(files, SHEET_ERROR) or any((seen.cells.stored & fitting(seen.cells.texts, DATE)).any() for seen in files):
        return Guess(name, left_out="it has spreadsheet errors or dates among its values")
    if distinct > FEW and _share(files, r"[<>≤≥]? ?[+-]?[\d.,]+ ?[^\d\s.,]*(/\S+)?") > 0.9:
        return Guess(name, left_out="it has units or other text beside its numbers; remove them from the file")
    if distinct > 10 * MOST_LEVELS or names.is_note(name):
        return Guess(name, left_out=FREE_TEXT)
    counts = count_levels(files, measured=False)
    if len(counts) == 1:
        return Guess(name, left_out="it has only one value")
    wordy = any(len(level) > 60 or len(level.split()) > 8 or "@" in level for level in counts)
    serial = len(counts) > FEW and len({re.sub(r"\d+", "0", level) for level in counts}) == 1
    serial |= len(counts) > 4 and _share(files, r".*\d{3}.*") > 0.9 and _share(files, r"[\pL_-]*\d+") > 0.9
    # A value that only one row has may be that patient's own. A short code cannot say much.
    lone = [level for level, rows in counts.items() if rows == 1 and len(level) > 4]
    if wordy or serial or len(lone) > max(2, len(counts) / 3):
        return Guess(name, left_out=FREE_TEXT)
    if len(counts) - len(lone) < 2:
        return Guess(name, left_out="only one of its values is in more than one row")
    if len(counts) > MOST_LEVELS or filled < len(counts) * (10 if len(counts) > FEW else 2):
        return Guess(name, left_out=f"it has {len(counts):,} different values, too many for a category")

    guess = Guess(name, [level for level in counts if level not in lone], gap_codes(files, measured=False))
    if lone:
        guess.checks.append("A value that only one row has is not listed as a level, so it becomes a gap.")
    if 0 < sum(map(is_number, counts)) < len(counts):
        guess.checks.append("It mixes numbers and text, and is drafted as a category.")
    return guess
