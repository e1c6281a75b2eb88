"""What all figures share: each arm's look, a grid of panels, and SVG that is the same every time.

Everything is placed by hand, in points, because a layout engine takes longer than all the drawing.
"""

import io
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from fedstudy.report.panel import Panel

WIDTH = 660
MOST_PANELS = 20
INK, GREY, PALE = "#1c2530", "#6b7480", "#e4e8ec"

# Okabe and Ito's colours without the yellow, which is lost on white, then three of Paul Tol's.
_COLOURS = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#000000", "#56B4E9", "#882255", "#999933", "#332288"
)  # fmt: skip
_MARKERS = "os^Dv<P>Xph"  # one more than the colours, so that an eleventh arm is not the first again
_DASHES = (
    (), (5, 1.5), (1, 1.2), (5, 1.3, 1, 1.3), (2.5, 1.5), (9, 2), (5, 1, 1, 1, 1, 1), (1, 2.6), (8, 1.5, 3, 1.5), (3, 3)
)  # fmt: skip
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedstudy",
    "text.parse_math": False,
    "text.color": INK,
    "font.size": 9,
    "font.sans-serif": ["Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
}
_LETTER = 5.2  # a letter's mean width in points, on the generous side


@dataclass(frozen=True)
class Picture:
    name: str  # its file's name, without the suffix
    title: str
    caption: str
    svg: bytes
    folded: bool = False
    shows_patients: bool = False  # then it is not saved as a file, so that deleting pictures/ is enough to remove it
    figure: Figure | None = field(default=None, compare=False, repr=False)  # for saving it in another format


class Look(NamedTuple):
    """The colour, marker and dashes that tell one arm, or one stratum, from the others in every figure."""

    name: str
    place: int

    @property
    def colour(self) -> str:
        return _COLOURS[self.place % len(_COLOURS)]

    @property
    def point(self) -> dict[str, Any]:
        return {"color": self.colour, "marker": _MARKERS[self.place % len(_MARKERS)]}

    @property
    def hollow(self) -> dict[str, Any]:
        return self.point | {"linestyle": "", "markerfacecolor": "none"}

    @property
    def line(self) -> dict[str, Any]:
        return self.point | {"dashes": _DASHES[self.place % len(_DASHES)]}


