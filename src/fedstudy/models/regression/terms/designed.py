"""The base of the models that take `splines` and `interactions`."""

from collections.abc import Iterator

from fedstudy.arrays import State
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.terms.knot_search import KnotSearch, searched_columns
from fedstudy.models.regression.terms.term_keys import TermKeys
from fedstudy.models.regression.terms.term_screening import TermScreening
from fedstudy.models.summed import SummedModel
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import Step
from fedstudy.problems import Problem


class Designed(TermKeys, SummedModel):
    """A model whose columns are a `Design`. Its knots and products are settled with the preprocessing."""

    @property
    def has_terms(self) -> bool:
        """Whether it has any spline or interaction."""
        return bool(self.splines or self.interactions)

    def design(self, pipeline: Pipeline, preprocessing: State, intercepts: int = 1) -> Design:
        """Returns one trial's design."""
        if not self.has_terms:
            return Design.for_inputs(pipeline, intercepts)
        return TermScreening(self, pipeline).design(preprocessing, intercepts)

    def slopes(self, pipeline: Pipeline) -> int:
        """Returns the number of the design's columns that are not intercepts."""
        return len(self.outline(pipeline, intercepts=0).is_slope)

    def steps(self, pipeline: Pipeline) -> list[Step]:
        if not self.has_terms or any(self.column_problems(pipeline.schema)):
            return []
        numbers = [list(pipeline.schema.columns).index(name) for name in searched_columns(self, pipeline.schema)]
        search = [KnotSearch(pipeline.rules.min_count, numbers, self.splines)] if numbers else []
        return [*search, TermScreening(self, pipeline)]

    def preparation(self) -> str:
        return self.model_dump_json(include=set(TermKeys.model_fields)) if self.has_terms else ""

    def size_problems(self, pipeline: Pipeline) -> Iterator[Problem]:
        yield from self.column_problems(pipeline.schema)
        if self.has_terms and not pipeline.settings.shows_columns:
            remedy = "Give this arm model = { splines = [], interactions = [] }."
            yield Problem("model", "Splines and interactions are of columns, and this arm is shown none.", remedy)
