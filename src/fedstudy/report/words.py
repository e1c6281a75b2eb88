"""How the report writes numbers and names metrics."""

import math

from fedstudy.evaluation.comparison.intervals import ALPHA

DASH = "–"

_METRIC_NAMES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "f1": "F1",
    "mcc": "MCC",
    "brier": "Brier score",
    "loss": "log loss",
}
METRIC_MEANINGS = {
    "auroc": "how well a model ranks patients by risk: 0.5 is chance and 1 is perfect",
    "auprc": "the precision of a model, averaged over all levels of recall: 1 is perfect",
    "accuracy": "the share of records put in the right class",
    "balanced_accuracy": "the share of each class that is recognised, averaged over the classes",
    "sensitivity": "the share of cases that are found",
    "recall": "the share of cases that are found",
    "specificity": "the share of non-cases that are cleared",
    "precision": "the share of predicted cases that are cases",
    "f1": "the harmonic mean of precision and recall: 1 is perfect",
    "mcc": "the correlation of predicted and true classes: 0 is chance and 1 is perfect",
    "brier": "the mean squared error of the predicted risks: 0 is perfect",
    "loss": "a penalty for confident mistakes: 0 is perfect",
}
# With more than two classes, these are means over the classes.
BY_CLASS = ("auroc", "auprc", "sensitivity", "recall", "specificity", "precision", "f1")
THRESHOLD_FREE = ("auroc", "auprc", "brier", "loss")


def metric_name(metric: str) -> str:
    stem, _, mean = metric.rpartition("_")
    if mean in ("macro", "weighted"):
        return f"{mean} {metric_name(stem)}"
    return _METRIC_NAMES.get(metric, metric.replace("_", " "))


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def score(value: float) -> str:
    return DASH if math.isnan(value) else f"{value:z,.3f}".replace("-", "−")


def signed(value: float) -> str:
    """A difference. One that is not 0 never rounds to 0, since its side of 0 is the point."""
    if math.isnan(value):
        return DASH
    if abs(value) < 1e-9:
        return "0"
    places = 3 if abs(value) >= 0.0005 else -math.floor(math.log10(abs(value)))
    return f"{value:+,.{places}f}".replace("-", "−")


def p_value(p: float) -> str:
    if math.isnan(p):
        return DASH
    if p < 0.001:
        return "< 0.001"
    # Rounding must not carry it over the line that decides a verdict.
    return f"{min(p, ALPHA - 0.001):.3f}" if p < ALPHA else f"{p:.3f}"


def p_equals(p: float) -> str:
    return (f"p {p_value(p)}" if p < 0.001 else f"p = {p_value(p)}").replace(" ", "\N{NO-BREAK SPACE}")


def count(value: float) -> str:
    """A count, or a mean of counts. NaN is one that a site hides."""
    if math.isnan(value):
        return "hidden"
    if abs(value - round(value)) < 1e-9:
        return f"{round(value):,}"
    return f"{value:,.1f}" if value >= 0.05 else "< 0.1"


def percent(part: float, whole: float) -> str:
    text = f"{part / whole:.1%}"
    if 0 < part < whole and not math.isclose(part, whole):
        return {"0.0%": "< 0.1%", "100.0%": "> 99.9%"}.get(text, text)
    return text


def measured(value: float) -> str:
    """A clinical measurement, to three significant figures or to the unit."""
    if not value or not 1e-4 <= abs(value) < 1e12:
        return f"{value:z.3g}".replace("-", "−")
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0)}f}".replace("-", "−")
