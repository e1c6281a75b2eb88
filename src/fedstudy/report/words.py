"""How the report writes numbers, and joins sentences."""

import math
import re
from collections.abc import Iterable
from typing import TypeVar

from fedstudy.evaluation.comparison.intervals import ALPHA
from fedstudy.methods.method import ALL
from fedstudy.study.study import MEAN

DASH = "–"
PLACES = 3  # the decimal places of a score that has no unit

Key = TypeVar("Key")
Item = TypeVar("Item")


def joined(*sentences: str) -> str:
    """Joins sentences into a paragraph, leaving out the empty ones."""
    return " ".join(filter(None, sentences))


def grouped(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """Collects the items that share a key, such as the arms of which one sentence is true."""
    groups: dict[Key, list[Item]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def site_name(site: str) -> str:
    return {MEAN: "Overall", ALL: "All sites together"}.get(site, site)


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(note: str) -> str:
    """Turns a note from a result table into a sentence. An empty note stays empty."""
    return note and f"{capital(note)}."


def score(value: float, places: int = PLACES) -> str:
    return DASH if math.isnan(value) else f"{value:z,.{places}f}".replace("-", "−")


def interval(low: float, high: float, places: int = PLACES) -> str:
    """Writes the two ends of a score's interval, or "" if it has none."""
    return "" if math.isnan(low) else f"{score(low, places)} to {score(high, places)}"


def signed(value: float, places: int = PLACES) -> str:
    """Writes a difference. It is never rounded to 0, since the reader wants to know its sign."""
    if math.isnan(value):
        return DASH
    if abs(value) < 10 ** (-6 - places):
        return "0"
    places = places if abs(value) >= 10**-places / 2 else -math.floor(math.log10(abs(value)))
    return f"{value:+,.{places}f}".replace("-", "−")


def places_for(size: float) -> int:
    """Returns the decimal places that give numbers of about this size four significant figures."""
    return max(PLACES - math.floor(math.log10(size)), 0) if 0 < size < math.inf else PLACES


def p_value(p: float) -> str:
    if math.isnan(p):
        return DASH
    if p < 0.001:
        return "< 0.001"
    # Rounding must not carry it over the line that decides a verdict.
    return f"{min(p, ALPHA - 0.001):.3f}" if p < ALPHA else f"{p:.3f}"


def p_equals(p: float) -> str:
    return (f"p {p_value(p)}" if p < 0.001 else f"p = {p_value(p)}").replace(" ", "\N{NO-BREAK SPACE}")


def count(value: float) -> str:
    """Writes a count, or a mean of counts. NaN stands for one that a site hides."""
    if math.isnan(value):
        return "hidden"
    if abs(value - round(value)) < 1e-9:
        return f"{round(value):,}"
    return f"{value:,.1f}" if value >= 0.05 else "< 0.1"


def percent(part: float, whole: float) -> str:
    text = f"{part / whole:.1%}"
    if 0 < part < whole and not math.isclose(part, whole):
        return {"0.0%": "< 0.1%", "100.0%": "> 99.9%"}.get(text, text)
    return text


def estimated(value: float, low: float, high: float, null: float = 1) -> tuple[str, str]:
    """Writes a ratio and its interval, or with `null` at 0 a difference. An interval that is NaN is written as "".

    An effect of one small unit lies near the null, so it gets the digits that tell the interval's ends apart.
    """
    width = abs(value - null) if math.isnan(low) else high - low
    digits = min((1 if null else 2) - math.floor(math.log10(width)), 8) if 0 < width < math.inf else 2
    digits = max(digits, 2 if null else 0)

    def text(one: float) -> str:
        plain = 0.01 <= one < 1e4 if null else abs(one) < 1e12
        return (f"{one:z{'' if null else ','}.{digits}f}" if plain else f"{one:.2g}").replace("-", "−")

    return DASH if math.isnan(value) else text(value), "" if math.isnan(low) else f"{text(low)} to {text(high)}"


def measured(value: float) -> str:
    """Writes a clinical measurement to three significant figures, or to the unit if it is larger."""
    if not value or not 1e-4 <= abs(value) < 1e12:
        return f"{value:z.3g}".replace("-", "−")
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}".replace("-", "−")


def mean_and_sd(mean: float, sd: float) -> str:
    """Writes them to three significant figures, or to the fewer that a site has rounded them to."""
    coarse = 1 - math.floor(math.log10(sd)) if 1e-3 <= sd < 1_000 else -2
    for digits in (digits for digits in (coarse, coarse + 1) if digits >= 0):
        if (mean, sd) == (round(mean, digits), round(sd, digits)):
            shortest = (min(measured(one), f"{one:z,.{digits}f}".replace("-", "−"), key=len) for one in (mean, sd))
            return "{} ({})".format(*shortest)
    return f"{measured(mean)} ({measured(sd)})"


def natural_order(name: str) -> list[str | int]:
    """Sorts names as a reader looks for them, with "Site 9" before "Site 10"."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", name.casefold()))]
