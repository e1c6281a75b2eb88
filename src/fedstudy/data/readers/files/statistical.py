"""Tables kept by SPSS, Stata and SAS. pyreadstat gives their user-defined missing values as gaps."""

import codecs
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedstudy.codes import code
from fedstudy.data.cells import Cells, as_text
from fedstudy.data.readers.files import layout
from fedstudy.data.readers.files.layout import Table, Wanted
from fedstudy.data.source import Place

STATISTICAL = {".sav": "sav", ".zsav": "sav", ".dta": "dta", ".sas7bdat": "sas7bdat", ".xpt": "xport"}

# pyreadstat takes iconv's names, which are otherwise Python's with hyphens.
_ICONV = {"mac-roman": "macintosh", "utf-8-sig": "utf-8", "shift_jis": "shift_jis"}
_XPT_HEAD = 2_000  # the most bytes that describe the file, or one column
_NO_DATE = "0000-00-00"


def read_statistical(path: Path, source: Place, wanted: Wanted) -> Table:
    import pyreadstat

    # These files name their own encoding, so only one that the user has set overrides it.
    name = source.encoding and codecs.lookup(source.encoding).name
    encoding = name and _ICONV.get(name, name.replace("_", "-"))
    read = partial(getattr(pyreadstat, f"read_{STATISTICAL[path.suffix.lower()]}"), str(path), encoding=encoding)
    _, about = read(metadataonly=True)
    header, rows = about.column_names, about.number_rows or 0
    if path.suffix.lower() == ".xpt":  # it does not say, but its rows are all of one length
        length = max(sum(about.variable_storage_width.values()), 1)
        rows = max(path.stat().st_size - _XPT_HEAD * (len(header) + 1), 0) // length
    places = wanted.places(header)
    layout.check_size(path.name, rows, len(header), rows * len(places), so_far=not about.number_rows)
    found = _series(read, [header[at] for at in places] or header[:1])
    if not (count := len(next(iter(found.values())))):
        raise layout.no_rows(path.name)
    columns = {}
    for at in places:
        series = found[header[at]]
        if about.readstat_variable_types[header[at]] == "float" and series.dtype == np.float64:
            series = series.astype(np.float32)
        labels = about.variable_value_labels.get(header[at], {})
        by_code = {code(as_text(value)): str(label) for value, label in labels.items()}
        cells = Cells.from_series(series)
        columns[at] = Cells(cells.texts, cells.stored, cells.rows, by_code) if by_code else cells
    return Table(path.name, header, columns, np.arange(1, count + 1))


def _series(read: Callable[..., Any], names: list[str]) -> dict[str, Any]:
    """Reads these columns. A date past the calendar's end fails the read, so its column is found by halving."""
    try:
        return dict(read(usecols=names)[0].items())
    except (OverflowError, ValueError):
        if len(names) > 1:
            return _series(read, names[: len(names) // 2]) | _series(read, names[len(names) // 2 :])
        numbers = read(usecols=names, disable_datetime_conversion=True)[0][names[0]]
        return {names[0]: numbers.notna().map({True: _NO_DATE, False: ""})}
