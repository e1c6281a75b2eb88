"""The two ways that fedstudy fails, and the wording that its messages share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """One mistake that a user can mend. It never quotes a patient's values."""

    where: str  # a key, file, column or site
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause} {self.remedy}"


class StudyError(Exception):
    """The study, its data or the command is wrong. Holds every problem that was found."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class RunError(Exception):
    """The run stopped part-way. Running it again resumes it."""


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word that `word` is most likely a slip for."""
    from rapidfuzz import fuzz, process, utils

    found = process.extractOne(word, list(known), scorer=fuzz.ratio, processor=utils.default_process, score_cutoff=60)
    return found[0] if found else None


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy for an unknown word: the nearest known one, else the list of them."""
    choices = list(known)
    match = nearest(word, choices)
    if match is not None:
        return f'Did you mean "{match}"?'
    return f"Use one of: {listing(choices, most=20, last='or')}."


def listing(items: Sequence[object], most: int = 8, last: str = "and") -> str:
    """'a, b and c', cut short after `most` items."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def some_sites(names: Sequence[str]) -> str:
    """Names a few sites, and counts more."""
    return listing(names) if len(names) <= 6 else counted(len(names), "site")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """'1 row', '2 rows'."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
