"""The full equation of the regression or formula that the paper describes."""

from collections.abc import Iterator
from contextlib import suppress

from fedstudy.cores import cached_property
from fedstudy.files import named_folder
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.regression.regression import Regression
from fedstudy.predict.saved_model import load_model
from fedstudy.problems import StudyError
from fedstudy.report.regression.equation import equation_of
from fedstudy.report.regression.equation_lines import lines_of
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement

_MOST_PRINTED = 3_000  # lines, beyond which nobody would follow it by hand


class FullEquation(Section):
    id = "equation"
    most_lines = 30  # a longer one is folded

    @cached_property
    def arm(self) -> str:
        """A column of risks has no equation worth printing, unless it was updated."""
        return self.view.described(
            self.view.arms_where(
                lambda arm: (
                    isinstance(arm.model, Regression | Formula)
                    and not (arm.method.is_solitary or arm.preprocess.embedding)
                    and (arm.method.trains or not getattr(arm.method, "column", None))
                )
            )
        )

    @cached_property
    def _whole(self) -> list[str]:
        view = self.view
        if self.arm:
            # The report is still written if the models have been moved away.
            with suppress(StudyError):
                model = load_model(named_folder(named_folder(view.tables.folder / "models", view.name), self.arm))
                if equation := equation_of(model):
                    return lines_of(equation, view.schema.title, view.schema.level_title)
        return []

    @property
    def lines(self) -> list[str]:
        return self._whole if len(self._whole) <= _MOST_PRINTED else []

    @property
    def applies(self) -> bool:
        return bool(self._whole)

    def source(self) -> str:
        rows = (
            "every row of the training sites" if self.view.evaluation.final_fit else "the first trial’s training rows"
        )
        fitted = f", as it was fitted to {rows}" * self.view.arms[self.arm].method.trains
        if not self.lines:
            return f"The equation of {self.view.label(self.arm)} has {len(self._whole):,} lines, too many to print."
        return f"This is the saved model of {self.view.label(self.arm)}{fitted}."

    def statements(self) -> Iterator[Statement]:
        if self.lines:
            yield Statement("saved", f"The full equation of {self.arm} is in this report.")
