"""The sites' half of a fit from gradients."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedstudy.arrays import Array, State, count_distinct, pick, stack
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS as FOLDS
from fedstudy.data.cohort.splits import FINAL_FIT, Trial
from fedstudy.data.records import Rows
from fedstudy.federation.limits import Limits
from fedstudy.federation.site import Site
from fedstudy.federation.task import Release, Sums, Task
from fedstudy.federation.wire import Message, encode
from fedstudy.methods.gradients.concealment import RECORDS_AN_INPUT, records_an_input
from fedstudy.methods.method import Arm
from fedstudy.methods.secret_weights import Secrets
from fedstudy.models.regression.regression import Regression
from fedstudy.models.regression.wide.descent import MOST_PASSES, Ask
from fedstudy.models.regression.wide.disguise import Disguise, Plain, secret_disguise
from fedstudy.models.regression.wide.folds import FoldCounts, Folds
from fedstudy.models.regression.wide.site_gradients import SiteGradients, WideRows
from fedstudy.models.survival.common_secret import KEY_BYTES, KeyHolder
from fedstudy.preprocess.fitted import ScreenedStrata, StrataCounts
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER

_SLOT = "gradients"
_ROUNDING = 1e-9


def regression_in(arm: Arm) -> Regression:
    assert isinstance(arm.model, Regression), "no other model has these tasks"
    return arm.model


def limits_of(arm: Arm) -> Limits:
    """Returns what each fold's fit must rest on. The pool keeps to its sites' limits, so that it chooses as they do."""
    keeps = arm.method.takes_totals or arm.method.is_pooled
    return Limits(arm.rules.min_rows, arm.rules.min_count) if keeps else Limits()


def may_send_products(site: Site, arm: Arm, pipeline: Pipeline, trial: Trial, fitted: State, rows: Rows) -> bool:
    """Whether a regression's sums of products rest on enough patients, as far as this site can tell.

    It knows its own patients. The others are no more than the rows that the shared preprocessing says they have.
    """
    model, rules = arm.model, arm.rules
    if not isinstance(model, Regression) or rules.min_count == 1 or not len(rows):
        return True
    # A resample has no patient that the whole lacks. A simulation may have been checked under other rules.
    if not model.can_use_gradients(pipeline) and (not site.is_real or trial.repeat < FINAL_FIT.repeat):
        return True
    strata = ScreenedStrata.find(fitted)
    unlearnt = rules.min_count * int((~strata.learnt).sum()) if strata else 0
    others = 0 if rules.moments_apart else StrataCounts.of(fitted).seen.sum() - len(rows)
    return bool(
        count_distinct(rows.patients) + others + unlearnt >= PATIENTS_A_PARAMETER * model.coefficient_count(pipeline)
    )


def wide_rows(site: Site, arm: Arm, trials: list[Trial], preprocessing: State) -> Iterator[WideRows]:
    pipeline = arm.pipeline(site.schema)
    for at, rows in enumerate(pipeline.training_rows(site, preprocessing, trials)):
        fitted = pick(preprocessing, at)
        secrets = Secrets(site, arm, trials[at], rows, fitted, arm.method.takes_totals)
        yield WideRows.of(regression_in(arm), pipeline, fitted, rows, secrets.weights)


def fold_counts(site: Site, arm: Arm, own: WideRows) -> FoldCounts:
    return FoldCounts.among(own.rows, own.rows.features, site.schema.outcome, limits_of(arm))


def _cover(own: WideRows, arm: Arm) -> float:
    return records_an_input(own.rows, len(arm.preprocess.each_copy))


def _holder(own: WideRows, arm: Arm) -> KeyHolder | None:
    """Returns the keys with which a site that has rows agrees on the disguise, unless the rules are off."""
    if not len(own.rows) or arm.rules.min_count == 1:
        return None
    private = hashlib.sha256(f"columns of {arm.recipe_digest()}".encode() + own.secret_weights().tobytes()).digest()
    return KeyHolder(int(own.rows.sites[0]), private)


class GradientTask(Task[Sums]):
    release: ClassVar[Release] = "sum"
    needs: ClassVar = Regression

    arm: str
    trials: list[Trial]


class _Preprocessed(GradientTask):
    preprocessing: State

    def rows(self, site: Site) -> list[WideRows]:
        """Returns each trial's rows. The tasks that come before the passes share them."""
        arm = site.arm(self.arm, Arm)
        key = hashlib.sha256(encode(_Rows(arm=self.arm, trials=self.trials, fitted=self.preprocessing))).digest()
        return site.remember(_SLOT, key, lambda: list(wide_rows(site, arm, self.trials, self.preprocessing)))


