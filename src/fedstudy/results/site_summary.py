"""What the coordinator knows of a variant's sites before anything is trained."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fedstudy.arrays import Floats, Ints, ratio
from fedstudy.codes import code
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.census import Census, Hiding
from fedstudy.evaluation.cohort.covering import overall_census
from fedstudy.evaluation.cohort.describe import Describe, Description, Tested
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.evaluation.scoring.small_sites import tested_together
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.task import Federation
from fedstudy.methods.method import ALL, Arm
from fedstudy.privacy.small_counts import Count, as_numbers
from fedstudy.study.rules import can_be_covered
from fedstudy.study.study import Variant

RARE = 0.25  # the share of records under which a class is rare


@dataclass(frozen=True)
class SiteSummary:
    variant: Variant
    sites: dict[str, Description]
    policies: Limits | None  # the strictest of the real sites' policies, or None in a simulation
    undealt: Mapping[str, Count] = field(default_factory=dict)  # the rows that were left out before they had a site
    moved: int = 0  # the rows that went to their patient's main site, and not the one that they name
    screening: list[str] = field(default_factory=list)  # what the disclosure rules change in training
    recoded: dict[str, list[str]] = field(default_factory=dict)  # by arm: the columns that some site recodes
    sitting_out: dict[str, list[str]] = field(default_factory=dict)  # by arm: the sites that it may not learn from
    holding_back: list[str] = field(default_factory=list)  # the sites that leave out patients because of an earlier run
    overall: Census | None = None  # all real sites' counts, from masked totals. Without it, their own are added
    grouped: list[str] = field(default_factory=list)  # the sites that count towards the results only together
    group: Tested | None = None  # their test patients

    @property
    def real(self) -> bool:
        return self.policies is not None

    @cached_property
    def training(self) -> dict[str, int]:
        """The sites that train, with their numbers of records."""
        return {name: site.size for name, site in self.sites.items() if site.has(Part.TRAIN)}

    @cached_property
    def strata(self) -> dict[str, list[int]]:
        """Each training site's records by stratum. They are only for planning, since hidden counts are guessed."""
        return {name: _with_stand_ins(self.sites[name], self.overall) for name in self.training}

    @cached_property
    def shares(self) -> Floats:
        """Each stratum's share of the training sites' records, or of all records if nothing is trained."""
        sites = [self.sites[name] for name in self.training or self.sites]
        key = "trainable" if self.training else "records"
        counts = as_numbers(getattr(self.overall, key)) if self.overall and len(sites) == len(self.sites) else [np.nan]
        if np.isnan(counts).any():
            each = np.array([as_numbers(getattr(site, key)) for site in sites])
            counts = each[~np.isnan(each).any(axis=1)].sum(axis=0)
        return ratio(np.asarray(counts), np.asarray(np.sum(counts)))

    def threshold_for(self, arm: Arm) -> float | None:
        """Returns the rarer class's share, to one digit, if few risks would reach an arm's threshold of 0.5."""
        if not self.variant.may_lower_threshold(arm) or not 0 < (share := float(f"{self.shares.min():.0e}")) < RARE:
            return None
        return share if self.shares.argmin() else round(1 - share, 12)

    def lacks(self, arm: Arm, site: str) -> str:
        """Says why an arm cannot be scored at a site, or with ALL on every test record. Returns "" if it can."""
        if not self.real:
            return ""
        if arm.method.is_pooled:
            return "unavailable on real sites, whose rows cannot be pooled"
        if arm.method.is_solitary and (site in self._away or (site == ALL and self._away)):
            return "unavailable on real sites, where a local model is tested only at home"
        return ""

    @cached_property
    def _away(self) -> set[str]:
        """The sites that are tested with models that did not learn from them."""
        return set(self.tested) - set(() if self.variant.evaluation.leave_one_site_out else self.training)

    @cached_property
    def unavailable(self) -> dict[str, str]:
        """The arms that have no result at all, with the reason."""
        sites = self.tested or [ALL]
        reasons = {name: [self.lacks(arm, site) for site in sites] for name, arm in self.variant.arms.items()}
        return {name: each[0] for name, each in reasons.items() if all(each)}

    @property
    def references(self) -> list[str]:
        gone = self.unavailable
        wanted = [name for name in self.variant.references if name not in gone]
        return wanted or [name for name in self.variant.arms if name not in gone][:1]

    @property
    def limits(self) -> Limits:
        """The limits that figures over several sites must keep."""
        return self.policies or Limits()

    def masks(self, sites: Collection[str]) -> bool:
        """Whether a total of figures over these sites hides each one's part."""
        return self.variant.privacy.secure_sum and len(sites) >= LEAST_SITES

    @cached_property
    def withholding(self) -> list[str]:
        """The tested sites that show no result of their own."""
        return [name for name in self.tested if self.sites[name].withheld == Withheld.RESULTS]

    @cached_property
    def showing(self) -> list[str]:
        return [name for name in self.tested if self.sites[name].withheld < Withheld.RESULTS]

    @cached_property
    def counted(self) -> list[str]:
        """The sites that the overall results are of."""
        counted = {*self.grouped, *self.showing}
        return [name for name in self.tested if name in counted]

    @cached_property
    def uncounted(self) -> list[str]:
        counted = set(self.counted)
        return [name for name in self.tested if name not in counted]

    @cached_property
    def has_masks(self) -> bool:
        """Whether some site's scans are cut to their masks."""
        return any(site.masks for site in self.sites.values())

    @property
    def approximate(self) -> bool:
        """Whether the figures over all records rest on histograms with merged bins."""
        return len(self.counted) > 1 and self.limits.min_count > 1

    @property
    def gappy(self) -> list[str]:
        """The columns that are known to have gaps."""
        known = [self.overall] if self.overall else [site for site in self.sites.values() if not site.too_small]
        return [name for name in self.variant.schema.columns if any(one.columns[name].missing != 0 for one in known)]

    @cached_property
    def tested(self) -> list[str]:
        return [name for name, site in self.sites.items() if site.has(Part.TEST)]

    def leaving_out(self, site: str, trials: list[Trial]) -> list[Trial]:
        return [trial._replace(without=self._places[site]) for trial in trials]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {site: place for place, site in enumerate(sorted(self.training, key=code))}

    @cached_property
    def reported(self) -> list[str]:
        """The sites that get a row of results: those too small to have a test row get the reason."""
        draws = bool(self.variant.evaluation.tested or self.variant.schema.split)
        return list(self.sites) if draws and self.tested else self.tested

    @cached_property
    def fixed(self) -> set[str]:
        """The sites whose test rows are the same in every trial."""
        return set(self.tested) - set(self.training if self.variant.redraws else ())

    @cached_property
    def repeats(self) -> Ints:
        """Each trial's repeat."""
        return np.array([trial.repeat for trial in self.variant.evaluation.trials()])

    def redrawn(self, sites: list[str]) -> tuple[float, float] | None:
        """Returns the mean numbers of test and training records, summed over the sites that redraw their test rows."""
        described = (self.sites[site] for site in sites if site not in self.fixed)
        sizes = [one.sizes.mean(axis=0) for one in described if one.has(Part.TEST)]
        return (sum(size[Part.TEST] for size in sizes), sum(size[Part.TRAIN] for size in sizes)) if sizes else None

    def mean_size(self, sites: list[str], part: Part) -> float:
        """Returns the mean number of records in this part, per site and trial."""
        return float(np.mean([self.sites[site].sizes[:, part] for site in sites]))

    def tested_patients(self, sites: list[str]) -> Tested:
        """Returns these sites' test patients. Those that withhold their results count only as the whole group."""
        tested = [found for site in sites if (found := self.sites[site].tested)]
        whole = len(sites) >= len(self.grouped) and set(self.grouped) <= set(sites)
        tested += [self.group] if self.group and whole else []
        nobody = np.zeros(len(self.variant.schema.outcome.strata), int)
        by_stratum = sum((np.array(one.by_stratum) for one in tested), nobody)
        return Tested(sum(one.patients for one in tested), by_stratum.tolist())


