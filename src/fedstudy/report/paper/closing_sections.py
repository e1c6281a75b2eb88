"""The sections that close the page: the checklist, what the authors wrote, and what the folder holds."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fedstudy.problems import listing
from fedstudy.report.paper.checklists import CHECKLISTS, Item
from fedstudy.report.paper.methods_text import Methods
from fedstudy.report.section import StudySection
from fedstudy.report.sections.patients.cohort_sections import PatientFlow
from fedstudy.report.view import View
from fedstudy.report.words import count, joined
from fedstudy.results.results_folder import TABLES

_NO_TEST = "No record was set aside for testing."


class Lacking(str):
    """A fact that does not settle its item, so that the authors still have to add to it."""


class Answer(NamedTuple):
    item: Item
    found: str  # from the study
    written: str  # from [about]
    open: bool  # the authors have something to supply


def written(about: Mapping[str, str], key: str) -> str:
    """Returns what [about] says under a key, or under a variant of it such as ethics_approval or aims."""
    keys = key, f"{key}s", f"{key}_approval"
    return next((text.strip() for name, text in about.items() if re.sub("[- ]", "_", name.casefold()) in keys), "")


class ChecklistAnswers(StudySection):
    id = "checklist"

    def __init__(self, views: list[View]) -> None:
        super().__init__(views)
        self.checklist = CHECKLISTS[self.view.schema.modality.checklist]
        self.heading = f"The {self.checklist.name} checklist"

    def answers(self) -> list[Answer]:
        facts, found = Facts(self.view), []
        for item in self.checklist.items:
            texts = [text for topic in item.facts.split() for text in facts.on(topic)]
            own, said = item.about and written(self.view.about, item.about), joined(*texts)
            lacks = not own if item.about else not said or any(isinstance(text, Lacking) for text in texts)
            found.append(Answer(item, said, own, lacks))
        return found


class Facts(Methods):
    """Adds to the sentences of the methods text those that only a checklist or a model card asks for."""

    def centres(self) -> str:
        return "" if self.view.dealt else f"The sites were {listing(list(self.view.record.sites), most=30)}."

    def curation(self) -> str:
        removed = "removed" if self.view.schema.drop_duplicates else "counted, and kept"
        return (
            f"At every site, values outside a declared range or list of levels became missing, and duplicates were "
            f"{removed}. See Curation."
        )

    def tuning(self) -> str:
        tuned = [arm.name for arm in self.view.modelled if arm.model.tunes]
        penalties = f"For {listing(tuned, most=100)}, the penalty was chosen in the training rows." * bool(tuned)
        return joined(self.selection(), penalties) or "No setting was tuned within this run."

    def frozen(self) -> str:
        return self._by_arm(lambda arm: arm.preprocess.describe_network())

    def by_site(self) -> str:
        if len(self.view.tested) < 2:
            return "Fewer than two sites were tested on, so differences between them were not measured."
        if len(self.view.showing) < 2:
            return "The sites were too small to show results of their own, so differences between them are not given."
        each = "Each site" if self.view.showing == self.view.tested else "Each site that was large enough"
        return f"{each} has its own results: see Results by site. spread.csv pools them."

    def updating(self) -> str:
        if arms := self.view.arms_where(lambda arm: arm.method.role == "updated"):
            return f"The existing model was updated in {listing(arms)}, on training records only. See Table 2."
        if self.view.evaluation.final_fit:
            return "The saved models were fitted once more, on every record of the training sites, and not tested."
        return "No model was changed after it was tested."

    def predictions(self) -> str:
        where = "at the site that holds it" if self.view.real else "with the fitted preprocessing"
        return f"Each test record was scored {where}, by the code that fedstudy predict uses."

    def balancing(self) -> str:
        return self.imbalance() or self.outcome_text.unbalanced

    def output(self) -> str:
        return self.outcome_text.output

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
        return f"{self.records()} See Figure 1, and Table 1 for {self.outcome_text.in_table_one}."

    def characteristics(self) -> str:
        if self.view.schema.columns:
            return "Table 1 has each column and its gaps, overall and at each site."
        only = self.outcome_text.in_table_one
        return Lacking(f"Table 1 has only {only}. List age, sex and the like under [data.columns] to add them.")

    def comparability(self) -> str:
        if self.view.schema.split:
            return Lacking("Table 1 describes each site, and not each part of the fixed split.")
        apart = " Table 1 shows each site that was only tested on beside the others." * bool(self.view.unseen)
        drawn = "Within a site, test patients are a random draw." * (not self.view.external)
        return f"{drawn}{apart}".strip() if self.view.tested else _NO_TEST

    def numbers(self) -> str:
        parts = [f"{count(records)} for {part.lower()}" for part, records in PatientFlow(self.view).parts().items()]
        by_class = " The confusion matrices count each part’s classes." * bool(len(self.view.tables.confusion))
        return f"Records in a trial: {listing(parts)}.{by_class}"

    def saved(self) -> str:
        alone = self.view.real and any(arm.method.is_solitary for arm in self.view.arms.values())
        staying = " Local models stay at their sites." * alone
        if self.view.real and (personal := self.view.arms_where(lambda arm: arm.method.personalises)):
            staying += f" The sites’ own models of {listing(personal)} stay there."
        return f"Models and their preprocessing are in models/, for fedstudy predict.{staying}"

    def performance(self) -> str:
        if not self.view.tested:
            return (
                "See Table 2, which is corrected for optimism." if len(self.view.tables.optimism) else Lacking(_NO_TEST)
            )
        if self.subgroups() or not self.view.schema.modality.columns_predict:
            return f"See Results by site{' and Results by subgroup' * bool(self.subgroups())}, with 95% intervals."
        return Lacking("See Results by site, with 95% intervals. For subgroups, set evaluation.subgroups.")

    def accuracy(self) -> str:
        return self.outcome_text.accuracy if self.view.tested else Lacking(_NO_TEST)

    def cautions(self) -> str:
        return joined("The doubts at the top of this report are a start.", *self.outcome_text.limits())

    def inputs(self) -> str:
        return (
            "fedstudy predict does not score a record with too many gaps, or with an impossible value such as a "
            "number outside its declared range, and says why. For any other record, it says what it filled in."
        )

    def disjoint(self) -> str:
        if self.view.schema.has_ids or self.view.has_repeats:
            return "The patient."
        return Lacking("The image: no two shared a patient id. Say whether a patient can have several.")

    def ensembles(self) -> str:
        arms = self.view.arms_where(lambda arm: arm.method.has_votes)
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
        matrices = "See the confusion matrices. " * bool(len(self.view.tables.confusion))
        return f"{matrices}{where} the worst mistakes." if self.view.tested else _NO_TEST


class About(StudySection):
    id, heading = "about", "About the study"
    needs_arms = False

    @property
    def applies(self) -> bool:
        return bool(self.view.about)


class Files(StudySection):
    id, heading = "files", "Files in this folder"
    needs_arms = False

    def tables(self) -> dict[str, str]:
        """Describes each table that the folder has, by its file."""
        folder = self.view.tables.folder
        return {table.file: table.description.replace("`", "") for table in TABLES if (folder / table.file).is_file()}

    @property
    def has_pictures(self) -> bool:
        return not self.view.real and any(view.schema.modality.gallery for view in self.views)
