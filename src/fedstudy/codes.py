"""When two spellings are the same name, level or code."""

import re
import unicodedata
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator

LAST_ZERO = r"[0-9]+\.[1-9]0|[0-9]{3}\.00"
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)", re.ASCII)


def code(spelling: object) -> str:
    """Returns the form in which spellings are compared: no case, no spaces, and 1, 1.0 and "01" alike."""
    text = "".join(unicodedata.normalize("NFKC", str(spelling)).casefold().split())
    if not _PLAIN_NUMBER.fullmatch(text):
        return text
    # As text, since a float would round a long id onto its neighbour.
    whole, _, decimals = text.lstrip("+-").partition(".")
    digits = f"{whole.lstrip('0') or '0'}.{decimals}".rstrip("0").removesuffix(".")
    return f"-{digits}" if text[0] == "-" and digits != "0" else digits


def padded_code(spelling: str) -> str:
    """Returns `code`, but with the zeros that tell the diagnosis 042 from 0042, and 250.1 from 250.10."""
    text = spelling.strip()
    if re.fullmatch(LAST_ZERO, text):
        return text
    zeros = re.match(r"0+(?=\d)", text)
    return zeros[0] + code(text) if zeros and _PLAIN_NUMBER.fullmatch(text) else code(spelling)


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


# A class, level or code in a study file. Users write these with or without quotes.
Spelling = Annotated[str, BeforeValidator(_as_text)]


def distinct_codes(spellings: list[str]) -> list[str]:
    """Refuses a blank or repeated value of a column. Values that differ in their zeros alone are allowed."""
    return distinct(spellings, padded_code)


def distinct(spellings: list[str], same: Callable[[str], str] = code) -> list[str]:
    """Refuses a list that is blank somewhere, or spells one thing twice."""
    seen: dict[str, str] = {}
    for spelling in spellings:
        if not code(spelling):
            raise ValueError("An entry is blank. Give it a name, or remove it.")
        if same(spelling) in seen:
            raise ValueError(
                f'"{seen[same(spelling)]}" and "{spelling}" are the same, since letter case and spaces '
                "do not count. Remove or rename one."
            )
        seen[same(spelling)] = spelling
    return spellings