class _Rows(Message):
    arm: str
    trials: list[Trial]
    fitted: State


class CountForProducts(_Preprocessed):
    leaves: ClassVar = "a count of its training patients, which decides whether sums of products or gradients leave"
    exact: ClassVar = True

    def run(self, site: Site) -> Sums:
        arm = site.arm(self.arm, Arm)
        pipeline = arm.pipeline(site.schema)
        patients = np.array(
            [count_distinct(rows.patients) for rows in pipeline.training_rows(site, self.preprocessing, self.trials)]
        )
        least = PATIENTS_A_PARAMETER * regression_in(arm).coefficient_count(pipeline)
        exposed = (patients > 0) & (patients < least) & arm.rules.moments_apart
        return Sums(arrays={"patients": patients, "exposed": exposed.astype(np.int64)})


class SizeUpFit(_Preprocessed):
    leaves: ClassVar = (
        "for a fit from gradients, the sum of all squared inputs and that of the squared outcomes, and counts of its "
        "records and its patients by fold, which decide what may be summed and are not kept"
    )

    sites: Annotated[int, Field(ge=1, le=100_000)]

    def run(self, site: Site) -> Sums:
        arm, sums = site.arm(self.arm, Arm), []
        for own in self.rows(site):
            holder, counts = _holder(own, arm), fold_counts(site, arm, own).arrays() if own.model.tunes else {}
            keys = holder.offered(self.sites) if holder else np.zeros((self.sites, KEY_BYTES), dtype=np.uint8)
            sums.append(own.sizes().arrays() | counts | {"public_keys": keys, "cover": np.array(_cover(own, arm))})
        return Sums(arrays=stack(sums))


class SetUpFit(_Preprocessed):
    """Is kept in the site's store, so that the passes bring only their points and cannot change what they rest on."""

    leaves: ClassVar = (
        "for a fit from gradients, a secret that is sealed for the other sites, whether it has folds, and whether the "
        "other sites' records are too few to hide from it"
    )
    exact: ClassVar = True

    folds: Folds
    public_keys: Array  # [trial, site, byte]
    cover: Array  # [trial]: the records of all sites for each input

    @property
    def name(self) -> str:
        return "gradients " + hashlib.sha256(encode(self)).hexdigest()

    def run(self, site: Site) -> Sums:
        site.store.add(self.name, self)
        arm, sums = site.arm(self.arm, Arm), []
        each = zip(self.rows(site), self.own_folds(site), self.public_keys, self.cover.tolist(), strict=True)
        for own, folds, keys, cover in each:
            holder, holds, mine = _holder(own, arm), folds.left_out(own.rows).any(), _cover(own, arm)
            # A site can take its own part from a total, and the hub can see that part where no mask hides it.
            seen = (cover - mine, mine * arm.rules.moments_apart)
            exposes = any(_ROUNDING < one < RECORDS_AN_INPUT - _ROUNDING for one in seen)
            exposes |= cover < RECORDS_AN_INPUT - _ROUNDING
            flags = {"holds": np.array(int(holds)), "exposes": np.array(int(exposes))}
            sums.append({"sealed_keys": holder.sealed(keys) if holder else 0 * keys} | flags)
        return Sums(arrays=stack(sums))

    def own_folds(self, site: Site) -> Iterator[Folds]:
        """A site whose part can be seen by itself keeps the rules for its own folds too."""
        arm = site.arm(self.arm, Arm)
        for own, folds in zip(self.rows(site), self.folds.trials(), strict=True):
            if arm.rules.apart and own.model.tunes:
                yield folds.within(Folds.allowed(fold_counts(site, arm, own), site.schema.outcome, limits_of(arm)))
            else:
                yield folds


