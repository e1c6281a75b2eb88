"""Each arm's result at each site, in the study's metric and in every other."""

from collections.abc import Iterator

from fedstudy.methods.method import ALL
from fedstudy.report.figures import canvas
from fedstudy.report.figures.boxes import boxes
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.section import Section
from fedstudy.report.table import ARMS_ACROSS, Cell, Row, Table, groups_of
from fedstudy.report.words import site_name
from fedstudy.study.study import MEAN

_TRIAL = ["method", "repeat", "fold", "seed"]


class SiteResults(Section):
    id, heading, reads = "results", "Results by site", "metrics"

    @property
    def applies(self) -> bool:
        return bool(self.view.tested)

    def draw(self) -> Iterator[Picture]:
        if self.view.record.trials > 1:
            yield from boxes(self.view)
            yield from self._validation_against_test()

    def by_site(self) -> list[Table]:
        rows = [
            Row(site_name(site), self._cells(site, self.view.metric), "total" if site in (MEAN, ALL) else "")
            for site in self.view.result_rows
        ]
        return Table("Site", list(self.view.arms), rows).narrowed(ARMS_ACROSS)

    def every_metric(self) -> dict[str, list[Table]]:
        view, tables = self.view, {}
        for site in (site for site in view.result_rows if site in (MEAN, ALL, *view.tested)):
            rows = [Row(view.heading(metric), self._cells(site, metric)) for metric in view.outcome.metrics]
            tables[site] = Table("Metric", list(view.arms), rows).narrowed(ARMS_ACROSS)
        return tables

    def _cells(self, site: str, metric: str) -> list[Cell]:
        return [self.view.estimate(arm, site, metric) for arm in self.view.arms]

    def _validation_against_test(self) -> Iterator[Picture]:
        view, validation = self.view, self.view.tables.validation
        metric = view.metric if (validation["metric"] == view.metric).any() else self.outcome_text.validation_metric
        tested = self.table[(self.table["metric"] == metric) & (self.table["site"] == ALL)]
        both = validation[validation["metric"] == metric].merge(tested, on=_TRIAL, suffixes=("", "_test"))
        both = both.dropna(subset=["value", "value_test"])
        if both.empty or not view.arms_where(lambda arm: arm.training.keep_best):
            return
        name, styles = view.title(metric), {arm: view.looks[arm].hollow for arm in both["method"]}
        figure, (axes,) = canvas.panels([""], f"Validation {name}", f"Test {name}", keys=styles, height=220, roomy=True)
        values = both[["value", "value_test"]].to_numpy()
        axes.plot(*[[values.min(), values.max()]] * 2, color=canvas.GREY, linewidth=0.6)
        for (arm,), own in groups_of(both, "method").items():
            axes.plot(own["value"], own["value_test"], **styles[arm])
        caption = (
            "Each mark is a trial, on all sites together. Below the line, a model did worse on test rows than on the "
            "validation rows that chose its epoch."
        )
        yield canvas.finished(figure, "validation", f"{view.heading(metric)} on validation and test rows", caption)
