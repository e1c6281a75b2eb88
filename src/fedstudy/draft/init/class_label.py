"""Recognises an outcome that is a class: which classes there are, and which of two is the positive one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedstudy.arrays import Ints
from fedstudy.codes import code
from fedstudy.data.cells import is_number
from fedstudy.data.readers.numbers import DATE
from fedstudy.data.records import NO_LABEL
from fedstudy.draft.column_types import FEW, PAIRS, Guess, count_levels, gap_codes, is_numeric, with_blank_as_no
from fedstudy.draft.dictionary import Field, field_of, labelled
from fedstudy.draft.init.between_sites import other_codes
from fedstudy.draft.toml_text import quoted
from fedstudy.draft.whole_tables import File, seen_in, typed_by_hand
from fedstudy.problems import Problem, StudyError, counted

MOST_CLASSES = 30
_HEALTHY = re.compile(r"normal|healthy|control|benign|negative|^(un|non|not?[ _-])", re.IGNORECASE)


def guess_label(name: str, files: Sequence[File], fields: Mapping[str, Field] | None = None) -> Guess:
    """Returns a label column's classes, with the reason for their order as the first check."""
    seen = seen_in(files, name)
    where = f"The label {quoted(name)}"
    if (typed := with_blank_as_no(Guess(name), typed_by_hand(files, name))).no:
        return replace(typed, checks=[f"The last class, {quoted(typed.levels[-1])}, is the positive one."])
    many = max(int(each.filled.sum()) for each in seen) > 10 * MOST_CLASSES
    # Beside two classes, "unknown" is a gap and not a third class.
    measured = not many and (is_numeric(seen) or len(count_levels(seen, measured=True)) == 2)
    measured &= is_numeric(seen) or not any(each.says_none for each in seen)
    counts = {} if many else count_levels(seen, measured, zeros=False)
    if not many and len(counts) < 2:
        cause = "It has only one class." if counts else "It is empty."
        raise StudyError(Problem(where, cause, "Choose a column with at least two classes, or add such patients."))
    fractions = any(is_number(level) and "." in level for level in counts) and len(counts) > 4
    thin = len(counts) > 2 and sum(counts.values()) < 3 * len(counts)
    if many or fractions or thin or len(counts) > (FEW if is_numeric(seen) else MOST_CLASSES):
        cause = "It has too many different values for classes: it looks like an id, codes or free text."
        raise StudyError(Problem(where, cause, "Choose another column, or for a measurement give --outcome number."))
    if any(re.fullmatch(DATE, level) for level in counts):
        raise StudyError(Problem(where, "It holds dates.", "Give --label the status, and --time the two dates."))

    named = labelled(Guess(name, list(counts)), field_of(name, fields or {}))
    counts = dict(zip(named.levels, counts.values(), strict=True))
    classes = list(counts)
    checks = [f"It has {len(classes)} classes; `map` under [source.columns] can merge them."]
    if len(classes) == 2:
        codes = [code(level) for level in classes]
        if codes[::-1] in PAIRS:
            classes, codes = classes[::-1], codes[::-1]
        because = ""
        if not (codes in PAIRS or _are_numbered(classes)):
            classes.sort(key=lambda level: -counts[level])
            because = " because it is the rarer"
        checks = [f"The last class, {quoted(classes[1])}, is the positive one{because}. Swap them if that is wrong."]
    if few := [level for level in classes if counts[level] < 10]:
        checks.append(f"{counted(len(few), 'class has', 'classes have')} under 10 rows, too few to judge a model by.")
    spelt = [set(map(code, count_levels([each], measured))) for each in seen]
    if any(len(one) > 1 and other and one.isdisjoint(other) for one in spelt for other in spelt):
        checks.append("Some sites have no class in common; if they spell them differently, set `map`.")
    return Guess(name, classes, gap_codes(seen, measured), checks, map=named.map)


def _are_numbered(classes: Sequence[str]) -> bool:
    """Whether numbers give the classes their order, as in 1 and 2, or G2 and G3."""
    differ_by_digits = len({re.sub(r"\d+", "0", code(name)) for name in classes}) == 1
    return differ_by_digits or all(name[0].isdigit() or is_number(name) for name in classes)


def label_of_folders(names: Sequence[str]) -> Guess:
    """Returns the classes of images that lie in folders of these names, one name for each image."""
    classes, counts = sorted({code(name): name for name in names}.values()), Counter(map(code, names))
    if len(classes) == 2 and not (_are_numbered(classes) or any(name[0].isdigit() for name in classes)):
        classes.sort(key=lambda name: -counts[code(name)])
    return with_healthy_first(Guess("", classes))


def with_healthy_first(label: Guess) -> Guess:
    """Orders two classes of images by their names. Collections are often balanced, so rarity says little."""
    if len(label.levels) != 2:
        return label
    classes = sorted(label.levels, key=lambda name: not _HEALTHY.search(name))
    check = f"The last class, {quoted(classes[1])}, is the positive one. Swap them if need be."
    return replace(label, levels=classes, checks=[check])


def refuse_other_spellings(label: Guess, by_site: Mapping[str, Ints]) -> None:
    """Raises if sites spell two classes in two ways, which would be drafted as three or four classes."""
    known = {site: labels[labels != NO_LABEL].astype(float) for site, labels in by_site.items()}
    if all(len(np.unique(each)) <= 2 for each in known.values()) and (sites := other_codes(known)):
        cause = f"Sites {sites[0]} and {sites[1]} seem to spell its two classes differently."
        remedy = "Spell them alike, or draft from the sites that agree and give the others a `map`."
        raise StudyError(Problem(f"The label {quoted(label.name)}", cause, remedy))