class _Pass(GradientTask):
    set_up: str  # the name of the `SetUpFit`
    sealed_keys: Array  # [trial of the set-up, site, byte]
    points: Array  # [fit, parameter]

    def fits(self, site: Site) -> Iterator[tuple[SiteGradients, bool]]:
        """Yields each trial's sums, and whether this site is the one that changes its slopes back."""
        known = site.remember("gradients by trial", (self.arm, self.set_up), lambda: dict(self._opened(site)))
        return (known[trial] for trial in self.trials)

    def _opened(self, site: Site) -> Iterator[tuple[Trial, tuple[SiteGradients, bool]]]:
        arm, set_up = site.arm(self.arm, Arm), site.store.read(self.set_up, SetUpFit)
        assert set_up.arm == self.arm
        each = zip(set_up.rows(site), set_up.own_folds(site), set_up.public_keys, self.sealed_keys, strict=True)
        for trial, (own, folds, public, sealed) in zip(set_up.trials, each, strict=True):
            disguise: Disguise = Plain()
            if holder := _holder(own, arm):
                disguise = secret_disguise(holder.opened(public, sealed), own.layout.slopes, bool(own.model.l1))
            is_first = bool(holder and holder.place == public.any(axis=1).argmax())
            yield trial, (SiteGradients(own, folds, disguise), is_first)
        site.remember(_SLOT, None, list)


class SumLosses(_Pass):
    """Makes one pass, for the trials that are not done."""

    leaves: ClassVar = (
        f"for a fit from gradients, at most {MOST_PASSES} times in a trial, the sums over its patients of the loss and "
        f'its gradient. While "auto" chooses a penalty, it sends {FOLDS} gradients, each without one fold of them'
    )

    is_wide: bool  # whether any site found the records too few to hide, in any trial
    number: int
    folded: list[bool]  # by trial: whether it has a point for each fold
    widenings: list[Annotated[int, Field(ge=0, le=20)]]

    def within(self, site: Site) -> bool:
        tunes, fits = regression_in(site.arm(self.arm, Arm)).tunes, [FOLDS if one else 1 for one in self.folded]
        is_whole = len(fits) == len(self.widenings) == len(self.trials) and self.points.shape[:-1] == (sum(fits),)
        return is_whole and 0 <= self.number < MOST_PASSES and (tunes or not any(self.folded))

    def shows_records(self, site: Site) -> bool:
        return self.is_wide

    def once(self) -> str:
        return f"pass {self.number + 1}"

    def run(self, site: Site) -> Sums:
        points = np.split(self.points, np.cumsum([FOLDS if one else 1 for one in self.folded])[:-1])
        each = zip(self.fits(site), map(Ask, points, self.widenings), strict=True)
        answers = [own.answer(ask, is_first=not self.number) for (own, _), ask in each]
        figures = np.array([(one.loss, one.held_out, one.beyond) for one in answers], dtype=np.float64)
        return Sums(arrays={"figures": figures, "gradients": np.vstack([one.gradient for one in answers])})


class TurnSlopesBack(_Pass):
    leaves: ClassVar = "once in a trial, the shared slopes of a fit from gradients, without the sites' secret change"

    def within(self, site: Site) -> bool:
        return self.points.shape[:-1] == (len(self.trials),)

    def once(self) -> str:
        return "last pass"

    def run(self, site: Site) -> Sums:
        each = zip(self.fits(site), self.points, strict=True)
        slopes = np.array([own.plain_slopes(point) * is_first for (own, is_first), point in each])
        site.remember("gradients by trial", None, dict)
        return Sums(arrays={"slopes": slopes})


GRADIENT_TASKS = SizeUpFit, SetUpFit, SumLosses, TurnSlopesBack
