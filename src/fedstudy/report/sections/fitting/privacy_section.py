"""What the rules on small numbers, secure sums and differential privacy covered, and what they did not."""

import math
from typing import NamedTuple

from fedstudy.federation.secure_sum import LEAST_SITES, ring
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table, groups_of, rows_of
from fedstudy.report.view import View
from fedstudy.report.words import grouped, site_name


class Guarantee(NamedTuple):
    epsilon: float
    delta: float

    def __str__(self) -> str:
        equals = "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}"
        return f"ε{equals}{rounded_up(self.epsilon)} at δ{equals}{self.delta:g}"


def rounded_up(epsilon: float) -> str:
    """Rounds up, since rounding must not improve a guarantee."""
    return f"{math.ceil(round(epsilon * 100, 9)) / 100:,.2f}"


class Protections(Section):
    id, heading, reads = "privacy", "Privacy", "privacy"
    needs_arms = False

    def __init__(self, view: View) -> None:
        super().__init__(view)
        limits = view.record.disclosure
        # None if the run was older than the rules, switched them off, or had differential privacy in their place.
        self.training_limits = limits if limits and limits.min_count > 1 and not view.variant.privacy.dp else None

        self.covered = list(self.table["method"].unique())  # the arms that were trained with differential privacy
        # This is whom an epsilon is for. Results that name no patients were trained record by record.
        self.unit = "record" if self.table["patients"].isna().any() else "patient"

        # No mask hides pooled rows, a model that is passed on, or a total that has a row for each site.
        self.pooling = view.arms_where(lambda arm: arm.method.is_pooled)
        self.passing_models = view.arms_where(lambda arm: arm.method.passes_models)
        self.summing_by_site = view.arms_where(lambda arm: arm.model.sums_by_site and arm.method.takes_totals)
        # Under these settings, totals are taken over different sets of sites.
        partial = any(arm.method.samples_sites for arm in view.arms.values())
        self.changing_sites = ["leave_one_site_out"] * view.leaves_sites_out + ["participation below 1"] * partial

    @property
    def applies(self) -> bool:
        asked = self.view.variant.privacy
        return bool(asked.secure_sum or asked.dp or self.view.real or self.training_limits)

    def in_training(self) -> str:
        """Says what the rules on small numbers of patients did in training."""
        if (limits := self.training_limits) is None:
            return ""
        few = self.outcome_text.few_in_a_sum(limits.min_count)
        text = f"No sum that was used in training rested on fewer than {limits.min_rows} patients{few}."
        columns = (
            f" A level with fewer than {limits.min_count} training patients was merged into another, and a column in "
            "which so few differed from the rest was left out."
        )
        features = f" A feature of the images in which fewer than {limits.min_count} patients differed was left out."
        has_columns = self.view.schema.modality.columns_predict or bool(self.view.variant.predictors)
        return text + columns * has_columns + features * self.view.variant.embeds

    def in_figures(self) -> str:
        """Says what those rules did to the results."""
        return self.view.hides_counts * (
            "Small counts were hidden, with any figure that would give them away, and a site showed its own results "
            "only if enough patients were behind them."
        )

    def collusion(self) -> str:
        """Says how many sites the masks withstand. Runs from before the rules were masked among every pair."""
        sites = len(self.view.training)
        return ring.collusion(sites) if self.view.record.disclosure and sites >= LEAST_SITES else ""

    def of_one_model(self) -> Guarantee:
        return Guarantee(self.table["epsilon"].max(), self.table["delta"].max())

    def of_every_model(self) -> Guarantee:
        """Adds up each arm's total at its most exposed site. Such sums are valid for epsilon and delta together."""
        worst = self.table.groupby("method")[["total_epsilon", "delta"]].max()
        return Guarantee(worst["total_epsilon"].sum(), worst["delta"].sum())

    def budgets(self) -> Table:
        """Returns each site's budget. Arms whose figures are the same share their rows."""
        size, heading = ("patients", "Training patients") if self.unit == "patient" else ("rows", "Training rows")
        shown = ("site", "epsilon", "noise_multiplier", "sample_rate", "steps", size, "models", "total_epsilon")
        arms = grouped((tuple(rows_of(own, *shown)), arm) for (arm,), own in groups_of(self.table, "method").items())
        lines = []
        for sites, names in arms.items():
            lines.append(Row(", ".join(names), []))
            for site, epsilon, noise, rate, *counts, total in sites:
                texts = [rounded_up(epsilon), f"{noise:.2f}", f"{rate:.3g}", *(f"{count:,.0f}" for count in counts)]
                lines.append(Row(site_name(site), [Cell(text) for text in (*texts, rounded_up(total))]))
        columns = ["ε of one model", "Noise multiplier", "Sample rate", "Steps", heading, "Models", "ε of all"]
        return Table("Site", columns, lines)
