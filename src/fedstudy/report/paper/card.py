"""A model card (Mitchell et al. 2019): what one arm's saved model is, how well it did, and what is not known."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fedstudy.problems import listing
from fedstudy.report.paper.checklist_answers import Facts, written
from fedstudy.report.paper.methods_text import method
from fedstudy.report.sections.findings.results_section import estimate
from fedstudy.report.sections.findings.subgroup_section import Subgroups
from fedstudy.report.sections.fitting import privacy_section as privacy
from fedstudy.report.sections.fitting.design_section import distortions, saved_models
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import View, site_name
from fedstudy.report.words import capital, metric_name
from fedstudy.runner.planning.sample_size import FEW_EVENTS
from fedstudy.study.study import MEAN

CARD = "card.html"
_METRICS = ("auroc", "sensitivity", "specificity", "brier", "calibration_slope")


def leading_arm(view: View) -> str:
    """The one that the answer is about, and not the one that happened to score best."""
    return view.pairs[0][0] if view.pairs else next(iter(view.arms))


@dataclass(frozen=True)
class Card:
    study: View
    arm: str
    libraries: dict[str, str]
    about: Mapping[str, str]

    @property
    def _facts(self) -> Facts:
        return Facts(replace(self.study, arms={self.arm: self.study.arms[self.arm]}), self.libraries)

    def headings(self) -> dict[str, str]:
        """Empty where the authors must say."""
        facts, arm = self._facts, self.study.arms[self.arm]
        each = " Each site has a model of its own." * (arm.kind in ("local", "transfer"))
        sentences = {
            "Model": [facts.model(), f"It came from {method(arm)}.{each}"],
            "Intended use": [written(self.about, "intended_use")],
            "Input": [facts.predictors(), facts.gaps(), facts.preprocessing()],
            "Output": [facts.outcome(), facts.output(), facts.threshold()],
            "Patients": [facts.sites(), facts.records(), written(self.about, "eligibility"), facts.events()],
            "Training": [facts.training(), facts.imbalance(), facts.choice(), facts.selection(), facts.privacy()],
            "Saved weights": [saved_models(self.study)],
            "Testing": [facts.splits(), facts.external()],
            "Limits": [*self._limits(facts), written(self.about, "limitations")],
            "Software": [facts.software()],
        }
        return {
            heading: " ".join(filter(None, own)) for heading, own in sentences.items() if any(own) or "use" in heading
        }

    def _limits(self, facts: Facts) -> Iterator[str]:
        view = self.study
        yield "This is a research model. The study does not show that it is safe or useful in care."
        if view.tested and (
            view.record.trials > 1 or view.settings["evaluation"]["final_fit"] or view.leaves_sites_out
        ):
            yield "The figures are of models that were trained in the same way, and not of the saved weights alone."
        yield from distortions(facts.view)
        yield from (text for text in view.notices("design") if text.startswith(FEW_EVENTS))
        if not facts.subgroups():
            yield "It was not tested within subgroups, so it may serve some patients worse than others."
        if not (view.real and self.arm in privacy.covered(view)):
            yield "Its weights can reveal something of the patients that it was trained on."

    def inputs(self) -> Table:
        rows = []
        for name, column in self.study.settings["data"]["columns"].items() if self.study.kind == "table" else ():
            span = " to ".join(f"{end:g}" for end in column["range"]) if column["range"] else "any number"
            values = listing(column["levels"], most=20, last="or") or f"{span} {column['unit'] or ''}".strip()
            rows.append(Row(name, [Cell(values, style="prose")]))
        return Table("Column", ["Values"], rows)

    def performance(self) -> list[Table]:
        view, metrics = self.study, list(dict.fromkeys([self.study.metric, *_METRICS]))
        rows = [
            Row(site_name(site), [estimate(view, self.arm, site, metric) for metric in metrics])
            for site in view.with_overall(MEAN)
        ]
        caption = "On test records: mean (SD over trials) above the 95% interval"
        by_site = Table("Site", [capital(metric_name(metric)) for metric in metrics], rows, caption=caption)
        subgroups = Subgroups(self._facts.view)
        return [by_site] * bool(rows) + (subgroups.tables(view.metric) if subgroups.levels else [])
