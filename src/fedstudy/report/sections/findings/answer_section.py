"""The section that opens a variant's report: its answer overall, and at each hospital."""

import math

from fedstudy.data.cohort.simulate import HOLDOUT
from fedstudy.problems import counted, listing
from fedstudy.report.section import Section
from fedstudy.report.sections.findings.answer_text import answer, further_findings, verdict_of
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import View
from fedstudy.report.words import grouped, site_name
from fedstudy.study.study import MEAN

_MOST_SITES = 3  # with more sites, the ranking shows only the overall result


class Answers(Section):
    id = "answer"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.overall, self.further = answer(view, MEAN), further_findings(view)
        self.withholding = [site for site in view.tested if site not in view.showing]
        # These sites were never meant to have a result, though others were.
        self.only_training = [site for site in view.training if view.tested and site not in view.reported]
        silent = {*self.only_training, *self.withholding}
        self.hospitals = [answer(view, site) for site in view.record.sites if site not in silent]
        self.sites_by_headline = grouped((one.headline, one.site) for one in self.hospitals)

    def setting(self) -> str:
        """Says where the results come from, for a study that tests only where it did not train."""
        view, simulate = self.view, self.view.simulate
        apart, training = listing(view.only_tested), counted(len(view.training), "hospital")
        if view.leaves_sites_out:
            also = f" No model at all was trained on {apart}." if apart else ""
            return f"Each of {training} was left out in turn, and scored by models that never saw it.{also}"
        text = f"The models were trained at {training} and tested only at {apart}, which they never saw."
        if simulate and simulate.holdout:
            text += f" The site {HOLDOUT} is no other hospital: its patients were set aside from the same source."
        return text

    def ranking(self) -> Table:
        """Returns the arms in the order of their overall result, for a study that is a contest of models."""
        view, reference, rows = self.view, self.view.record.references[0], []
        sites = view.with_overall(MEAN) if len(view.showing) <= _MOST_SITES else [MEAN]
        for arm in view.ranked:
            cells = [view.estimate(arm, site, view.metric) for site in sites]
            if arm == reference:
                cells.append(Cell("the reference", style="quiet"))
            else:
                one = view.against(MEAN, arm, reference)
                size = "" if math.isnan(one.difference) else view.scale().signed(one.difference)
                cells.append(Cell(verdict_of(one), size, style="" if one.verdict == "unclear" else "strong"))
            rows.append(Row(arm, cells))
        spread = "mean (SD over trials)" if view.record.trials > 1 else "from one trial,"
        caption = f"{view.heading()}, {spread} above its 95% interval"
        caption += "" if view.higher_is_better else ". Lower is better"
        return Table("Arm", [*map(site_name, sites), f"Overall, against {reference}"], rows, caption=caption)
