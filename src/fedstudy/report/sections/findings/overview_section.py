"""The answers and results of several variants, side by side."""

import math
from collections.abc import Iterator

from fedstudy.report import canvas
from fedstudy.report.canvas import Picture
from fedstudy.report.section import StudySection
from fedstudy.report.sections.findings.answer_text import answer
from fedstudy.report.sections.findings.differences_section import variants_forest
from fedstudy.report.table import ARMS_ACROSS, Cell, Row, Table, undefined
from fedstudy.report.view import View
from fedstudy.report.words import grouped
from fedstudy.study.study import MEAN

_VARIED = "simulate.sites="


class Overview(StudySection):
    id = "overview"

    @property
    def applies(self) -> bool:
        return len(self.views) > 1

    def draw(self) -> list[Picture]:
        return [*by_number_of_sites(self.views), *variants_forest(self.views)]

    def answers(self) -> Table:
        rows = [Row(view.name, [Cell(answer(view, MEAN).headline, style="prose")]) for view in self.views]
        return Table("Variant", ["Overall answer"], rows)

    def scores(self) -> list[Table]:
        arms = list(dict.fromkeys(arm for view in self.views for arm in view.arms))
        rows = [Row(view.name, [Cell(view.title()), *(_cell(view, arm) for arm in arms)]) for view in self.views]
        return Table("Variant", ["Metric", *arms], rows).narrowed(ARMS_ACROSS + 1)


def _cell(view: View, arm: str) -> Cell:
    if arm not in view.arms:
        return undefined("The variant does not have this arm.")
    return view.estimate(arm, MEAN, view.metric) if view.tested else undefined("No patient was tested.")


def by_number_of_sites(views: list[View]) -> Iterator[Picture]:
    groups = grouped((_other_settings(view), view) for view in views if view.tested and view.dealt)
    series = [sorted(group, key=lambda view: len(view.training)) for group in groups.values() if len(group) > 1]
    series = [group for group in series if group[0].metric == series[0][0].metric][: canvas.MOST_PANELS]
    if not series:
        return
    metric, heading = series[0][0].metric, series[0][0].heading()
    looks = {name: group[0].looks[name] for group in series for name in group[0].arms}
    titles = [", ".join(part for part in group[0].name.split(",") if not part.startswith(_VARIED)) for group in series]
    titles = titles if len(series) > 1 else [""]
    figure, grid = canvas.panels(titles, "Training sites", heading, looks.values(), 170, 26, roomy=True)
    for group, axes in zip(series, grid, strict=True):
        sites = [len(view.training) for view in group]
        axes.set_xticks(sites)
        for at, arm in enumerate(group[0].arms):
            found = [view.summary[arm, MEAN, metric] for view in group]
            # Side by side, so that the intervals do not hide one another.
            xs = [count + (at - (len(looks) - 1) / 2) * (sites[-1] - sites[0]) / 60 for count in sites]
            axes.plot(xs, [one.mean for one in found], **looks[arm].line)
            for x, one in ((x, one) for x, one in zip(xs, found, strict=True) if not math.isnan(one.low)):
                axes.plot([x, x], [one.low, one.high], color=looks[arm].colour, linewidth=0.8)
    caption = "The same records are dealt to more and so smaller sites. Upright lines are 95% intervals."
    yield canvas.finished(figure, "sites", f"{heading} against the number of sites", caption)


def _other_settings(view: View) -> str:
    """Returns a text that is equal for variants which differ only in their number of simulated sites."""
    planned, origin = view.planned, view.planned.origin
    dealing = origin.model_dump(exclude={"simulate": {"sites"}})
    return repr((dealing, planned.evaluation, planned.arms, planned.explain, planned.privacy, view.stages))
