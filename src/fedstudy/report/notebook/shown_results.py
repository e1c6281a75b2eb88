"""The results as users get them, which can show their answer and draw their figures.

The report is slow to import, so that waits until it is asked for.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from fedstudy.results import results_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(results_folder.Results):
    """A finished run's `folder`, and each of its tables as a DataFrame, such as `results.summary`."""

    def answer(self, variant: str | None = None) -> str:
        """Returns the report's first screen as text. By default it is of the first variant."""
        from fedstudy.report.notebook.cell_output import answer_text

        return answer_text(self, variant)

    def figures(self, variant: str | None = None) -> "dict[str, Figure]":
        """Draws the report's figures with matplotlib, by the names of their files under figures/."""
        from fedstudy.report.notebook.cell_output import figures_of

        return figures_of(self, variant)

    def _repr_html_(self) -> str:
        from fedstudy.report.notebook.cell_output import answer_html

        return answer_html(self)


def load_results(folder: str | Path) -> Results:
    """Reads a finished run's tables. Raises StudyError if one has been lost or changed since."""
    return Results(Path(folder), **results_folder.load_results(folder).tables)
