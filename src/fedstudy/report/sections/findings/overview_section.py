"""The answers and results of several variants, side by side."""

from fedstudy.report.figures.canvas import Picture
from fedstudy.report.figures.consortium import by_number_of_sites
from fedstudy.report.figures.forest_plots import variants_forest
from fedstudy.report.section import StudySection
from fedstudy.report.sections.findings.answer_text import answer
from fedstudy.report.table import ARMS_ACROSS, Cell, Row, Table, undefined
from fedstudy.report.view import View
from fedstudy.study.study import MEAN


class Overview(StudySection):
    id = "overview"

    def __init__(self, views: list[View]) -> None:
        super().__init__(views)
        self.heading = f"The answer in each of {len(views)} variants"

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
