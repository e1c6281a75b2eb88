"""Two cohorts that a site answers on are the same, or differ by min_count patients.

Otherwise the difference between two runs would be one patient's record. So when few have joined, changed or left, the
site holds back the newcomers and, if need be, leaves out a few more, whom it draws in secret.

Two totals over different sites would likewise differ by one site's part. So the same patients in other company count as
a near cohort, not as the same one.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from itertools import takewhile, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.codes import code
from fedstudy.data.cohort import Cohort
from fedstudy.data.imaging.cache import digests
from fedstudy.data.records import Mask
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.wire import Array, Message
from fedstudy.hospital import audit
from fedstudy.hospital.kept import Kept, changing
from fedstudy.version import FIRST

FOLDER = "cohorts"

_SPARES = 4  # a site with under so many times min_count patients has none to spare for another site's sake

Digests = NDArray[np.uint64]  # [patient]


class _Salt(Kept):
    salt: str


class _Answered(Message):
    cohorts: list[Array] = []  # the sorted digests of each
    companies: list[str] = []  # in which each was answered on
    guessed: list[Array] = []  # each stands for cohorts that may have been near it, and were not remembered


def distinct(
    kit: Path, cohort: Cohort, schema: Schema, source: Source, company: str | None, min_count: int, remember: bool
) -> Cohort:
    """The most of `cohort` that the site may answer on. The same data and company always give the same patients."""
    if min_count == 1 or len(cohort.records.by_patient()[0]) < _SPARES * min_count:
        company = None
    with changing(kit):
        memory, views = Checkpoints(kit / FOLDER), _views(cohort, schema, Path(source.path or ""), _salt(kit))
        found = {name: memory.find(name, _Answered) for name in views}
        unsure = not any(found.values()) and _changed_unnoticed(kit, source)
        earlier = {name: one or _Answered(guessed=[np.sort(views[name])] * unsure) for name, one in found.items()}
        kept = _kept(views, earlier, company, min_count)
        for name, view in views.items() if remember and kept.any() else ():
            own, before = np.sort(view[kept]), earlier[name]
            if not any(np.array_equal(own, one) for one in before.cohorts):
                added = {"cohorts": [*before.cohorts, own], "companies": [*before.companies, company or ""]}
                memory.save(name, before.model_copy(update=added))
    rows = kept[cohort.records.by_patient()[1]]
    return cohort if kept.all() else replace(cohort, records=cohort.records.take(rows), origins=None)


def _changed_unnoticed(kit: Path, source: Source) -> bool:
    """Whether the data or the opt-outs are newer than an answer of the first release, which remembered no cohorts."""
    first = takewhile(lambda entry: entry.version == FIRST, filter(None, audit.entries(kit)))
    answered = [datetime.fromisoformat(entry.time).timestamp() for entry in first if entry.release]
    changed = (Path(path).stat().st_mtime for path in (source.path, source.exclude) if path)
    return bool(answered) and max(changed) > answered[0]


def _kept(views: dict[str, Digests], earlier: dict[str, _Answered], company: str | None, min_count: int) -> Mask:
    # By salted digest, so the same patients stay out from one run to the next and the hub cannot tell who they are.
    # Each company has its own order, so that what one study loses the next need not lose too.
    order = np.argsort(next(iter(views.values())) ^ _digests([(company or "").encode()], b""))
    kept = np.ones(len(order), dtype=bool)
    known = [
        (name, np.isin(view, one), len(one), then is not None and company in (None, then))
        for name, view in views.items()
        for one, then in zip_longest([*earlier[name].cohorts, *earlier[name].guessed], earlier[name].companies)
    ]
    while kept.any():
        near, repeated = [], set()
        for name, was, size, may_repeat in known:
            # A patient whose values have changed has both joined and left, and counts once.
            apart = max((kept & ~was).sum(), size - (kept & was).sum())
            repeated |= {name} if may_repeat and not apart else set()
            near += [(name, was)] * int(apart < min_count)
        nearest = next((was for name, was in near if name not in repeated), None)
        if nearest is None:
            break
        newcomers = kept & ~nearest
        kept[order[(newcomers if newcomers.any() else kept)[order].argmax()]] = False
    return kept


def _views(cohort: Cohort, schema: Schema, file: Path, salt: bytes) -> dict[str, Digests]:
    """Ways to know a patient again, each under a name that says among which cohorts it holds."""
    records, (first, _) = cohort.records, cohort.records.by_patient()
    assert cohort.origins is not None
    ids = [code(str(origin)).encode() for origin in cohort.origins[first]]
    columns = sorted(range(len(schema.columns)), key=list(schema.columns).__getitem__)
    rows = [row.tobytes() for row in np.column_stack([records.features[:, columns], records.labels])]
    if records.images is not None:
        rows = [row + bytes(image) for row, image in zip(rows, digests(records.images), strict=True)]
    ends = [*first[1:], len(rows)]
    values = (b"".join(sorted(rows[start:end])) for start, end in zip(first, ends, strict=False))
    by_values = f"values of {[schema.kind, schema.label, *sorted(schema.columns)]}"
    # Studies that read other columns can be compared only by who is in them.
    if schema.patient:
        named = (one + b"\0" + own for one, own in zip(ids, values, strict=True))
        return {"ids": _digests(ids, salt), f"ids and {by_values}": _digests(named, salt)}
    views = {by_values: _digests(values, salt)}
    if schema.kind == "table":
        with file.open("rb") as content:
            views[f"rows of {hashlib.file_digest(content, 'sha256').hexdigest()}"] = _digests(ids, salt)
    return views


def _digests(patients: Iterable[bytes], salt: bytes) -> Digests:
    """Patients who look alike are told apart by their number."""
    seen, found = Counter[bytes](), bytearray()
    for patient in patients:
        seen[patient] += 1
        found += hashlib.blake2b(b"%d %b" % (seen[patient], patient), key=salt, digest_size=8).digest()
    return np.frombuffer(found, dtype="<u8")


def _salt(kit: Path) -> bytes:
    path = kit / FOLDER / "salt.json"
    if not path.exists():
        _Salt(salt=secrets.token_hex(32)).write(path)
    return bytes.fromhex(_Salt.read(path).salt)
