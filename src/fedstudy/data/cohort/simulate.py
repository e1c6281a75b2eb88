"""[simulate]: deals one file out to simulated sites, whole patients at a time, and gives each its own scanner."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import AfterValidator, Field, field_validator

from fedstudy.arrays import Floats, Ints
from fedstudy.codes import Spelling, code, distinct
from fedstudy.cores import side_by_side
from fedstudy.data.cohort.admission import Cohort, Exclusions, admit, ranks, straddling
from fedstudy.data.cohort.mismatch import refuse_mismatches
from fedstudy.data.cohort.splits import draw, rotate, share_of, shuffled_by_stratum
from fedstudy.data.records import Parsed, Records
from fedstudy.data.schema import Schema
from fedstudy.data.site_names import site_code, slips
from fedstudy.problems import Problem, StudyError, counted, listing, suggest
from fedstudy.seeds import generator
from fedstudy.settings import Settings

HOLDOUT = "holdout"
MAX_SITES = 1_000
_DIRICHLET_DRAWS = 1_000
_LONG = 10_000  # rows a site, from which sites are sorted side by side


class Simulate(Settings):
    by: str | None = None
    only: Annotated[list[Spelling], Field(min_length=1), AfterValidator(distinct)] | None = None
    repeated_ids: Literal["one-patient", "different-patients"] | None = None
    sites: Annotated[int, Field(ge=1, le=MAX_SITES)] | None = None
    split: Literal["iid", "label-skew", "dirichlet"] = "iid"
    ks: Annotated[float, Field(ge=0, le=1)] = 0.4
    alpha: Annotated[float, Field(gt=0)] = 0.5
    holdout: Annotated[float, Field(ge=0)] | None = None
    histogram_shift: list[Annotated[int, Field(ge=0, le=100)]] | None = None

    @field_validator("histogram_shift")
    @classmethod
    def _can_bend(cls, points: list[int] | None) -> list[int] | None:
        if points and {1, 2} & set(points):
            raise ValueError("The two ends stay where they are, so this bends nothing. Give 0, or 3 or more.")
        return points

    @field_validator("holdout")
    @classmethod
    def _share_or_count(cls, holdout: float | None) -> float | None:
        if holdout and holdout > 1 and not float(holdout).is_integer():
            raise ValueError("This is neither a share nor a count. Give a share below 1, or a whole number.")
        return holdout

    def numbered_sites(self) -> list[str]:
        return [f"site{number}" for number in range(1, (self.sites or 0) + 1)]


class Dealt(NamedTuple):
    cohorts: dict[str, Cohort]
    undealt: Exclusions  # rows that were left out before they had a site
    moved: int = 0  # rows that went to their patient's main site, not the one that they name


def deal(parsed: Parsed, schema: Schema, simulate: Simulate, seed: int, file: Path) -> Dealt:
    dealt = _dealt(parsed, schema, simulate, seed, file)
    if simulate.histogram_shift is None:
        return dealt
    return dealt._replace(cohorts=shifted(dealt.cohorts, simulate.histogram_shift, seed, bool(simulate.holdout)))


def _dealt(parsed: Parsed, schema: Schema, simulate: Simulate, seed: int, file: Path) -> Dealt:
    if simulate.by is not None:
        groups, undealt, moved = _by_column(parsed, simulate, file)
        is_long = len(parsed.labels) > _LONG * len(groups)
        admitted = side_by_side(lambda rows: admit(parsed.take(rows), schema, file), list(groups.values()), is_long)
        cohorts = dict(zip(groups, admitted, strict=True))
        return Dealt(_hold_out(cohorts, simulate, seed), undealt, moved)

    everyone = admit(parsed, schema, file)
    apart = _hold_out({"": everyone}, simulate, seed)
    records, names = apart.pop("").records, simulate.numbered_sites()
    strata = records.patient_strata()
    if len(strata) < len(names):
        refuse_mismatches({file.name: everyone}, schema)  # another unit or coding is the likelier cause
        cause = f"There are {counted(len(strata), 'patient')} for {counted(len(names), 'site')}."
        raise StudyError(Problem("simulate.sites", cause, "Ask for fewer sites."))
    site_of_row = _sites_of(strata, simulate, len(names), generator(seed, "deal"))[records.by_patient()[1]]
    dealt = {name: Cohort(records.take(rows), {}) for name, rows in _rows_by_site(site_of_row, names).items()}
    dealt[names[0]] = replace(dealt[names[0]], sparse=everyone.sparse, judged=everyone.judged)
    return Dealt(dealt | apart, everyone.excluded)


def label_skew(class_counts: Floats) -> float:
    """Returns the mean Kolmogorov-Smirnov statistic between pairs of sites, from their counts [site, class]."""
    cumulative = np.cumsum(class_counts / class_counts.sum(axis=1, keepdims=True), axis=1)
    distances = [np.abs(cumulative[at + 1 :] - one).max(axis=1) for at, one in enumerate(cumulative[:-1])]
    return float(np.concatenate(distances).mean()) if distances else 0.0


def _by_column(parsed: Parsed, simulate: Simulate, file: Path) -> tuple[dict[str, Ints], Exclusions, int]:
    """Returns each site's rows, those that have no site, and how many moved to their patient's main site."""
    assert parsed.sites is not None
    spelt, spellings = pd.factorize(parsed.sites)
    written = dict(zip(spellings.tolist(), np.bincount(spelt).tolist(), strict=True))
    # A site is called by its commonest spelling.
    commonest_last = sorted(written, key=lambda spelling: (written[spelling], spelling))
    found = {site_code(spelling): spelling for spelling in commonest_last if code(spelling)}
    in_order = sorted(found, key=lambda key: (len(key) * key.isdigit(), code(found[key])))
    names = simulate.only or [found[key] for key in in_order]
    if not 0 < len(names) <= MAX_SITES:
        cause = f'Column "{simulate.by}" names {counted(len(names), "site")}, and 1 to {MAX_SITES:,} can be run.'
        raise StudyError(Problem("simulate.by", cause, "Name the hospital's column, or keep some with `only`."))
    problems = [
        Problem("simulate.only", f'No row has the site "{name}".', suggest(name, found.values()))
        for name in names
        if site_code(name) not in found
    ]
    for rare, usual in () if simulate.only else slips({name: written[name] for name in names}):
        remedy = f"Join them with `map` in source.columns.{simulate.by}. If both are sites, list all under `only`."
        problems.append(Problem("simulate.by", f'The site "{rare}" looks like a slip for "{usual}".', remedy))
    if problems:
        raise StudyError(*problems)

    place = {site_code(name): at for at, name in enumerate(names)}
    sites = np.array([place.get(site_code(spelling), -1) for spelling in written], dtype=np.int64)[spelt]
    no_site = sum(count for spelling, count in written.items() if not code(spelling))
    undealt = {"no_site": no_site, "other_sites": int((sites < 0).sum()) - no_site}
    named, dealt = sites.copy(), sites >= 0
    if parsed.ids is not None and simulate.repeated_ids != "different-patients":
        ids = ranks(parsed.ids[dealt])
        sites[dealt] = _one_site_a_patient(ids, sites[dealt], names, parsed.lines[dealt], simulate, file)
    return _rows_by_site(sites, names), undealt, int((sites != named).sum())


def _rows_by_site(sites: Ints, names: list[str]) -> dict[str, Ints]:
    """Returns each site's rows, from each row's place in `names`, or -1."""
    order = np.argsort(sites.astype(np.int16), kind="stable")  # numpy sorts short numbers in one pass
    _, *each = np.split(order, np.bincount(sites + 1, minlength=len(names) + 1).cumsum()[:-1])
    return dict(zip(names, each, strict=True))


def _one_site_a_patient(ids: Ints, sites: Ints, names: list[str], lines: Ints, simulate: Simulate, file: Path) -> Ints:
    shared = np.flatnonzero(straddling(ids, sites))
    if len(shared) and simulate.repeated_ids is None:
        cause = f"Some patient ids appear at more than one site ({file.name}, rows {listing(lines[shared].tolist())})."
        remedy = 'Set simulate.repeated_ids = "one-patient" to keep each at the site with most of their records, '
        remedy += 'or "different-patients" if each site numbers its own patients.'
        raise StudyError(Problem("simulate.by", cause, remedy))
    visits = Counter(zip(ids[shared].tolist(), sites[shared].tolist(), strict=True))
    home = dict(sorted(visits, key=lambda visit: (visits[visit], code(names[visit[1]]))))
    sites[shared] = [home[patient] for patient in ids[shared].tolist()]
    return sites


def _hold_out(cohorts: dict[str, Cohort], simulate: Simulate, seed: int) -> dict[str, Cohort]:
    """Takes the patients of `simulate.holdout` out of the cohorts, and makes them one more site."""
    if not simulate.holdout:
        return cohorts
    if HOLDOUT in map(code, cohorts):
        cause = f'The data already has a site called "{HOLDOUT}".'
        raise StudyError(Problem("simulate.holdout", cause, "List that site in evaluation.test_sites instead."))
    names = sorted(cohorts, key=code)
    strata = [cohorts[name].records.patient_strata() for name in names]
    total = sum(map(len, strata))
    count = int(simulate.holdout) if simulate.holdout >= 1 else share_of(total, simulate.holdout)
    if not 0 < count < total:
        cause = f"This sets aside {count:,} of {counted(total, 'patient')}."
        raise StudyError(Problem("simulate.holdout", cause, "Set aside at least one, and leave some to train on."))
    chosen = draw(np.concatenate(strata), count, generator(seed, HOLDOUT))
    left, taken = dict(cohorts), []
    for name, mine in zip(names, np.split(chosen, np.cumsum([len(one) for one in strata])[:-1]), strict=True):
        records = cohorts[name].records
        rows = mine[records.by_patient()[1]]
        taken.append(records.take(rows))
        left[name] = replace(cohorts[name], records=records.take(~rows))
    return left | {HOLDOUT: Cohort(Records.join(taken), {})}


def _sites_of(strata: Ints, simulate: Simulate, sites: int, rng: np.random.Generator) -> Ints:
    if simulate.split == "iid":
        return rotate(strata, sites, rng)
    totals = np.bincount(strata)
    if simulate.split == "label-skew":
        counts = _skewed(totals, sites, simulate.ks)
    else:
        counts = _dirichlet(totals, sites, simulate.alpha, rng)
    dealt = np.empty(len(strata), dtype=np.int64)
    dealt[shuffled_by_stratum(strata, rng)] = np.repeat(np.tile(np.arange(sites), len(totals)), counts.T.ravel())
    return dealt


def _skewed(totals: Ints, sites: int, target: float) -> Ints:
    """Returns patients [site, class] for sites of equal size, as near the target statistic as those sizes allow.

    The statistic is linear between the even deal and the most uneven, which cuts the sorted classes in order.
    """
    in_order = np.repeat(np.arange(len(totals)), totals)
    uneven = np.array([np.bincount(cut, minlength=len(totals)) for cut in np.array_split(in_order, sites)])
    even = np.outer(uneven.sum(axis=1), totals / totals.sum())
    most = label_skew(uneven.astype(np.float64))
    mix = min(target / most, 1.0) if most else 0.0
    # Rounding running totals over both axes keeps every site's size and every class's count.
    wanted = np.rint(((1 - mix) * even + mix * uneven).cumsum(axis=0).cumsum(axis=1)).astype(np.int64)
    counts = np.diff(np.diff(wanted, axis=0, prepend=0), axis=1, prepend=0)
    return _whole(np.maximum(counts, 0).astype(np.float64), totals)


def _dirichlet(totals: Ints, sites: int, alpha: float, rng: np.random.Generator) -> Ints:
    for _ in range(_DIRICHLET_DRAWS):
        counts = _whole(rng.dirichlet(np.full(sites, alpha), size=len(totals)).T, totals)
        if counts.sum(axis=1).all():
            return counts
    cause = "Every draw left a site with no patient."
    raise StudyError(Problem("simulate.alpha", cause, "Raise it, or ask for fewer sites."))


def _whole(shares: Floats, totals: Ints) -> Ints:
    """Rounds `shares` [site, class] to whole patients, who add up to each class's total."""
    running = shares.cumsum(axis=0)
    edges: Ints = np.rint(running / np.where(running[-1] > 0, running[-1], 1) * totals).astype(np.int64)
    return np.diff(edges, axis=0, prepend=0)


