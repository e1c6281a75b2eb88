"""The Privacy section: what differential privacy and secure sums covered, and what they did not."""

import math
from typing import Any, NamedTuple

from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import View, groups_of, rows_of, site_name


class Guarantee(NamedTuple):
    epsilon: float
    delta: float

    def __str__(self) -> str:
        return f"ε = {rounded_up(self.epsilon)} at δ = {self.delta:g}".replace(
            " = ", "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}"
        )


def rounded_up(epsilon: float) -> str:
    """Rounding must not improve a guarantee."""
    return f"{math.ceil(round(epsilon * 100, 9)) / 100:,.2f}"


def settings(view: View) -> dict[str, Any]:
    """The protections of [privacy] that are on."""
    given = view.settings.get("privacy", {})
    return {key: given[key] for key in ("secure_sum", "dp") if given.get(key)}


def covered(view: View) -> list[str]:
    return list(view.tables.privacy["method"].unique())


def unit(view: View) -> str:
    """Whom an epsilon is for. Results that name no patients were trained record by record."""
    return "record" if view.tables.privacy["patients"].isna().any() else "patient"


def of_one_model(view: View) -> Guarantee:
    table = view.tables.privacy
    return Guarantee(table["epsilon"].max(), table["delta"].max())


def of_every_model(view: View) -> Guarantee:
    """Each arm's total at its most exposed site, added up. Such sums are valid for epsilon and delta together."""
    worst = view.tables.privacy.groupby("method")[["total_epsilon", "delta"]].max()
    return Guarantee(worst["total_epsilon"].sum(), worst["delta"].sum())


def budgets(view: View) -> Table:
    """Arms whose figures are the same share their rows."""
    arms: dict[tuple[tuple[Any, ...], ...], list[str]] = {}
    size, heading = ("patients", "Training patients") if unit(view) == "patient" else ("rows", "Training rows")
    shown = ("site", "epsilon", "noise_multiplier", "sample_rate", "steps", size, "models", "total_epsilon")
    for (arm,), table in groups_of(view.tables.privacy, "method").items():
        arms.setdefault(tuple(rows_of(table, *shown)), []).append(arm)
    lines = []
    for sites, names in arms.items():
        lines.append(Row(", ".join(names), []))
        for site, epsilon, noise, rate, *counts, total in sites:
            texts = [rounded_up(epsilon), f"{noise:.2f}", f"{rate:.3g}", *(f"{count:,.0f}" for count in counts)]
            lines.append(Row(site_name(site), [Cell(text) for text in (*texts, rounded_up(total))]))
    columns = ["ε of one model", "Noise multiplier", "Sample rate", "Steps", heading, "Models", "ε of all"]
    return Table("Site", columns, lines)


def of_types(view: View, *types: str) -> list[str]:
    return [name for name, arm in view.arms.items() if arm.settings["method"]["type"] in types]


def with_site_intercepts(view: View) -> list[str]:
    return [name for name in of_types(view, "exact") if view.arms[name].settings["model"].get("site_intercepts")]


def changing_sites(view: View) -> list[str]:
    """The settings under which totals are taken over different sets of sites."""
    partial = any(arm.settings["method"].get("participation", 1) < 1 for arm in view.arms.values())
    causes = {"leave_one_site_out": view.settings["evaluation"]["leave_one_site_out"], "participation below 1": partial}
    return [cause for cause, applies in causes.items() if applies]
