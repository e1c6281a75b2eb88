"""Gives an arm's trained predictors their threshold, and tests and explains them at the sites."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logit

from fedstudy.arrays import State
from fedstudy.cores import cached_property
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.filtered_rows import DescribeFiltering
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.evaluation.scoring.borrowed_models import Lending
from fedstudy.evaluation.scoring.score_histograms import CountScores, counts_for_choice
from fedstudy.evaluation.scoring.scores import Held, Scores
from fedstudy.evaluation.scoring.small_sites import GroupScores
from fedstudy.evaluation.scoring.subgroup_scores import LevelScores, ScoreSubgroups
from fedstudy.evaluation.scoring.testing import Testing
from fedstudy.evaluation.scoring.threshold import ChooseThreshold, best_cuts, with_cuts
from fedstudy.explain.importance import CountSplits, WeighColumns, splits_by_column, weighed
from fedstudy.federation.trips.strands import one_at_a_time
from fedstudy.methods.alone import release
from fedstudy.methods.method import ALL, Fitted, Run
from fedstudy.methods.refit_baseline import with_baselines
from fedstudy.outcomes.counts import Counts
from fedstudy.results.site_summary import SiteSummary


def with_thresholds(run: Run, fitted: Fitted, given: State) -> tuple[Fitted, State]:
    """Chooses Youden's thresholds if the arm asks for them, and also returns them as logits [trial], by site or ALL.

    A threshold in `given` is used in place of a choice. A model of survival gets its baseline hazard instead.
    """
    fitted = with_baselines(run, fitted)
    if run.threshold:
        given = dict.fromkeys([ALL, *fitted.own], np.full(len(run.trials), logit(run.threshold)))
    elif run.arm.threshold != "youden":
        return fitted, {}
    task = partial(ChooseThreshold, arm=run.arm.name, trials=run.trials)
    replies = run.federation.ask({site: task(name=name, given=given.get(site)) for site, name in fitted.own.items()})
    fitted = fitted.model_copy(update={"own": {site: reply.name for site, reply in replies.items()}})
    found: State = {site: reply.logits for site, reply in replies.items()}
    if fitted.shared:

        def count(task: CountScores) -> Counts:
            return counts_for_choice(run.federation, dict.fromkeys(run.sites, task), run.schema.outcome, run.arm.rules)

        sent = fitted.shared.for_scoring(run.arm, run.schema)
        found[ALL] = given[ALL] if ALL in given else best_cuts(count, run.arm.name, run.trials, sent)
        fitted = fitted.model_copy(update={"shared": with_cuts(fitted.shared, found[ALL])})
    return fitted, found


@dataclass(frozen=True)
class Assessment:
    summary: SiteSummary
    run: Run
    fitted: Fitted
    without: Mapping[str, tuple[Run, Fitted]]  # by the training site that each was trained without

    def scores(self) -> dict[str, Scores]:
        if not self.summary.tested:
            return {}
        testing = self._testing
        by_site = testing.by_site()
        lacking = [site for site in (*self.summary.tested, ALL) if self.summary.lacks(self.run.arm, site)]
        lacking += [] if self.summary.counted else [ALL]
        if lacking:
            return by_site | dict.fromkeys(lacking, Scores.empty(len(self.run.trials), self.run.schema.outcome))
        if self.without:
            # A left-out site has only test rows. Its training rows are scored by the model that saw them.
            for site, seen in self._at_training_sites.by_site().items():
                by_site[site] = by_site[site].model_copy(update={"confusion": by_site[site].confusion + seen.confusion})
        counted = self.summary.counted
        least = self.summary.limits.min_count if self.summary.masks(counted) else 1
        return by_site | {ALL: testing.overall(by_site, counted, least)}

    def group(self) -> GroupScores | None:
        """Returns the joint scores of the sites that withhold their own, unless one of them cannot score the arm."""
        sites = self.summary.grouped
        if not sites or not all(self._testing.predictors[site] for site in sites):
            return None
        return self._testing.group(sites)

    def subgroups(self) -> dict[str, list[LevelScores]]:
        """Returns the subgroups' scores at each site that shows its results."""
        if not (subgroups := self.summary.variant.evaluation.subgroups):
            return {}
        testing, arm = self._testing, self.run.arm.name
        tasks = {
            site: ScoreSubgroups(
                arm=arm,
                trials=testing.trials[site],
                predictors=testing.predictors[site],
                bootstrap=site in testing.fixed,
                subgroups=subgroups,
                withheld=self.summary.sites[site].withheld,
                hiding=self.summary.sites[site].hiding,
            )
            for site in self.summary.showing
            if testing.predictors[site]
        }
        replies = testing.federation.ask(tasks)
        return {site: replies[site].levels for site in tasks}

    def importance(self) -> State:
        """Returns each kind of importance as [trial, column], from test rows if there are any."""
        variant, run = self.summary.variant, self.run
        if not (kinds := variant.importances(run.arm)) or run.arm.method.fixed_model or run.arm.is_given:
            return {}
        testing, part = (self._testing, Part.TEST) if self.summary.tested else (self._at_training_sites, Part.TRAIN)
        weights = self._weights([site for site in self.summary.tested or run.sites if testing.predictors[site]], part)
        tasks = {
            site: WeighColumns(
                arm=run.arm.name,
                trials=testing.trials[site],
                predictors=testing.predictors[site],
                part=part,
                kinds=kinds,
                metric=variant.evaluation.metric,
                weight=weight,
            )
            for site, weight in weights.items()
        }
        return (self._splits() if "importance" in kinds else {}) | weighed(testing.federation, tasks)

    def _weights(self, sites: list[str], part: Part) -> dict[str, float | None]:
        """Returns the sites that may add to importance. Those that withhold results get one weight, and others None."""
        summary = self.summary
        small = [site for site in sites if summary.sites[site].withheld == Withheld.RESULTS]
        weights: dict[str, float | None] = {
            site: None for site in sites if summary.sites[site].withheld != Withheld.RESULTS
        }
        if part == Part.TEST:
            small = [site for site in small if site in summary.grouped]
        people = sum(summary.sites[site].patients_in[:, part].min() for site in small)
        if summary.masks(small) and people >= summary.limits.min_rows:
            weights |= dict.fromkeys(small, summary.mean_size(small, part))
        return weights

    def filtered(self) -> dict[str, State]:
        run = self.run
        if not (run.arm.training.balance or run.arm.preprocess.outliers):
            return {}
        task = partial(DescribeFiltering, arm=run.arm.name, trials=run.trials)
        replies = run.federation.ask({site: task(hidden=self.summary.sites[site].hidden) for site in run.sites})
        return {site: replies[site].figures for site in run.sites}

    def _splits(self) -> State:
        run, fitted = self.run, self.fitted
        if fitted.shared:
            return splits_by_column(run.arm.model, run.pipeline, fitted.shared)
        tasks = {
            site: CountSplits(arm=run.arm.name, name=name)
            for site, name in fitted.own.items()
            if self.summary.masks(fitted.own) or self.summary.sites[site].withheld < Withheld.RESULTS
        }
        return {kind: total / len(tasks) for kind, total in run.federation.total(tasks).items()}

    @property
    def _testing(self) -> Testing:
        # It may fetch the sites' models, which is done once.
        with one_at_a_time(id(self)):
            return self._at_tested_sites

    @cached_property
    def _at_tested_sites(self) -> Testing:
        summary = self.summary
        sites = [site for site in summary.sites if site in summary.training or site in summary.tested]
        return self._at(sites, self.without, summary.fixed)

    @property
    def _at_training_sites(self) -> Testing:
        return self._at(list(self.run.sites), {}, set())

    def _at(self, sites: list[str], without: Mapping[str, tuple[Run, Fitted]], fixed: set[str]) -> Testing:
        run = self.run
        others = {site: other.federation for site, (other, _) in without.items()}
        return Testing(
            run.federation.with_sites_of(others),
            run.arm.name,
            {site: self.summary.leaving_out(site, run.trials) if site in without else run.trials for site in sites},
            run.schema.outcome,
            {site: self._serving(site, *without.get(site, (run, self.fitted))) for site in sites},
            fixed,
            self.summary.sites,
        )

    def _serving(self, site: str, run: Run, fitted: Fitted) -> list[Held]:
        """Returns the predictors that a site is scored with. If it has no model of its own, those are the others'."""
        if site in fitted.own:
            return [fitted.own[site]]
        if fitted.shared:
            return self._shared if fitted is self.fitted else [fitted.shared.for_scoring(run.arm, run.schema)]
        if self.summary.lacks(self.run.arm, site):
            return []
        lenders = self._lending.lenders(site, fitted.own)
        # The sites' own models are the whole study's, unless they were trained again for this run.
        if fitted is self.fitted or (run.arm is self.run.arm and run.arm.method.is_solitary):
            return [self._own[lender] for lender in lenders]
        return list(_fetched(run, Fitted(own={lender: fitted.own[lender] for lender in lenders})).values())

    @cached_property
    def _lending(self) -> Lending:
        borrowers = (site for site in self.summary.tested if site in self.without or site not in self.fitted.own)
        return Lending(self.summary.training, borrowers, self.run.seed)

    @cached_property
    def _shared(self) -> list[Held]:
        """The arm's predictor, which is reduced once, however many sites get it."""
        assert self.fitted.shared
        return [self.fitted.shared.for_scoring(self.run.arm, self.run.schema)]

    @cached_property
    def _own(self) -> dict[str, Held]:
        return _fetched(self.run, self.fitted)


def _fetched(run: Run, fitted: Fitted) -> dict[str, Held]:
    return {site: own.for_scoring(run.arm, run.schema) for site, own in release(run, fitted).items()}
