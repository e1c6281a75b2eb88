"""The setting `training.balance`, which evens out the classes in one site's training rows."""

from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedstudy.arrays import Floats, Ints
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.preprocess.neighbours import nearest_others
from fedstudy.problems import listing
from fedstudy.settings import Settings

_MISMATCH = 3.0  # how far apart two levels are, or a value and a gap


class Balance(Settings):
    method: Literal["downsample", "smote"] = "downsample"
    ratio: Annotated[float, Field(ge=0.1, le=100)] = 1.0  # controls to a case
    match: list[str] = []
    replace: bool = False
    neighbours: Annotated[int, Field(ge=1, le=100)] = 5
    prior_correction: bool = True

    @model_validator(mode="after")
    def _fits_its_method(self) -> Self:
        if self.method == "smote" and (self.match or self.replace):
            raise ValueError('SMOTE draws no controls. Remove `match` and `replace`, or set method = "downsample".')
        if self.method == "downsample" and self.neighbours != 5:
            raise ValueError('Only SMOTE has neighbours. Remove them, or set method = "smote".')
        return self

    def idle_keys(self) -> set[str]:
        """Returns the keys that have no effect beside the others, which a table of settings leaves out."""
        return set() if self.method == "smote" else {"neighbours"}

    def describe(self) -> str:
        """Returns a sentence for a paper's methods."""
        matched = f", matched on {listing(self.match, most=20)}" if self.match else ""
        how = "by SMOTE" if self.method == "smote" else "by downsampling"
        return (
            f"Each site’s training rows were balanced {how} to a ratio of {self.ratio:g} to 1{matched}, and "
            f"risks {'were' if self.prior_correction else 'were not'} corrected back to the true prevalence."
        )

    def describe_how(self) -> str:
        """Returns the words that follow "Each site balanced its classes" in the report."""
        if self.method == "smote":
            return "by making records between real ones (SMOTE)"
        matched = f"matched on {listing(self.match, most=12)}" if self.match else "at random"
        return f"by drawing controls {matched}, {'with' if self.replace else 'without'} replacement"


def case_class(counts: Ints) -> int:
    """Returns the class that counts as the cases: the last of two, or the rarest that is present of more."""
    return 1 if len(counts) == 2 else int(np.argmin(np.where(counts > 0, counts, np.inf)))


def balanced(rows: Rows, balance: Balance, schema: Schema, rng: np.random.Generator) -> tuple[Rows, Ints]:
    """Returns the rows to train on, and the given row that each comes from. From rows of one class it returns none."""
    counts = np.bincount(rows.labels, minlength=len(schema.outcome.strata))
    if np.count_nonzero(counts) < 2:
        return rows.take(counts[:0]), counts[:0]
    if balance.method == "smote":
        return _with_smote(rows, counts, balance, schema, rng)
    cases = np.flatnonzero(rows.labels == case_class(counts))
    columns = [list(schema.columns).index(name) for name in dict.fromkeys(balance.match)]
    points, drawn = _points(rows.features, schema, columns), [cases]
    for label in np.setdiff1d(np.flatnonzero(counts), case_class(counts)):
        controls = np.flatnonzero(rows.labels == label)
        wanted = max(round(balance.ratio * len(cases)), 1)
        if not balance.replace and wanted >= len(controls):
            drawn.append(controls)
        elif not columns:
            drawn.append(rng.choice(controls, wanted, replace=balance.replace))
        else:
            from fedstudy.preprocess.matching.controls import matches

            # Every case gets a first control before any gets a second.
            turns = np.resize(rng.permutation(cases), wanted)
            drawn.append(controls[matches(points[turns], points[controls], balance.replace, rng)])
    origins = np.sort(np.concatenate(drawn))
    return rows.take(origins), origins


def _points(features: Floats, schema: Schema, columns: list[int]) -> Floats:
    """Turns rows into points, with numbers in standard deviations, and levels and gaps `_MISMATCH` apart."""
    axes, kinds = [np.zeros(len(features))], list(schema.columns.values())
    for at in columns:
        values, gaps = features[:, at], np.isnan(features[:, at])
        if gaps.all():
            continue
        if kinds[at].type == "category" and not kinds[at].ordered:
            codes = np.where(gaps, -1, values)
            axes += [(codes == level) * _MISMATCH / np.sqrt(2) for level in np.unique(codes)]
        else:
            axes.append(np.where(gaps, 0, (values - np.nanmean(values)) / (np.nanstd(values) or 1)))
            axes += [gaps * _MISMATCH] if gaps.any() else []
    return np.column_stack(axes)


def _with_smote(
    rows: Rows, counts: Ints, balance: Balance, schema: Schema, rng: np.random.Generator
) -> tuple[Rows, Ints]:
    """Applies SMOTE-NC (Chawla et al. 2002), allowing gaps. A new row counts as the patient that it starts from."""
    points = _points(rows.features, schema, list(range(len(schema.columns))))
    features, origins = [rows.features], [np.arange(len(rows))]
    for label, count in enumerate(counts):
        wanted = round(counts.max() / max(balance.ratio, 1 if count == counts.max() else 0)) - count
        if count < 2 or wanted <= 0:
            continue
        members = np.flatnonzero(rows.labels == label)
        near = members[nearest_others(points[members], min(balance.neighbours, count - 1))]
        starts = np.resize(rng.permutation(count), wanted)
        start = rows.features[members[starts]]
        end = rows.features[near[starts, rng.integers(near.shape[1], size=wanted)]]
        made = start + rng.random((wanted, 1)) * np.nan_to_num(end - start)
        if schema.categories:
            # The levels are shuffled, so that a tied vote does not always go to the first level.
            levels = np.nan_to_num(rows.features[:, schema.categories], nan=-1).astype(np.int64) + 1
            codes = rng.permutation(levels.max() + 1)
            votes = np.argsort(codes)[_commonest(codes[levels[near]])][starts]
            made[:, schema.categories] = np.where(votes > 0, votes - 1, np.nan)
        features.append(made)
        origins.append(members[starts])
    order = np.argsort(np.concatenate(origins), kind="stable")
    origin = np.concatenate(origins)[order]
    return replace(rows.take(origin), features=np.concatenate(features)[order]), origin


def _commonest(votes: Ints) -> Ints:
    """Returns the commonest of the votes [row, voter, column] as [row, column], and the lowest of those that tie."""
    votes = np.sort(votes, axis=1)
    counts = np.stack([(votes == votes[:, [voter]]).sum(axis=1) for voter in range(votes.shape[1])], axis=1)
    return np.take_along_axis(votes, counts.argmax(axis=1)[:, None], axis=1)[:, 0]
