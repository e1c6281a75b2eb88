"""What multiple imputation did, and how much each of a regression's terms owes to it."""

from collections.abc import Iterator

from fedstudy.methods.method import ALL, Arm
from fedstudy.preprocess.imputation.chained_equations import PASSES
from fedstudy.preprocess.imputation.outcome_predictors import outcome_words
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of
from fedstudy.report.words import grouped

_MOST_TABLES = 24
_NOISY = 0.2  # a Monte Carlo error of this share of the standard error can change a conclusion


class ImputedTerms(Section):
    id, heading, reads = "imputation", "Missing information", "imputation"

    @property
    def arms(self) -> list[Arm]:
        arms = self.view.variant.arms.values()
        return [arm for arm in arms if arm.preprocess.imputes_by_models and not arm.method.fixed_model]

    @property
    def applies(self) -> bool:
        return bool(self.arms)

    @property
    def is_noisy(self) -> bool:
        shared = self.table[self.table["site"] == ALL]
        return bool((shared["monte_carlo_error"] > _NOISY * shared["std_error"]).any())

    def tables(self) -> list[Table]:
        """Returns a table for every shared fit, and then for the sites' own while there is room."""
        fits, tables = groups_of(self.table[self.table["kind"] == "slope"], "method", "site"), []
        headings = ["Missing information", "Monte Carlo error, of the standard error", "Degrees of freedom"]
        for arm, site in sorted(fits, key=lambda key: (key[1] != ALL, self.view.role(key[0]) != "federated")):
            terms, rows = fits[arm, site], []
            for (outcome,), own in groups_of(terms, "class").items():
                rows += [Row(outcome, [])] * (terms["class"].nunique() > 1)
                each = rows_of(own, "term", "missing_information", "monte_carlo_error", "std_error", "df")
                rows += [
                    Row(term, [Cell(f"{lost:.0%}"), Cell(f"{noise / error:.0%}"), Cell(f"{df:,.0f}")])
                    for term, lost, noise, error, df in each
                ]
            caption = self.view.label(arm) + ("" if site == ALL else f" at {site}")
            tables.append(Table("Term", headings, rows, caption=caption))
        return tables[: max(_MOST_TABLES, sum(site == ALL for _, site in fits))]

    def statements(self) -> Iterator[Statement]:
        yield Statement(
            "gaps",
            "Each column with gaps had a normal or multinomial logistic model, with a random intercept for each site, "
            f"on the other predictors and {outcome_words(self.view.outcome)}. The models were refitted from sums in "
            f"{PASSES} cycles, and each chain drew its own parameters. Numbers were kept within any declared range.",
            [arm.name for arm in self.arms],
        )
        pooled = ((arm.preprocess.imputations, arm.name) for arm in self.arms if arm.model.gives_coefficients)
        for count, arms in grouped(pooled).items():
            yield Statement(
                "gaps",
                f"Regressions ({self.view.named(arms)}) were fitted on each of {count} completed training sets, with "
                "any splines and products derived afterwards, and pooled by Rubin’s rules with Barnard-Rubin degrees "
                "of freedom. Joint tests were pooled by the D1 statistic.",
                arms,
            )
        if alone := [arm.name for arm in self.arms if _fits_alone(arm)]:
            text = f"For a site’s own fit ({self.view.named(alone)}), that site alone imputed its rows."
            yield Statement("gaps", text, alone)
        if others := [arm.name for arm in self.arms if not arm.model.gives_coefficients]:
            text = f"Other models ({self.view.named(others)}) were trained once, on rows filled as scored ones were."
            yield Statement("gaps", text, others)
        yield Statement(
            "cautions",
            "The imputation assumed that values were missing at random, given the site, the outcome and the other "
            "predictors.",
            [arm.name for arm in self.arms],
        )


def _fits_alone(arm: Arm) -> bool:
    """Whether each site fits a model of its own from the start, to use it or to have its estimates pooled."""
    own_model = any(task.release == "model" for task in arm.tasks)
    return own_model and not (arm.method.is_pooled or arm.method.passes_models)
