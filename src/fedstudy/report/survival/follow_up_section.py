"""The cohort's Kaplan-Meier and cumulative incidence curves, with their numbers at risk and medians."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from fedstudy.cores import cached_property
from fedstudy.methods.method import ALL
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.report import canvas
from fedstudy.report.canvas import GREY, Look, Picture
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.survival.curve_figures import MOST_CURVES, draw_curve, scale_axes, with_numbers_at_risk
from fedstudy.report.table import Cell, Row, Table, count_cell, groups_of, rows_of, undefined
from fedstudy.report.wording.survival_text import duration
from fedstudy.report.words import joined, measured, p_equals, sentence, site_name

_BANDS = "Bands are pointwise 95% intervals."


class FollowUp(Section):
    id, heading, reads = "follow-up", "Time to the event", "survival_medians"
    needs_arms = False

    @cached_property
    def outcome(self) -> SurvivalOutcome:
        assert isinstance(self.view.outcome, SurvivalOutcome), "no other outcome has the table"
        return self.view.outcome

    @property
    def competes(self) -> bool:
        return self.outcome.outputs > 1

    @cached_property
    def _points(self) -> pd.DataFrame:
        return self.view.tables.tables["survival_curves"]

    @cached_property
    def _main_points(self) -> pd.DataFrame:
        """Each group's survival, or if causes compete its incidence of the event."""
        return self._points[self._points["class"] == self.outcome.strata[-1] * self.competes]

    @cached_property
    def _main(self) -> dict[tuple[str, ...], pd.DataFrame]:
        return groups_of(self._main_points, "site", "column", "level")

    @property
    def _measure(self) -> str:
        return f"Cumulative incidence of {self.outcome.strata[-1]}" if self.competes else "Share without the event"

    @property
    def _time(self) -> str:
        return f"Time ({self.outcome.unit})" if self.outcome.unit else "Time"

    def tables(self) -> list[Table]:
        """Returns the table of all sites and their subgroups, and then any of the sites."""
        together, rows = self.table[self.table["site"] == ALL], []
        for (column,), own in groups_of(together, "column").items():
            rows += [Row(column, [])] * bool(column)
            rows += self._rows(own)
        any_event = " to any event" * self.competes
        columns = ["Records", "Events", f"Median time{any_event}", "Median follow-up"]
        columns += [
            f"{'Incidence' if self.competes else 'Event-free'} at {duration(self.outcome, at)}"
            for at in self.outcome.horizons
        ]
        sites = self._rows(self.table[self.table["site"] != ALL])
        by_site = [Table("Site", columns, sites, caption="By site")] * bool(sites)
        return [Table("Patients", columns, rows), *by_site]

    def _rows(self, groups: pd.DataFrame) -> list[Row]:
        rows = []
        for site, column, level, records, events, median, low, high, follow_up, note in rows_of(
            groups, "site", "column", "level", "records", "events", "median", "low", "high", "follow_up", "note"
        ):
            cells = [undefined(sentence(note))] * (4 + len(self.outcome.horizons))
            if not math.isnan(records):
                ends = f"{_reached(low)} to {_reached(high)}" * (not math.isnan(low))
                cells = [count_cell(records)._replace(note=sentence(note)), count_cell(events)]
                cells += [Cell(_reached(median), ends), Cell(_reached(follow_up))]
                cells += [self._at((site, column, level), horizon) for horizon in self.outcome.horizons]
            rows.append(Row(level or ("Every level" if column else site_name(site)), cells))
        return rows

    def _at(self, group: tuple[str, ...], time: float) -> Cell:
        if (*group, time) not in self._at_horizons:
            return undefined("Follow-up ends before this time.")
        value, low, high = self._at_horizons[*group, time]
        return Cell(f"{value:.1%}", "" if math.isnan(low) else f"{low:.1%} to {high:.1%}")

    @cached_property
    def _at_horizons(self) -> dict[tuple[object, ...], tuple[float, ...]]:
        points = self._main_points[self._main_points["time"].isin(self.outcome.horizons)]
        rows = rows_of(points, "site", "column", "level", "time", "estimate", "low", "high")
        return {row[:4]: row[4:] for row in reversed(rows)}

    def draw(self) -> Iterator[Picture]:
        if (ALL, "", "") not in self._main:
            return
        everyone = self._points[(self._points["site"] == ALL) & (self._points["column"] == "")]
        survival = everyone[everyone["curve"] == "survival"]
        bands = _BANDS + f" Numbers at risk are rounded to multiples of {self.view.min_count}." * self.view.hides_counts
        if self.competes:
            causes = {
                name: own for (name,), own in groups_of(everyone, "class").items() if own["events"].any() and name
            }
            cut = " Not all causes are drawn: see survival_curves.csv." * (len(causes) > MOST_CURVES)
            figure = with_numbers_at_risk(
                dict([*causes.items()][-MOST_CURVES:]), self._time, "Cumulative incidence", survival
            )
            caption = f"Aalen-Johansen estimates, in which each cause keeps the others from happening. {bands}{cut}"
            yield canvas.finished(figure, "cumulative-incidence", "Cumulative incidence of each cause", caption)
        figure = with_numbers_at_risk(
            {"All": survival}, self._time, f"Share without {'any' if self.competes else 'the'} event"
        )
        picture = canvas.finished(figure, "kaplan-meier", "Kaplan-Meier curve of all sites together", bands)
        yield replace(picture, folded=self.competes)
        yield from self._by_subgroup()
        yield from self._by_site()

    def _by_subgroup(self) -> Iterator[Picture]:
        tests = self.view.tables.tables["log_rank"]
        tests = tests[tests["class"] == self.outcome.strata[-1] * self.competes].set_index("column")
        for place, subgroup in enumerate(self.view.evaluation.subgroups):
            curves = {
                f"{name}: {level}": own for (_, name, level), own in self._main.items() if name == subgroup.column
            }
            if not curves:
                continue
            figure = with_numbers_at_risk(dict([*curves.items()][:MOST_CURVES]), self._time, self._measure)
            caption = _BANDS + " Not all levels are drawn: see survival_curves.csv." * (len(curves) > MOST_CURVES)
            chi_square, df, p, note = rows_of(tests.loc[[subgroup.column]], "chi_square", "df", "p", "note")[0]
            of = " of this cause’s hazard" * self.competes
            test = f"Log-rank test{of}, stratified by site: χ² = {chi_square:,.2f} on {df:.0f} df, {p_equals(p)}."
            caption = joined(caption, test * bool(df), sentence(note))
            picture = canvas.finished(
                figure, f"curves-by-subgroup-{place + 1}", f"{self._measure}, by {subgroup.column}", caption
            )
            yield replace(picture, folded=place > 2)

    def _by_site(self) -> Iterator[Picture]:
        sizes = self.table[(self.table["site"] != ALL) & (self.table["records"] > 0)]
        largest = sizes.sort_values("records", ascending=False, kind="stable")["site"].tolist()
        sites, cut = canvas.first_panels(largest, "survival_curves.csv")
        if not sites:
            return
        whole, own = self._main[ALL, "", ""], [self._main[site, "", ""] for site in sites]
        keys = {"This site": Look("", 0).line | {"marker": ""}, site_name(ALL): {"color": GREY, "linewidth": 0.8}}
        figure, grid = canvas.panels(sites, self._time, canvas.fitted(self._measure, 170), height=110, keys=keys)
        for axes, curve in zip(grid, own, strict=True):
            axes.step(whole["time"], whole["estimate"], where="post", color=GREY, linewidth=0.8)
            draw_curve(axes, curve, Look("", 0))
        scale_axes(grid, [whole, *own], every=2)
        caption = f"The largest site is first. {_BANDS}{cut}"
        yield replace(canvas.finished(figure, "curves-by-site", f"{self._measure}, by site", caption), folded=True)

    def statements(self) -> Iterator[Statement]:
        if self._points.empty:
            return
        causes = ", and each cause’s cumulative incidence by the Aalen-Johansen method" * self.competes
        text = (
            f"Survival was estimated from all records by the Kaplan-Meier method{causes}, with pointwise 95% "
            "intervals on the log scale. Median follow-up was estimated by the reverse Kaplan-Meier method."
        )
        if self.view.tables.tables["log_rank"]["p"].notna().any():
            compared = "Subgroups’ cause-specific hazards" if self.competes else "Subgroups"
            text += f" {compared} were compared by log-rank tests, stratified by site."
        if self.view.hides_counts:
            least = self.view.min_count
            text += (
                f" For the curves, times were gathered into groups of at least {least} patients, and running counts"
                f" were rounded to multiples of {least}."
            )
        yield Statement("analyses", text)


def _reached(time: float) -> str:
    return "not reached" if math.isnan(time) else measured(time)