@contextmanager
def drawing() -> Iterator[None]:
    """Applies the report's style while figures are made and saved, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The reader's browser draws the text, with fonts that matplotlib need not have.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


class _Figure(Figure):
    def _repr_svg_(self) -> str:
        """A notebook shows it with this, whether or not pyplot has been imported."""
        with drawing():
            return _svg(self).decode()


def new_figure(height: float) -> Figure:
    return _Figure(figsize=(WIDTH / 72, height / 72), dpi=72)


def place(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    whole = figure.get_figheight() * 72
    return figure.add_axes((left / WIDTH, 1 - (top + height) / whole, width / WIDTH, height / whole), axes_class=Panel)


def write(figure: Figure, x: float, top: float, text: str, **style: Any) -> None:
    figure.text(x / WIDTH, 1 - top / (figure.get_figheight() * 72), text, va="center_baseline", **style)


def finished(figure: Figure, name: str, title: str, caption: str) -> Picture:
    return Picture(name, title, caption, _svg(figure), figure=figure)


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return file.getvalue()


def text_width(text: str) -> float:
    return sum(
        _LETTER * (1.8 if unicodedata.east_asian_width(letter) in "WF" else 1.3 if letter.isupper() else 1)
        for letter in text
    )


def fitted(text: str, width: float) -> str:
    """Shortens text to one line of `width` points. It cuts the middle, since names tend to differ at their ends."""
    # XML cannot hold control characters.
    whole = "".join(" " if unicodedata.category(letter) in ("Cc", "Cs", "Cn") else letter for letter in text)
    short, half = whole, min(len(whole), int(width / _LETTER)) // 2
    while text_width(short) > width and half:
        short, half = f"{whole[:half]}…{whole[-half:]}", half - 1
    return short


def first_panels(names: Sequence[str], table: str, what: str = "sites") -> tuple[list[str], str]:
    """Returns the names that get a panel, and what the caption must say of the rest."""
    rest = len(names) - MOST_PANELS
    cut = f" Not all {what} are drawn: see {table} for the other {rest}." if rest > 0 else ""
    return list(names[:MOST_PANELS]), cut


def panels(
    titles: Sequence[str],
    x_label: str,
    y_label: str = "",
    legend: Iterable[Look] = (),
    height: float | None = None,
    left: float = 14,
    gap: float = 38,
    keys: Mapping[str, dict[str, Any]] | None = None,
    roomy: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Makes a panel for each title, square unless given a `height`. Each has `gap` to its left, for ticks.

    `keys` are lines for the legend beside the arms', by label. `roomy` panels are as large as two abreast can be.
    """
    across = 4 if len(titles) in (4, 7, 8) or len(titles) > 9 else 3
    across = 2 if roomy else max(min(across, len(titles)), 2)
    width = (WIDTH - left - 12) / across - gap
    height = height or (width if roomy else min(width, 220))
    lines = [*((look.name, look.line) for look in legend), *(keys or {}).items()]
    labels = [fitted(label, 260) for label, _ in lines]
    keys_across = max(int((WIDTH - 30) // (max(map(text_width, labels), default=0) + 50)), 1)
    top = -(-len(lines) // keys_across) * 14 + 6
    step, down = height + 42, -(-len(titles) // across)
    figure, grid = new_figure(top + down * step + 18), []
    for at, title in enumerate(titles):
        x, y = left + gap + at % across * (width + gap), top + at // across * step + 20
        write(figure, x, y - 10, fitted(title, (width + gap - 10) / 1.08), weight="bold")
        grid.append(place(figure, x, y, width, height))
    used = min(across, len(titles)) * (width + gap)
    write(figure, left + (gap + used) / 2, top + down * step + 7, x_label, ha="center")
    figure.text(8 / WIDTH, 0.5, y_label, rotation=90, ha="center", va="center")
    if lines:
        add_legend(figure, lines, loc="upper left", bbox_to_anchor=(left / WIDTH, 1), ncols=keys_across)
    return figure, grid


def add_legend(to: Figure | Axes, lines: Sequence[tuple[str, dict[str, Any]]], most: float = 260, **where: Any) -> None:
    # Artists' own labels would be dropped if they began with an underscore.
    handles, names = [Line2D([], [], **look) for _, look in lines], ["arm"] * len(lines)
    key = to.legend(handles, names, frameon=False, borderaxespad=0, handlelength=3.4, columnspacing=1.2, **where)
    for text, (label, _) in zip(key.get_texts(), lines, strict=True):
        text.set_text(fitted(label, most))


def ratio_scale(axis: Axis) -> None:
    """Puts plain, round numbers on an axis that has a log scale."""
    low, high = axis.get_view_interval()
    steps = (1,) if high / low > 300 else (1, 2, 5)
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]) if high / low < 5 else LogLocator(subs=steps))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))


def row_panels(
    titles: Sequence[str], x_label: str, labels: Sequence[str], height: float, gap: float = 24, size: float = 9
) -> tuple[Figure, list[Axes]]:
    """Makes panels with a row for each label, from the top down. Only the leftmost panels name the rows."""
    figure, grid = panels(titles, x_label, height=height, left=max(map(text_width, labels)), gap=gap)
    for axes in grid:
        axes.set(ylim=(len(labels) - 0.4, -0.6), yticks=[])
        if axes.get_position().x0 == grid[0].get_position().x0:
            axes.set_yticks(range(len(labels)), labels, size=size)
    return figure, grid


def say_empty(axes: Axes, reason: str, has_rows: bool = False) -> None:
    """Writes why a panel is empty, in place of its scales. The names of any rows stay."""
    axes.set_xticks([])
    if not has_rows:
        axes.set_yticks([])
    axes.text(0.5, 0.5, reason, transform=axes.transAxes, ha="center", va="center", color=GREY)
