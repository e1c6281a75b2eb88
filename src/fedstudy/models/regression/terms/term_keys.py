"""The keys `splines` and `interactions` of [model], and the columns of a design that they ask for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator, model_validator

from fedstudy.arrays import Ints
from fedstudy.data.schema import Schema
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.terms.spline_basis import FEWEST_KNOTS
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import Problem, listing, suggest
from fedstudy.settings import Settings

MOST_KNOTS = 10


class Spline(Settings):
    column: str
    knots: int | list[float] = 4  # how many to place at quantiles, or the knots themselves

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_enough(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given

    @field_validator("knots", mode="before")
    @classmethod
    def _a_count_or_rising_values(cls, given: Any) -> Any:
        rises = isinstance(given, list) and all(type(one) in (int, float) for one in given) and _rises(given)
        count = len(given) if rises else given
        if type(count) is int and FEWEST_KNOTS <= count <= MOST_KNOTS:
            return given
        raise ValueError(
            f"A spline has {FEWEST_KNOTS} to {MOST_KNOTS} knots. Give their number, or their values in rising order."
        )

    @property
    def count(self) -> int:
        return self.knots if isinstance(self.knots, int) else len(self.knots)

    def describe(self) -> str:
        if isinstance(self.knots, int):
            return f"{self.column} ({self.knots} knots at quantiles of the training rows)"
        return f"{self.column} (knots at {listing([f'{knot:.10g}' for knot in self.knots], most=MOST_KNOTS)})"


def _rises(values: list[float]) -> bool:
    return bool(np.isfinite(values).all()) and values == sorted(set(values))


class TermKeys(Settings):
    splines: Annotated[list[Spline], Field(max_length=100)] = []
    interactions: Annotated[list[list[str]], Field(max_length=100)] = []

    @field_validator("splines")
    @classmethod
    def _one_for_a_column(cls, splines: list[Spline]) -> list[Spline]:
        columns = [spline.column for spline in splines]
        if twice := [name for name in columns if columns.count(name) > 1]:
            raise ValueError(f'"{twice[0]}" is listed twice. List it once.')
        return splines

    @field_validator("interactions", mode="before")
    @classmethod
    def _pairs(cls, given: Any) -> Any:
        if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
            raise ValueError('An interaction is a pair of columns. Write interactions = [["age", "sex"]].')
        for at, (first, second) in enumerate(given):
            if first == second:
                raise ValueError(f'"{first}" cannot interact with itself. For a curved effect, list it under splines.')
            if [first, second] in given[:at] or [second, first] in given[:at]:
                raise ValueError(f'The pair of "{first}" and "{second}" is listed twice. List it once.')
        return given

    def term_words(self) -> list[str]:
        """Returns phrases for a paper's methods, which can follow "a regression with"."""
        kinds = [
            ("a restricted cubic spline", "restricted cubic splines", [spline.describe() for spline in self.splines]),
            ("an interaction", "interactions", [" by ".join(pair) for pair in self.interactions]),
        ]
        return [f"{many if each[1:] else one} of {listing(each, most=100)}" for one, many, each in kinds if each]

    def column_problems(self, schema: Schema) -> Iterator[Problem]:
        """Yields a problem for each column that is named and cannot be used."""
        curved, paired = [spline.column for spline in self.splines], [name for two in self.interactions for name in two]
        for key, names in (("model.splines", curved), ("model.interactions", paired)):
            for name in dict.fromkeys(name for name in names if name not in schema.columns):
                yield Problem(key, f'"{name}" is not in [data.columns].', suggest(name, schema.columns))
        for name in (name for name in curved if name in schema.columns and schema.columns[name].levels):
            yield Problem("model.splines", f'"{name}" is a category, and a spline needs a number.', "Remove it.")

    def outline(self, pipeline: Pipeline, intercepts: int = 1) -> Design:
        """Returns a design with every column that is asked for. Its knots are still to be set."""
        design = Design.for_inputs(pipeline, intercepts)
        if not (self.splines or self.interactions) or any(self.column_problems(pipeline.schema)):
            return design
        places, counts = list(pipeline.schema.columns), [spline.count for spline in self.splines]
        inputs = np.searchsorted(pipeline.owners, [places.index(spline.column) for spline in self.splines])
        splined = np.repeat(inputs, np.array(counts, dtype=np.int64) - 2)
        design = replace(design, splined=splined, knots=np.zeros((len(counts), max(counts, default=0))))
        pairs = [
            (first, second)
            for one, other in self.interactions
            for second, first in product(slopes_of(design, pipeline, other), slopes_of(design, pipeline, one))
        ]
        products = np.array(pairs, dtype=np.int64).reshape(-1, 2)
        return replace(design, products=products, kept_products=np.ones(len(products), dtype=bool))


def slopes_of(design: Design, pipeline: Pipeline, column: str) -> Ints:
    """Returns the places among the slopes of a column's own terms, which are those that are not products."""
    return np.flatnonzero(pipeline.owners[design.sources] == list(pipeline.schema.columns).index(column))
