"""A model card (Mitchell et al. 2019): what one arm's saved model is, how well it did, and what is not known."""

from collections.abc import Iterator

from fedstudy.problems import listing
from fedstudy.report.paper.closing_sections import Facts, written
from fedstudy.report.section import Section
from fedstudy.report.sections.findings.subgroup_section import Subgroups
from fedstudy.report.sections.fitting.design_section import StudyDesign
from fedstudy.report.sections.fitting.privacy_section import Protections
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import View
from fedstudy.report.words import joined, site_name
from fedstudy.results.run_record import FEW_EVENTS
from fedstudy.study.study import MEAN

CARD = "card.html"


class Card(Section):
    id, heading = "card", "Model card"

    def __init__(self, view: View, arm: str = "") -> None:
        """By default it is of the arm that the answer is about, and not of the one that happened to score best."""
        super().__init__(view)
        self.arm = arm or (view.pairs[0][0] if view.is_contest else view.lead)
        self._alone = view.of_arm(self.arm)

    def by_heading(self) -> dict[str, str]:
        """Returns the card's paragraphs. That on the intended use is empty until the authors write it."""
        facts, about = Facts(self._alone), self.view.about
        each = " Each site has a model of its own." * (self.view.role(self.arm) in ("local", "transfer"))
        if self.view.arms[self.arm].method.personalises and not self.view.external:
            each = " The figures at sites that trained are of their own models, and not of the one that others get."
        sentences = {
            "Model": [facts.say("model"), f"It came from {self.view.arms[self.arm].describe_method()}.{each}"],
            "Intended use": [written(about, "intended_use")],
            "Input": [facts.say("predictors gaps preprocessing")],
            "Output": [facts.say("outcome output threshold")],
            "Patients": [facts.sites(), facts.records(), written(about, "eligibility"), facts.events()],
            "Training": [facts.training(), facts.imbalance(), facts.choice(), facts.selection(), facts.privacy()],
            "Saved weights": [StudyDesign(self.view).saved_models()],
            "Testing": [facts.splits(), facts.external()],
            "Limits": [*self._limits(facts), written(about, "limitations")],
            "Software": [facts.software()],
        }
        return {heading: joined(*own) for heading, own in sentences.items() if any(own) or heading == "Intended use"}

    def _limits(self, facts: Facts) -> Iterator[str]:
        view = self.view
        yield "This is a research model. The study does not show that it is safe or useful in care."
        if view.tested and (view.record.trials > 1 or view.evaluation.final_fit or view.leaves_sites_out):
            yield "The figures are of models that were trained in the same way, and not of the saved weights alone."
        yield from facts.outcome_text.distortions()
        yield from facts.outcome_text.limits()
        yield from (text for text in view.notices("design") if text.startswith(FEW_EVENTS))
        yield from facts.on("cautions")[1:]  # the first only points to the report
        if not facts.subgroups():
            yield "It was not tested within subgroups, so it may serve some patients worse than others."
        if not (view.real and self.arm in Protections(view).covered):
            yield "Its weights can reveal something of the patients that it was trained on."

    def inputs(self) -> Table:
        rows = []
        for name, column in self.view.arms[self.arm].pipeline(self.view.schema).schema.predictors.items():
            span = " to ".join(f"{end:g}" for end in column.range) if column.range else "any number"
            values = listing(column.levels, most=20, last="or") or f"{span} {column.unit or ''}".strip()
            rows.append(Row(name, [Cell(values, style="prose")]))
        return Table("Column", ["Values"], rows)

    def performance(self) -> list[Table]:
        view, metrics = self.view, list(dict.fromkeys([self.view.metric, *self.outcome_text.card_metrics]))
        rows = [
            Row(site_name(site), [view.estimate(self.arm, site, metric) for metric in metrics])
            for site in view.with_overall(MEAN)
        ]
        caption = "On test records: mean (SD over trials) above the 95% interval"
        by_site = Table("Site", list(map(view.heading, metrics)), rows, caption=caption)
        subgroups = Subgroups(self._alone)
        return [by_site] * bool(rows) + (subgroups.tables(view.metric) if subgroups.applies else [])
