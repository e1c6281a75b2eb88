"""`fedstudy explain`: why a saved model gives each record its risk."""

from pathlib import Path

import numpy as np

from fedstudy.explain.shapley import contrasts, shap_values
from fedstudy.predict.saved_model import Predictions, SavedModel
from fedstudy.predict.triage import as_text
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.seeds import generator

MAX_CONTRIBUTIONS = 5_000_000
TABLE, PAGE = "explanations.csv", "explanations.html"


def chosen_method(saved: SavedModel, asked: str | None) -> str:
    """Returns the way to explain a record that was asked for, or the usual one. Importance is not about a record."""
    possible = [method for method in saved.pipeline.schema.modality.explanations if method != "importance"]
    if asked and asked not in possible:
        remedy = f"Use {listing(possible, last='or')}."
        raise StudyError(Problem("--method", f"{asked} cannot explain this kind of model.", remedy))
    return asked or possible[0]


def explanations(saved: SavedModel, data: Path, source: Path | None) -> Predictions:
    """Returns SHAP values, with one row for each record and feature."""
    with saved.reading(data, source) as reading:
        parsed, columns = reading.parsed, saved.pipeline.schema.columns
    records = len(parsed.features)
    if not 0 < records * len(columns) <= MAX_CONTRIBUTIONS:
        cause = (
            f"There are {records:,} records, and 1 to {MAX_CONTRIBUTIONS // len(columns):,} can be explained at once."
        )
        raise StudyError(Problem(str(data), cause, "Give a file with the records of interest."))
    predictions = saved.predictions_of(reading, source)
    scored = (predictions.table["reason"] == "").to_numpy()
    each = predictions.table[["id", "predicted"]].assign(risk=np.nan, baseline=np.nan)
    each.insert(1, "row", np.arange(1, records + 1))
    each.insert(3, "class", "")
    contributions = np.full(parsed.features.shape, np.nan)
    if scored.any():
        outcome = saved.pipeline.schema.outcome
        binary = outcome.has_threshold
        about = np.array([1 if binary else outcome.strata.index(called) for called in each["predicted"][scored]])
        logits, rows = saved.logits(parsed.features[scored]), np.arange(len(about))
        inputs = saved.inputs(parsed.features[scored])
        values = shap_values(saved.model, saved.pipeline, saved.predictor, inputs, None, generator(0, "explain"))
        contributions[scored] = values[rows, :, about - binary]
        each.loc[scored, "class"] = np.array(outcome.strata)[about]
        each.loc[scored, "risk"] = outcome.risks(logits)[rows, about]
        each.loc[scored, "baseline"] = contrasts(logits)[rows, about - binary] - contributions[scored].sum(axis=1)
    texts = [
        as_text(column, value) for row in parsed.features for column, value in zip(columns.values(), row, strict=True)
    ]
    table = each.loc[each.index.repeat(len(columns))].assign(
        feature=list(columns) * records,
        value=texts,
        contribution=contributions.ravel(),
        filled=np.where(np.isnan(parsed.features) & scored[:, None], np.array(saved.triage.fills, object), "").ravel(),
        reason=predictions.table["reason"].to_numpy().repeat(len(columns)),
    )
    return Predictions(table.reset_index(drop=True), predictions.notices)


def write_beside(found: Predictions, folder: Path) -> Path:
    """Writes the table, and returns where its page goes. Only earlier explanations are replaced."""
    page, table = folder / PAGE, folder / TABLE
    if page.exists() and not table.exists():
        raise StudyError(Problem(str(page), "This exists already.", "Choose another folder with --out."))
    found.write(table)
    return page