def _with_stand_ins(site: Description, overall: Census | None) -> list[int]:
    """Returns a site's records by stratum, with guesses for the counts that it hides.

    A site that hides them for another's sake gets the shares of its test rows, or else of all sites. Any other gets
    one record in each hidden stratum, and the rest in the first of them.
    """
    if site.covers_strata and not site.too_small:
        shares = site.tested.by_stratum if site.tested and site.tested.patients else overall and overall.trainable
        if shares and None not in shares:
            known = as_numbers(shares)
            return [int(count) for count in np.ceil(known / known.sum() * site.trainable_size)]
    counts = [1 if count is None else count for count in site.trainable]
    if None in site.trainable:
        first = site.trainable.index(None)
        counts[first] = max(counts[first] + site.trainable_size - sum(counts), 0)
    return counts


def summarise_sites(variant: Variant, federation: Federation, sites: list[str], policies: Limits | None) -> SiteSummary:
    """Asks each site to describe its cohort, after agreeing which counts it must hide for the others' sake."""
    trials = variant.evaluation.trials()
    summary, hidings = SiteSummary(variant, {}, policies), dict.fromkeys(sites, Hiding())
    overall = None
    if summary.limits != Limits() and summary.masks(sites) and can_be_covered(variant):
        overall, hidings = overall_census(federation, sites, variant.schema.described, trials, summary.limits)
    replies = federation.ask({site: Describe(trials=trials, hiding=hidings[site]) for site in sites})
    summary = replace(summary, overall=overall, sites={site: replies[site] for site in sites})
    tested_in = dict.fromkeys(sites, trials)
    if variant.evaluation.leave_one_site_out:
        tested_in |= {site: summary.leaving_out(site, trials[:1]) for site in summary.training}
        tasks = {site: Describe(trials=tested_in[site], hiding=hidings[site]) for site in summary.training}
        for site, left_out in federation.ask(tasks).items():
            both = {name: getattr(replies[site], name) + getattr(left_out, name) for name in ("sizes", "patients_in")}
            testing = {"tested": left_out.tested, "withheld": left_out.withheld}
            replies[site] = replies[site].model_copy(update=both | testing)
        summary = replace(summary, sites={site: replies[site] for site in sites})
    return _with_group(summary, federation, tested_in)


def _with_group(summary: SiteSummary, federation: Federation, trials: Mapping[str, list[Trial]]) -> SiteSummary:
    """Decides which of the sites that withhold their results count together.

    The total less the sites that show theirs is one more group that can be seen, so it must keep the rules. So must
    those of its sites that hide their classes, since the others' counts can be taken from it.
    """

    def together(sites: list[str]) -> Tested | None:
        people = np.sum([summary.sites[site].patients_in[:, Part.TEST] for site in sites], axis=0)
        if not summary.masks(sites) or people.min() < summary.limits.min_rows:
            return None
        return tested_together(federation, {site: trials[site] for site in sites}, summary.limits)

    sites = summary.withholding
    hiding = [site for site in sites if None in summary.sites[site].records]
    group = together(hiding)
    if group is None:
        sites = [site for site in sites if None not in summary.sites[site].records]
    if sites != hiding:
        group = together(sites)
    return replace(summary, grouped=sites, group=group) if group else summary
