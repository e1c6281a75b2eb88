"""What the rules on small numbers of patients did in a run, for the Privacy section and the methods."""

from fedstudy.report.view import View
from fedstudy.results.variant_record import Disclosure


def training_limits(view: View) -> Disclosure | None:
    """None if the run was older than the rules, switched them off, or had differential privacy in their place."""
    limits = view.record.disclosure
    return limits if limits and limits.min_count > 1 and not view.settings.get("privacy", {}).get("dp") else None


def in_training(view: View) -> str:
    if (limits := training_limits(view)) is None:
        return ""
    text = (
        f"No sum that was used in training rested on fewer than {limits.min_rows} patients, or on fewer than "
        f"{limits.min_count} of a class that it held."
    )
    if view.kind != "table":
        return text
    return (
        f"{text} A level with fewer than {limits.min_count} training patients was merged into another, and a column "
        "in which so few differed from the rest was left out."
    )


def in_figures(view: View) -> str:
    if not (view.real and view.record.disclosure and view.min_count > 1):
        return ""
    return (
        "Small counts were hidden, with any figure that would give them away, and a site showed its own results only "
        "if enough patients were behind them."
    )
