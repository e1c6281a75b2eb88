"""Answers a checklist from the study, from [about], or by saying what the authors must supply."""

from collections.abc import Mapping
from typing import NamedTuple

from fedstudy.problems import listing
from fedstudy.report.paper.checklists import CLAIM, TRIPOD, Checklist, Item
from fedstudy.report.paper.methods_text import Methods
from fedstudy.report.sections.fitting import privacy_section as privacy
from fedstudy.report.sections.patients.table_one_section import CohortTables
from fedstudy.report.words import count

_NO_TEST = "No record was set aside for testing."


class Lacking(str):
    """A fact that leaves its item to the authors."""


class Answer(NamedTuple):
    item: Item
    found: str  # from the study
    written: str  # from [about]
    open: bool  # the authors have something to supply


def checklist_for(kind: str) -> Checklist:
    return TRIPOD if kind == "table" else CLAIM


def written(about: Mapping[str, str], key: str) -> str:
    """ethics_approval and aims serve for ethics and aim."""
    names = {name: name.casefold().replace("-", "_").replace(" ", "_") for name in about}
    exact = [name for name, plain in names.items() if plain in (key, f"{key}s", f"{key}_approval")]
    return about[exact[0]].strip() if exact else ""


def answers(facts: "Facts", about: Mapping[str, str]) -> list[Answer]:
    found = []
    for item in checklist_for(facts.view.kind).items:
        texts: list[str] = [getattr(facts, name)() for name in item.facts.split()]
        own, said = written(about, item.about) if item.about else "", " ".join(filter(None, texts))
        lacks = not own if item.about else not said or any(isinstance(text, Lacking) for text in texts)
        found.append(Answer(item, said, own, lacks))
    return found


class Facts(Methods):
    def centres(self) -> str:
        return "" if self.view.dealt else f"The sites were {listing(list(self.view.record.sites), most=30)}."

    def curation(self) -> str:
        removed = "removed" if self.view.settings["data"]["drop_duplicates"] else "counted, and kept"
        return (
            f"At every site, values outside a declared range or list of levels became missing, and duplicates were "
            f"{removed}. See Curation."
        )

    def tuning(self) -> str:
        return self.selection() or "No setting was tuned within this run."

    def by_site(self) -> str:
        if len(self.view.tested) < 2:
            return "Fewer than two sites were tested on, so differences between them were not measured."
        if len(self.view.showing) < 2:
            return "The sites were too small to show results of their own, so differences between them are not given."
        each = "Each site" if self.view.showing == self.view.tested else "Each site that was large enough"
        return f"{each} has its own results: see Results by site. spread.csv has their SD beyond chance."

    def updating(self) -> str:
        if self.view.settings["evaluation"]["final_fit"]:
            return "The saved models were fitted once more, on every record of the training sites, and not tested."
        return "No model was changed after it was tested."

    def predictions(self) -> str:
        where = "at the site that holds it" if self.view.real else "with the fitted preprocessing"
        return f"Each test record was scored {where}, by the code that fedstudy predict uses."

    def balancing(self) -> str:
        return self.imbalance() or "Classes were neither resampled nor weighted by their frequency."

    def output(self) -> str:
        return "A model gives a probability for each class, and a predicted class."

    def internal(self) -> str:
        inside = [site for site in self.view.tested if self.view.dealt or site not in self.view.unseen]
        if self.view.dealt and inside:
            return "Test patients came from the same source as those trained on."
        return f"Other patients of {listing(inside, most=30)} were tested on." if inside else "There was none."

    def external(self) -> str:
        if not self.view.tested:
            return _NO_TEST
        if self.view.dealt or not self.view.unseen:
            return "All test patients came from sources that were also trained on: there was no external test."
        return f"{listing(self.view.unseen, most=30)}: scored by models that were trained on none of their records."

    def flow(self) -> str:
        return f"{self.records()} See Patient flow, and Table 1 for the classes."

    def characteristics(self) -> str:
        if self.view.settings["data"]["columns"]:
            return "Table 1 has each column and its gaps, overall and at each site."
        return Lacking("Table 1 has only the classes. List age, sex and the like under [data.columns] to add them.")

    def comparability(self) -> str:
        if self.view.settings["data"]["split"]:
            return Lacking("Table 1 describes each site, and not each part of the fixed split.")
        apart = " Table 1 shows each site that was only tested on beside the others." * bool(self.view.unseen)
        drawn = "Within a site, test patients are a random draw." * (not self.view.external)
        return f"{drawn}{apart}".strip() if self.view.tested else _NO_TEST

    def numbers(self) -> str:
        parts = [f"{count(records)} for {part.lower()}" for part, records in CohortTables(self.view).parts().items()]
        return f"Records in a trial: {listing(parts)}. The confusion matrices count each part’s classes."

    def saved(self) -> str:
        odds = " Odds ratios are in coefficients.csv." * bool(len(self.view.tables.coefficients))
        kept = " Local models stay at their sites." * (self.view.real and bool(privacy.of_types(self.view, "local")))
        return f"Models and their preprocessing are in models/, for fedstudy predict.{kept}{odds}"

    def performance(self) -> str:
        if not self.view.tested:
            return Lacking(_NO_TEST)
        if self.subgroups() or self.view.kind != "table":
            return f"See Results by site{' and Results by subgroup' * bool(self.subgroups())}, with 95% intervals."
        return Lacking("See Results by site, with 95% intervals. For subgroups, set evaluation.subgroups.")

    def accuracy(self) -> str:
        every = "See Every metric for sensitivity and specificity with 95% intervals, and the ROC curves."
        return every if self.view.tested else Lacking(_NO_TEST)

    def cautions(self) -> str:
        return "The notices beside the answer and under Sample size are a start."

    def inputs(self) -> str:
        return "fedstudy predict treats a value outside its declared range or levels as missing, and says so."

    def disjoint(self) -> str:
        cohort = CohortTables(self.view)
        if self.view.settings["data"]["patient"] or cohort.flow("included") > cohort.flow("included", unit="patients"):
            return "The patient."
        return Lacking("The image: no two shared a patient id. Say whether a patient can have several.")

    def ensembles(self) -> str:
        arms = privacy.of_types(self.view, "ensemble")
        return f"In {listing(arms)}, the sites’ copies vote by a weighted sum of logits." if arms else "None was used."

    def robustness(self) -> str:
        trials, checks = self.view.record.trials, []
        checks += [f"{trials:,} trials with other splits or starting weights"] * (trials > 1)
        checks += ["leaving out each site"] * self.view.leaves_sites_out
        checks += ["subgroups"] * bool(self.subgroups())
        return f"Results are given over {listing(checks)}." if checks else Lacking("This variant has one trial.")

    def explained(self) -> str:
        return self.explanations() or "No explanation was asked for."

    def misses(self) -> str:
        where = "Each site’s own pictures show" if self.view.real else "Hits and misses shows"
        return f"See the confusion matrices. {where} the surest mistakes." if self.view.tested else _NO_TEST
