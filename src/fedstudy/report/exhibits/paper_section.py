"""Numbers the paper's tables and figures, for the page, the Word file and a notebook."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from fedstudy.cores import cached_property
from fedstudy.report.canvas import Picture
from fedstudy.report.exhibits.flow_diagram import flow_diagram
from fedstudy.report.exhibits.model_figures import model_figures
from fedstudy.report.exhibits.patients_table import patients_table
from fedstudy.report.exhibits.performance_table import performance_table
from fedstudy.report.exhibits.risk_figure import risk_figure
from fedstudy.report.exhibits.site_figure import site_figure
from fedstudy.report.section import Section
from fedstudy.report.survival.follow_up_section import FollowUp
from fedstudy.report.table import Table

Exhibit = Table | Picture


def numbered(exhibits: Iterable[Exhibit], prefix: str = "") -> Iterator[Exhibit]:
    counts = Counter[type]()
    for one in exhibits:
        counts[type(one)] += 1
        if isinstance(one, Table):
            yield replace(one, caption=f"Table {prefix}{counts[Table]}. {one.caption}")
        else:
            yield replace(one, title=f"Figure {prefix}{counts[Picture]}. {one.title}", folded=False)


class Paper(Section):
    id, needs_arms = "paper", False
    most_rows = 32  # the rest of a table is folded

    def tables(self) -> Iterator[Table]:
        yield from patients_table(self.view, self.outcome_text)
        if self.view.arms:
            yield from performance_table(self.view, self.outcome_text)

    def draw(self) -> Iterator[Picture]:
        view, text = self.view, self.outcome_text
        yield from flow_diagram(view)
        if (follow_up := FollowUp(view)).applies:
            yield from islice(follow_up.draw(), 1)
        for drawn in (risk_figure, site_figure, model_figures) if view.arms else ():
            yield from drawn(view, text)

    def in_order(self, pictures: list[Picture]) -> list[Exhibit]:
        return [*pictures[:1], *self.tables(), *pictures[1:]]

    @cached_property
    def exhibits(self) -> list[Exhibit]:
        return list(numbered(self.in_order(self.pictures)))