def curve(points: int, rng: np.random.Generator) -> tuple[float, ...]:
    """Draws a curve whose inner points move anywhere between their neighbours, as MONAI's RandHistogramShift does."""
    moved = np.linspace(0, 1, points)
    for at in range(1, points - 1):
        moved[at] = rng.uniform(moved[at - 1], moved[at + 1])
    return tuple(moved.tolist())


def shifted(cohorts: dict[str, Cohort], points: list[int], seed: int, holdout: bool) -> dict[str, Cohort]:
    """Gives each site's images one curve. The holdout, which comes last, gets one only if it has an entry too."""
    sites = len(cohorts) - holdout
    if len(points) not in (sites, len(cohorts)):
        cause = f"This has {counted(len(points), 'entry', 'entries')} for {counted(sites, 'site')}."
        raise StudyError(Problem("simulate.histogram_shift", cause, "Give one for each, with 0 for no shift."))
    found = dict(cohorts)
    for at, ((name, cohort), count) in enumerate(zip(cohorts.items(), points, strict=False)):
        if count and cohort.records.images is not None:
            own = curve(count, generator(seed, "histogram shift", at))
            images = np.array([replace(image, curve=own) for image in cohort.records.images.tolist()], dtype=object)
            found[name] = replace(cohort, records=replace(cohort.records, images=images))
    return found
