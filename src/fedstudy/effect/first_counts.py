"""Decides from counts, before any sum, who is compared and whether anything safe is left."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from fedstudy.arrays import Ints, State
from fedstudy.codes import code
from fedstudy.cores import cached_property
from fedstudy.data.schema import Schema
from fedstudy.effect.compared import Choices, Reason
from fedstudy.effect.effect_keys import EFFECT, EffectKeys
from fedstudy.effect.measures.comparers import comparer_of
from fedstudy.effect.measures.comparison import Comparer
from fedstudy.effect.propensity_tasks import ComparedSites, CountCompared
from fedstudy.effect.weight_rules import are_few
from fedstudy.federation.task import Federation
from fedstudy.methods.method import Arm
from fedstudy.problems import Problem, counted, listing

_LOWER = "If the data's owners agree, lower privacy.min_count and privacy.min_rows."
_UNSEEN = "Use three sites or more, with secure sums and without leave_one_site_out."


@dataclass(frozen=True)
class FirstCounts:
    arm: Arm
    keys: EffectKeys
    schema: Schema  # the study's
    federation: Federation
    padded: Mapping[str, list[Reason]]  # by site
    counts: State

    @classmethod
    def ask(cls, arm: Arm, schema: Schema, federation: Federation, sizes: Mapping[str, int]) -> Self:
        """`sizes` has the training sites' numbers of records."""
        assert isinstance(arm.method, EffectKeys)
        padded: dict[str, list[Reason]] = {site: [] for site in sizes}
        counts = federation.total(dict.fromkeys(sizes, CountCompared()))
        few = are_few(counts["left_out"], arm.rules)
        if not arm.rules.apart and (few[1] or (few[0] and not counts["left_out"][0, 1])):
            padded[max(sorted(sizes, key=code), key=sizes.__getitem__)] = ["site" if few[1] else "treatment"]
            counts = federation.total(
                {site: CountCompared(choices=Choices(padded=own)) for site, own in padded.items()}
            )
        return cls(arm, arm.method, schema, federation, padded, counts)

    @property
    def comparer(self) -> Comparer:
        return comparer_of(self.schema.outcome, self.arm.rules)

    @cached_property
    def homes(self) -> Ints | None:
        return self.comparer.homes(
            (self.counts["kinds"][0] >= self.arm.rules.min_count) & (self.counts["lacking"] == 0)
        )

    @cached_property
    def indicators(self) -> list[str]:
        """The confounders whose gaps get a column. Each such column differs from every other in enough patients."""
        total, names = self.counts["unlike_gaps"], self.keys.confounders or []
        unlike, kept = (total[0] > 0) & ~are_few(total, self.arm.rules), [0, -1]
        for at in range(1, len(names) + 1):
            kept += [at] * bool(unlike[at, kept].all())
        return [names[at - 1] for at in kept[2:]]

    @property
    def propensity_schema(self) -> Schema:
        return self.keys.propensity_schema(self.schema, self.indicators)

    @property
    def sites(self) -> ComparedSites:
        choices = {site: Choices(indicators=self.indicators, padded=own) for site, own in self.padded.items()}
        return ComparedSites(self.federation, choices)

    def problems(self) -> Iterator[Problem]:
        """Yields why nothing safe is left to compare, if that is so."""
        rules, (control, treated), (taking, alone) = self.arm.rules, self.keys.groups, self.counts["sites"]
        pipeline, seen = self.arm.pipeline(self.propensity_schema), " at every site that takes part" * rules.apart
        lower = f"{_UNSEEN} {_LOWER}" if rules.apart else f"Add patients. {_LOWER}"
        if alone and not taking:
            cause = f'No site has enough patients with both "{treated}" and "{control}" to tell them from the site.'
            remedy = "Set it to false if the sites differ only in the confounders, as an external control arm assumes."
            yield Problem(f"{EFFECT}.adjust_for_site", cause, remedy)
        elif self.counts["groups"].min() < max(rules.min_rows, rules.min_count, 2):
            cause = f'"{treated}" and "{control}" each need {max(rules.min_rows, rules.min_count, 2)} patients{seen}.'
            yield Problem(f"{EFFECT}.treatment", cause, f"Check the column's levels and its `map`. {lower}")
        elif self.homes is None:
            cause = f"Each treatment needs {counted(rules.min_count, 'patient')} {self.comparer.needs()}{seen}."
            yield Problem(EFFECT, cause, lower)
        elif self.counts["patients"] < pipeline.least_patients:
            cause = (
                f"The propensity model's sums could be solved for single patients: {pipeline.moments:,} parameters "
                f"need {pipeline.least_patients:,} patients, and there are fewer."
            )
            yield Problem(f"{EFFECT}.confounders", cause, "List fewer.")

    def remarks(self) -> Iterator[str]:
        """Yields who is left out and what is merged, with no small count."""
        keys, rules, left_out = self.keys, self.arm.rules, self.counts["left_out"]
        (control, treated), (taking, alone) = keys.groups, self.counts["sites"].astype(int)
        if left_out[:, 0].any():
            yield f'Records whose {keys.treatment} is missing, or is neither "{treated}" nor "{control}", are left out.'
        if alone:
            yield (
                f"{counted(alone, 'site')} of {len(self.padded)} gave only one of the treatments. The site is a "
                "confounder, so their patients have nobody to be compared with, and are left out. To use them as "
                "external controls, set effect.adjust_for_site = false."
            )
        if any(self.padded.values()) or left_out[1, 0]:
            yield (
                f"Under {rules.min_count} patients were to be left out, and their records could have been worked out "
                "by subtraction. So a few more, drawn at random, are left out with them."
            )
        if rules.apart and (short := len(self.padded) - taking - alone):
            yield (
                f"A site's part can be seen by itself, so it needs {rules.min_rows} patients with each treatment that "
                f"it gives, and {self.arm.pipeline(self.schema).least_at_a_site} in all. That leaves out "
                f"{counted(short, 'site')}."
            )
        if self.counts["recoded"]:
            yield (
                f"A site's part can be seen by itself, so values that under {rules.min_count} of its patients have are "
                "recoded to common ones. The groups are not balanced in those."
            )
        gappy = self.counts["unlike_gaps"][:, 0, 1:-1].sum(axis=0)
        if filled := [name for name, gaps in zip(keys.confounders or [], gappy, strict=True) if gaps]:
            own = listing(self.indicators, most=30)
            yield f"Gaps in {listing(filled, most=30)} are filled with the mean or the commonest level." + (
                f" Whether there is a gap is a confounder too, for {own}." if own else ""
            )
        if self.homes is not None:
            yield from self.comparer.remarks(self.homes)
