"""`fedstudy explain`: why a saved model gives each record its risk."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedstudy.data.records import Floats
from fedstudy.data.schema import Column
from fedstudy.evaluation.counts import log_probabilities
from fedstudy.evaluation.shapley import contrasts, shap_values
from fedstudy.experiment.saved_model import Predictions, SavedModel
from fedstudy.problems import Problem, StudyError
from fedstudy.seeds import generator

MAX_CONTRIBUTIONS = 5_000_000


def explanations(saved: SavedModel, data: Path, source: Path | None) -> Predictions:
    """One row for each record and feature."""
    parsed, columns = saved.read(data, source), saved.pipeline.schema.columns
    records = len(parsed.features)
    if not 0 < records * len(columns) <= MAX_CONTRIBUTIONS:
        cause = (
            f"There are {records:,} records, and 1 to {MAX_CONTRIBUTIONS // len(columns):,} can be explained at once."
        )
        raise StudyError(Problem(str(data), cause, "Give a file with the records of interest."))
    predictions, logits = saved.predictions_of(parsed, source), saved.logits(parsed)
    inputs, everyone = saved.inputs(parsed.features), np.arange(records)
    values = shap_values(saved.model, saved.pipeline, saved.predictor, inputs, None, generator(0, "explain"))
    binary = len(saved.classes) == 2
    about = (
        np.ones(records, dtype=int) if binary else predictions.table["predicted"].map(saved.classes.index).to_numpy()
    )
    values = values[everyone, :, about - binary]
    each = pd.DataFrame(
        {
            "id": predictions.table["id"],
            "row": everyone + 1,
            "predicted": predictions.table["predicted"],
            "class": np.array(saved.classes)[about],
            "risk": np.exp(log_probabilities(logits))[everyone, about],
            "baseline": contrasts(logits)[everyone, about - binary] - values.sum(axis=1),
        }
    )
    texts = np.array([_texts(column, own) for column, own in zip(columns.values(), parsed.features.T, strict=True)])
    table = each.loc[each.index.repeat(len(columns))].assign(
        feature=list(columns) * records, value=texts.T.ravel(), contribution=values.ravel()
    )
    return Predictions(table.reset_index(drop=True), predictions.notices)


def write_beside(found: Predictions, folder: Path) -> Path:
    """Writes the table, and returns where its page goes. Only earlier explanations are replaced."""
    page, table = folder / "explanations.html", folder / "explanations.csv"
    if page.exists() and not table.exists():
        raise StudyError(Problem(str(page), "This exists already.", "Choose another folder with --out."))
    found.write(table)
    return page


def _texts(column: Column, values: Floats) -> list[str]:
    return ["" if np.isnan(one) else column.levels[int(one)] if column.levels else f"{one:.12g}" for one in values]
