"""The first screen of a variant's report: how good the model is, whom training together helps, and the doubts."""

import math
from itertools import accumulate

from fedstudy.data.cohort.simulate import HOLDOUT
from fedstudy.problems import counted, listing
from fedstudy.report.section import Section
from fedstudy.report.sections.findings.answer_text import UNTESTED, answer, further_findings, verdict_of, with_interval
from fedstudy.report.sections.findings.quality_text import Quality, new_hospital_doubt, unknown_patients_doubt
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import View
from fedstudy.report.words import grouped, joined, natural_order, site_name
from fedstudy.study.study import MEAN

_MOST_SITES = 3  # with more sites, the ranking shows only the overall result
_DOUBTS_WORDS = 130
_WHAT_IT_ADDS = {"image": "What does the image add, and where?", "columns": "What do the columns add, and where?"}
_AT_SITES = {
    "better": "{} was better",
    "worse": "{} was worse",
    "equivalent": "they were equivalent",
    "unclear": "the data cannot tell",
    UNTESTED: "there was no verdict",
}


class Answers(Section):
    id = "answer"
    judging, doubting = "How good is the model?", "What should make me doubt this?"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.overall, self.further = answer(view, MEAN), further_findings(view)
        self.withholding = [site for site in view.tested if site not in view.showing]
        self.hospitals = [answer(view, site) for site in sorted(view.record.sites, key=natural_order)]
        self.quality = Quality(self.outcome_text)

    @property
    def question(self) -> str:
        view = self.view
        if view.pairs and not view.asks(view.pairs[0]):
            return "Which arm is better, and where?"
        if view.pairs and (added := view.added(view.pairs[0])):
            return _WHAT_IT_ADDS[added]
        updates = view.pairs and view.role(view.pairs[0][0]) == "updated"
        return f"Does {'updating it' if updates else 'training together'} help, and whom?"

    def findings(self) -> dict[str, list[str]]:
        """Returns the answers to the first two questions as plain sentences. They quote no site's own figure."""
        quality = [f"{heading}. {text}" for heading, text in self.quality.by_heading().items()]
        lead = [f"This is {self.view.label(self.view.lead)}."] * self.quality.known
        compared = [f"{one.size} {one.certainty}" for one in self.overall.findings]
        return {
            self.judging: [joined(self.quality.headline(), *lead), *quality],
            self.question: [self.overall.headline, *compared, *filter(None, [self.whom()])],
        }

    def whom(self) -> str:
        """Counts the hospitals by their verdict in the first comparison."""
        view = self.view
        if not view.pairs or view.is_contest or len(view.tested) < 2 or not view.showing:
            return ""
        pair, clauses = view.leading[0], []
        sites = grouped((verdict_of(view.comparisons[site, pair]), site) for site in view.showing)
        for verdict, words in _AT_SITES.items():
            if own := sites.get(verdict):
                named = f" ({listing(own, 4)})" * (verdict in ("better", "worse"))
                clauses.append(f"{words.format(pair[0])} at {len(own):,}{named}")
        clauses += [f"{len(self.withholding):,} showed no result"] * bool(self.withholding)
        return f"Of {len(view.tested):,} tested hospitals, against {pair[1]}: {'; '.join(clauses)}."

    def doubts(self) -> tuple[list[str], list[str]]:
        """Returns each kind of doubt once, the gravest first: those that the first screen holds, and the rest."""
        view = self.view
        stated = [one.text for one in view.statements if one.topic == "cautions"]
        found = [*view.curated.cautions(), *self.overall.cautions, *unknown_patients_doubt(view)]
        found += [
            *view.notices("design"),
            *stated,
            *new_hospital_doubt(view),
            *self.outcome_text.distortions(),
            *view.notices("size"),
            *view.notices("values"),
        ]
        found = list(dict.fromkeys(found))
        room = max(sum(total <= _DOUBTS_WORDS for total in accumulate(len(text.split()) for text in found)), 2)
        return found[:room], found[room:]

    def result_at(self, site: str) -> str:
        """Says how good the study's model is at one site, where that has not been said by comparing it."""
        view = self.view
        if site not in view.showing or not view.pairs:
            return ""
        names = dict.fromkeys([self.quality.metric, *self.outcome_text.calibration_metrics()])
        found = {name: view.summary[view.lead, site, name] for name in names if name}
        each = [
            f"{view.title(name)} {with_interval(view, one, name, '')}"
            for name, one in found.items()
            if not math.isnan(one.mean)
        ]
        return f"For {view.lead}, with 95% intervals: {'; '.join(each)}." * bool(each)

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
