"""Two cohorts that a site answers on are the same, or differ by min_count patients. So does each of their columns.

Otherwise the difference between two runs would be one patient's values. So when few have joined, changed or left, the
site holds back the newcomers and, if need be, leaves out a few more, whom it draws in secret. In a column that has gaps
it does that with values, and keeps their patients.

Two totals over different sites would likewise differ by one site's part. So the same patients in other company count as
a near cohort, not as the same one.

The patient flow counts who is left after each inclusion criterion, so those steps are kept apart in the same way.
"""

import hashlib
import secrets
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from pathlib import Path

import numpy as np

from fedstudy.arrays import Ints, Mask
from fedstudy.codes import code
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.readers.reader import reader_of
from fedstudy.data.records import Parsed
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.hospital.kit_files import KitFile, changing
from fedstudy.hospital.log import audit
from fedstudy.hospital.views import Digests, View, salted_ids, step_views, views_of
from fedstudy.settings import Settings
from fedstudy.version import FIRST

FOLDER = "cohorts"


class _Salt(KitFile):
    salt: str


class _Answer(Settings):
    digests: str
    named: str
    terms: str
    company: str | None = None  # None for a guess at an answer that was not remembered

    @classmethod
    def of(cls, view: View, among: Mask, company: str | None) -> "_Answer":
        def packed(digests: Digests | None) -> str:
            return "" if digests is None else np.sort(digests[among & (digests > 0)]).astype("<u8").tobytes().hex()

        return cls(digests=packed(view.digests), named=packed(view.named), terms=view.terms, company=company)


class _Answers(KitFile):
    """Every cohort that the site has answered on, as one view sees it."""

    answers: list[_Answer] = []


def distinct(
    kit: Path, cohort: Cohort, schema: Schema, source: Source, company: str | None, min_count: int, remember: bool
) -> Cohort:
    """Returns as much of `cohort` as the site may answer on. The same data and company give the same patients."""
    if not len(cohort.records):
        return cohort
    with changing(kit):
        views = views_of(cohort, schema, source, _salt(kit), min_count)
        everyone = np.ones(len(views[0].digests), dtype=bool)
        paths = {view.name: _path(kit, view) for view in views}
        earlier = {name: _Answers.read_or_new(path).answers for name, path in paths.items()}
        if not any(earlier.values()) and _changed_unnoticed(kit, source):
            earlier = {view.name: [_Answer.of(view, everyone, None)] for view in views}

        def safe(among: Mask, seen: list[View]) -> Mask:
            # A site with very few patients has none to spare for another site's sake, and shows no figure of its own.
            spare = among.sum() > min_count > 1
            pairs = [_Pair.of(view, one, among, company, spare) for view in seen for one in earlier[view.name]]
            return _safe_patients(among, pairs, np.argsort(views[0].digests, kind="stable"), min_count)

        gappy = {view.column for view in views if not view.digests.all()} - {None}
        included = safe(everyone, [view for view in views if view.column not in gappy])
        shown = {}
        for column in gappy:
            own = [view for view in views if view.column == column]
            shown[column] = safe(included & (own[0].digests > 0), own)
        for view in views if remember and included.any() else ():
            given = _Answer.of(view, shown.get(view.column, included), company or "")
            if given not in earlier[view.name]:
                _Answers(answers=[*earlier[view.name], given]).write(paths[view.name])
    return _without(cohort, included, shown)


def distinct_flow(kit: Path, parsed: Parsed, schema: Schema, source: Source, min_count: int, remember: bool) -> Parsed:
    """Returns the rows as the patient flow may count them. Whoever is held back at a criterion counts as failing it.

    Otherwise two criteria that differ by one patient would show which of the other criteria that patient meets.
    """
    if parsed.meets is None:
        return parsed
    origins, by = parsed.ids, "ids"
    if origins is None:
        origins, by = parsed.lines, f"rows of {reader_of(schema, source).digest_of(source) or source.location}"
    ids, patient = np.unique([code(one) for one in origins.tolist()], return_inverse=True)
    meets, earlier, given = parsed.meets.copy(), dict[Path, list[_Answer]](), list[tuple[Path, _Answer]]()

    def safe(rows: Mask, name: str) -> Mask:
        counts, pairs = np.bincount(patient[rows], minlength=len(ids)), list[_Pair]()
        views = step_views(patients, counts, name)
        for view in views:
            if (path := _path(kit, view)) not in earlier:
                earlier[path] = _Answers.read_or_new(path).answers
            pairs += [_Pair.of(view, one, counts > 0, None, False) for one in earlier[path]]
        kept = _safe_patients(counts > 0, pairs, np.argsort(patients, kind="stable"), min_count)
        given.extend((_path(kit, view), _Answer.of(view, kept, "")) for view in views if kept.any())
        return np.asarray(rows & kept[patient])

    with changing(kit):
        patients = salted_ids(ids.tolist(), _salt(kit))
        left = read = safe(np.ones(len(patient), dtype=bool), f"flow of {by}")
        for at, criterion in enumerate(schema.criteria):
            # By itself first, so that what is held back owes nothing to the criteria before it.
            alone = safe(meets[:, at], f"{by} by {code(source.origin(criterion.column))}")
            left = meets[:, at] = safe(left & alone, f"flow of {by}")
        for path, answer in given if remember else ():
            if answer not in earlier[path]:
                earlier[path].append(answer)
                _Answers(answers=earlier[path]).write(path)
    return replace(parsed, meets=meets).take(read)


