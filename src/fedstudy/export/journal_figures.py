"""Saves a figure at the width of a journal's page."""

import io
import warnings

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

PAGE_MM, DPI = 180, 600
_OPTIONS: dict[str, dict[str, object]] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None}},
    "tiff": {"dpi": DPI, "pil_kwargs": {"compression": "tiff_lzw"}},
    "png": {"dpi": DPI // 2},
}
FOR_JOURNALS = ("pdf", "svg", "tiff")


def journal_files(figure: Figure) -> tuple[dict[str, bytes], bool]:
    """Shrinks the figure. Returns its file in each format, and whether the font lacks some of its letters."""
    factor, files = PAGE_MM / 25.4 / figure.get_figwidth(), {}
    for text in set(figure.findobj(Text)):
        text.set_fontsize(float(text.get_fontsize()) * factor)
    figure.set_size_inches(*figure.get_size_inches() * factor)
    # Journals ask for text that can be edited, which Type 3 fonts do not give.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing from")
        for kind, options in _OPTIONS.items():
            figure.savefig(file := io.BytesIO(), format=kind, **options)  # type: ignore[arg-type]
            files[kind] = file.getvalue()
    return files, any("Glyph" in str(one.message) for one in caught)
