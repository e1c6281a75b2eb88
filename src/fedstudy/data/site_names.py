"""Which spellings in a file's site column are one site."""

import re
import unicodedata
from collections.abc import Iterator, Mapping

import numpy as np

from fedstudy.arrays import Ints
from fedstudy.codes import code
from fedstudy.data.cells import Cells

# Between digits a mark tells 1.2 from 12, and a last hyphen may be a minus.
_MARKS = re.compile(r"(?<!\d)[.,;:'’\"`_-](?=.)|(?<=\d)[.,;:'’\"`_-](?=\D)|[.,;:'’\"`_*]+$|[\u0300-\u036f]")


def site_code(spelling: str) -> str:
    """Returns `code`, except that "St. Mary's" is also "St Marys", and "Zürich" is "Zurich"."""
    plain = code(spelling)
    if re.fullmatch(r"-?[\d.]+", plain):
        return plain
    return _MARKS.sub("", unicodedata.normalize("NFD", plain)) or plain


def site_of_rows(names: Cells) -> Ints:
    """Returns a number for each row, which is equal within a site."""
    codes = np.array([site_code(text) for text in names.texts.to_pylist()], dtype=str)
    return np.asarray(np.unique(codes, return_inverse=True)[1][names.rows], dtype=np.int64)


def slips(rows: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Yields each name that very few rows have and that is one keystroke from a large site's, with that name."""
    from rapidfuzz.distance import OSA

    for rare in (name for name, count in rows.items() if count <= 3):
        for usual in (name for name, count in rows.items() if count >= 10 * rows[rare]):
            # "Site A" is no slip for "Site B", nor "ward12" for "ward13".
            words = set(rare.casefold().split()) ^ set(usual.casefold().split())
            if all(word.isalpha() and len(word) > 3 for word in words) and OSA.distance(code(rare), code(usual)) == 1:
                yield rare, usual
