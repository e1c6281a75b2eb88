"""The keys of [effect]."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator

from fedstudy.codes import Spelling, code
from fedstudy.data.schema import Column, Schema
from fedstudy.models.regression.terms.term_keys import TermKeys
from fedstudy.problems import Problem, listing, suggest

EFFECT = "effect"  # the table in a study file, and the name of the arm that its tasks carry
CONTROL, TREATED = 0, 1  # the places of the two groups in every array

Target = Literal["ate", "att", "overlap"]
TARGETS: dict[Target, str] = {
    "ate": "all patients (the ATE)",
    "att": "the treated patients (the ATT)",
    "overlap": "the patients who could most plausibly have had either treatment (overlap weights)",
}


def indicator_of(column: str) -> str:
    """Names the confounder that says whether a column has a gap."""
    return f"{column} (missing)"


class EffectKeys(TermKeys):
    """`completed` fills in the keys that may be left out. `splines` and `interactions` are the propensity model's."""

    treatment: str
    treated: Spelling | None = None
    control: Spelling | None = None
    confounders: list[str] | None = None
    estimand: Annotated[Target, BeforeValidator(lambda given: code(given) if isinstance(given, str) else given)] = "ate"
    adjust_for_site: bool = True

    def effect_problems(self, schema: Schema) -> Iterator[Problem]:
        """Yields what does not fit [data], by key of [effect]."""
        if (column := schema.columns.get(self.treatment)) is None:
            remedy = f"{suggest(self.treatment, schema.columns)} Or declare it."
            yield Problem("treatment", f'"{self.treatment}" is not in [data.columns].', remedy)
            return
        if len(column.levels) < 2:
            remedy = 'Declare it as { type = "category", levels = [0, 1] }, with the treated level last.'
            yield Problem("treatment", f'"{self.treatment}" is not a category with two levels or more.', remedy)
            return
        yield from self._level_problems(column.levels)
        named = self.confounders or []
        for at, name in enumerate(named):
            if name not in schema.columns:
                yield Problem("confounders", f'"{name}" is not in [data.columns].', suggest(name, schema.columns))
            elif name == self.treatment or name in named[:at]:
                cause = "is the treatment" if name == self.treatment else "is listed twice"
                yield Problem("confounders", f'"{name}" {cause}.', "Remove it.")
        others = [name for name in schema.columns if name != self.treatment]
        allowed = {name: schema.columns[name] for name in others if self.confounders is None or name in named}
        for problem in self.column_problems(schema.model_copy(update={"columns": allowed})):
            cause = problem.cause.replace("in [data.columns]", "a confounder")
            yield Problem(problem.where.removeprefix("model."), cause, problem.remedy)

    def _level_problems(self, levels: list[str]) -> Iterator[Problem]:
        for key, level in (("treated", self.treated), ("control", self.control)):
            if level is None and len(levels) > 2:
                cause = f'"{self.treatment}" has the levels {listing(levels)}, and two are compared.'
                yield Problem(key, cause, f'Name the {key} one, such as {key} = "{levels[-(key == "treated")]}".')
            elif level is not None and _level(levels, level) is None:
                yield Problem(key, f'"{level}" is not a level of "{self.treatment}".', suggest(level, levels))
        if (treated := _level(levels, self.treated)) and treated == _level(levels, self.control):
            yield Problem("control", "This is the treated level too.", "Name another.")

    def completed(self, schema: Schema) -> Self:
        """Returns the keys with both levels as [data] spells them, and with the confounders listed."""
        levels = schema.columns[self.treatment].levels
        control = _level(levels, self.control)
        treated = _level(levels, self.treated) or [level for level in levels if level != control][-1]
        control = control or next(level for level in levels if level != treated)
        others = [name for name in schema.columns if name != self.treatment]
        confounders = others if self.confounders is None else self.confounders
        return self.model_copy(update={"treated": treated, "control": control, "confounders": confounders})

    @property
    def groups(self) -> list[str]:
        """The control level and the treated one."""
        assert self.control is not None and self.treated is not None, "the keys have been completed"
        return [self.control, self.treated]

    def propensity_schema(self, schema: Schema, indicators: Sequence[str] = ()) -> Schema:
        """Returns the study that the propensity model sees: its class is the treatment, and its columns confounders.

        The last column is always 0, so that there is one even if only the site is adjusted for.
        """
        columns = {name: schema.columns[name] for name in self.confounders or []}
        gap = Column(type="category", levels=["no", "yes"])
        columns |= {indicator_of(name): gap for name in indicators} | {"": Column(type="number")}
        return Schema(label=self.treatment, classes=["control", "treated"], columns=columns)


def _level(levels: list[str], spelling: str | None) -> str | None:
    alike = [level for level in levels if spelling is not None and code(level) == code(spelling)]
    return spelling if spelling in levels else next(iter(alike), None)
