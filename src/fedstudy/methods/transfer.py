"""One site trains alone. Every other site fine-tunes a copy, behind the source's preprocessing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from fedstudy.codes import Spelling, code
from fedstudy.methods.alone import Alone, release, train_alone
from fedstudy.methods.method import Fitted, Run
from fedstudy.methods.own_model import Borrowed, freeze_problems
from fedstudy.methods.refit_baseline import with_baselines
from fedstudy.methods.standing import standings
from fedstudy.models.model import Continuing, Model
from fedstudy.problems import Problem, counted, suggest

LARGEST = "largest"


class Transfer(Alone):
    source: Spelling = LARGEST
    freeze: Annotated[int, Field(ge=0)] = 0

    role: ClassVar = "transfer"
    needs: ClassVar = Continuing
    passes_models: ClassVar = True
    takes_totals: ClassVar = False
    keeps_dp: ClassVar = True

    def describe(self) -> str:
        return f"transfer learning, in which each site fine-tunes the model of {self.named_source or 'the largest'}"

    def summary(self) -> str:
        return "One hospital trains a model, and each of the others fine-tunes a copy on its own rows."

    def options(self) -> list[str]:
        return [f"{counted(self.freeze, 'stage')} frozen"] if self.freeze else []

    @property
    def named_source(self) -> str | None:
        return None if self.source == LARGEST else self.source

    def may_be_source(self, site: str) -> bool:
        return self.source == LARGEST or code(self.source) == code(site)

    def fit(self, run: Run) -> Fitted:
        able = {site: standing for site, standing in standings(run).items() if standing.alone}
        by_code = {code(site): site for site in sorted(able, key=code)}
        # While a named source is left out, the largest stands in.
        named = None if self.source == LARGEST else by_code.get(code(self.source))
        source = named or max(by_code.values(), key=run.sites.__getitem__)
        share = run.sites[source] / sum(run.sites.values())
        # With no rare value to recode, the source's model is its local one, which may be trained already.
        alone = replace(run, advance=lambda done: run.advance(done * share))
        first = train_alone(alone, [source], screened=bool(able[source].rare))
        tuned = train_alone(
            replace(run, advance=lambda done: run.advance(share + done * (1 - share))),
            [site for site in run.sites if site != source],
            Borrowed(predictor=release(run, with_baselines(run, first))[source], freeze=self.freeze),
        )
        return Fitted(
            own=first.own | tuned.own,
            history=first.history | tuned.history,
            kept=first.kept | tuned.kept,
            remarks=first.remarks + tuned.remarks,
        )

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        if training_sites is not None and self.source != LARGEST and code(self.source) not in map(code, training_sites):
            cause = f'"{self.source}" is not a site that trains.'
            yield Problem("source", cause, suggest(self.source, [LARGEST, *training_sites]))
        yield from freeze_problems(model, self.freeze)
