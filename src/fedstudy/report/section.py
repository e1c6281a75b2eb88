"""A section of the report: when it applies, the table that it shows, what it draws, and its template."""

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import pandas as pd

from fedstudy.cores import cached_property
from fedstudy.report.canvas import Picture, drawing
from fedstudy.report.statement import Statement
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_texts import TEXTS


class Section:
    """One part of a variant's report. To add one, subclass this, write its template and list it in contents.py.

    The template is ID.html, in the folder templates/ beside the subclass. It is given `section`, `view` and the
    macros of parts.html as `show` and of album.html as `gallery`.
    """

    id: ClassVar[str]  # its anchor on the page
    heading = ""  # names its fold in the supplement. With none, it is on show, and the template writes its own
    reads: ClassVar[str] = ""  # the name of the result table that it shows
    needs_arms: ClassVar[bool] = True  # it is about models, which a study of only a treatment's effect lacks

    def __init__(self, view: View) -> None:
        self.view, self.anchor = view, view.anchor + self.id
        self.table = view.tables.tables[self.reads] if self.reads else pd.DataFrame()  # only this variant's rows
        self.outcome_text = TEXTS[view.outcome.kind](view)

    @property
    def applies(self) -> bool:
        """Whether the page has it. By default it does, unless its table is empty."""
        return not self.reads or not self.table.empty

    def draw(self) -> Iterable[Picture]:
        """Draws its figures, which the template finds in `pictures` and the page saves under figures/."""
        return ()

    def statements(self) -> Iterable[Statement]:
        """Gives its sentences for the methods text, the checklist and the model cards. It is asked if it applies."""
        return ()

    @cached_property
    def pictures(self) -> list[Picture]:
        with drawing():
            # A page may have hundreds, and a figure takes far more memory than its SVG.
            return [replace(picture, figure=None) for picture in self.draw()]


class StudySection(Section):
    """A section that the page has once, however many variants there are. Its `view` is the first of them."""

    def __init__(self, views: list[View]) -> None:
        super().__init__(views[0])
        self.views, self.anchor = views, self.id