def _path(kit: Path, view: View) -> Path:
    return kit / FOLDER / f"{hashlib.sha256(view.name.encode()).hexdigest()[:32]}.json"


def _without(cohort: Cohort, included: Mask, shown: dict[int | None, Mask]) -> Cohort:
    patient, features = cohort.records.by_patient()[1], cohort.records.features.copy()
    for column, own in shown.items():
        features[~own[patient], column] = np.nan
    return replace(cohort, records=replace(cohort.records, features=features).take(included[patient]))


@dataclass
class _Pair:
    """A view of today's patients, against one earlier answer."""

    name: str
    places: Ints  # [patient]: the place of their digest among the distinct ones
    excess: Ints  # [digest]: today's patients less the earlier ones
    total: int  # the patients of both
    may_repeat: bool

    @classmethod
    def of(cls, view: View, answer: _Answer, among: Mask, company: str | None, spare: bool) -> "_Pair":
        today = view.digests
        before, named = (np.frombuffer(bytes.fromhex(packed), "<u8") for packed in (answer.digests, answer.named))
        if view.named is not None and 2 * np.isin(named, view.named).sum() > len(before):
            today, before = view.named, named
        found, places = np.unique(np.concatenate([today, before]), return_inverse=True)
        now, then = np.split(places, [len(among)])
        excess = np.bincount(now[among], minlength=len(found)) - np.bincount(then, minlength=len(found))
        alike = company in (None, answer.company) and view.terms == answer.terms
        may_repeat = answer.company is not None and (alike or not spare)
        return cls(view.name, now, excess, int(among.sum()) + len(before), may_repeat)

    @property
    def left(self) -> int:
        return int(-self.excess[self.excess < 0].sum())

    @property
    def apart(self) -> int:
        """By how many patients the two differ. One whose values changed counts once, unless nobody is in both."""
        joined = int(self.excess[self.excess > 0].sum())
        return self.total if joined + self.left == self.total else max(joined, self.left)


def _safe_patients(among: Mask, pairs: list[_Pair], order: Ints, min_count: int) -> Mask:
    """Leaves patients out until no earlier answer is near.

    `order` is by salted digest, so the same patients stay out of each run and the hub cannot tell who they are.
    """
    included = among.copy()
    while included.any():
        pairs = [pair for pair in pairs if pair.left < min_count]
        near = [pair for pair in pairs if pair.apart < min_count]
        repeated = {pair.name for pair in near if pair.may_repeat and not pair.apart}
        nearest = next((pair for pair in near if pair.name not in repeated), None)
        if nearest is None:
            break
        newcomers = included & (nearest.excess[nearest.places] > 0)
        patient = order[(newcomers if newcomers.any() else included)[order].argmax()]
        included[patient] = False
        for pair in pairs:
            pair.excess[pair.places[patient]] -= 1
            pair.total -= 1
    return included


def _changed_unnoticed(kit: Path, source: Source) -> bool:
    """Whether the data or the opt-outs are newer than an answer of the first release, which remembered no cohorts."""
    first = takewhile(lambda entry: entry.version == FIRST, filter(None, audit.entries(kit)))
    answered = [datetime.fromisoformat(entry.time).timestamp() for entry in first if entry.release]
    changed = (Path(path).stat().st_mtime for path in (source.path, source.exclude) if path)
    return bool(answered) and max(changed, default=0) > answered[0]


def _salt(kit: Path) -> bytes:
    path = kit / FOLDER / "salt.json"
    if not path.exists():
        _Salt(salt=secrets.token_hex(32)).write(path)
    return bytes.fromhex(_Salt.read(path).salt)
