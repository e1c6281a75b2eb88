"""Two cohorts that a site answers on are the same, or differ by min_count patients.

Otherwise the difference between two runs would be one patient's record. So when few have joined, changed or left, the
site holds back the newcomers and, if need be, leaves out a few more, whom it draws in secret.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedstudy.data.codes import code
from fedstudy.data.cohort import Cohort
from fedstudy.data.imaging.cache import digests
from fedstudy.data.records import Mask
from fedstudy.data.schema import Schema
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.wire import Array, Message
from fedstudy.hospital.kept import Kept, changing

FOLDER = "cohorts"

Digests = NDArray[np.uint64]  # [patient]


class _Salt(Kept):
    salt: str


class _Answered(Message):
    cohorts: list[Array] = []  # the sorted digests of each


def distinct(kit: Path, cohort: Cohort, schema: Schema, file: Path, min_count: int, remember: bool) -> Cohort:
    """The most of `cohort` that the site may answer on. The same data always gives the same patients."""
    with changing(kit):
        memory, views = Checkpoints(kit / FOLDER), _views(cohort, schema, file, _salt(kit))
        earlier = {name: (memory.find(name, _Answered) or _Answered()).cohorts for name in views}
        kept = _kept(views, earlier, min_count)
        for name, view in views.items() if remember and kept.any() else ():
            own = np.sort(view[kept])
            if not any(np.array_equal(own, one) for one in earlier[name]):
                memory.save(name, _Answered(cohorts=[*earlier[name], own]))
    rows = kept[cohort.records.by_patient()[1]]
    return cohort if kept.all() else replace(cohort, records=cohort.records.take(rows), origins=None)


def _kept(views: dict[str, Digests], earlier: dict[str, list[Digests]], min_count: int) -> Mask:
    # By salted digest, so the same patients stay out from one run to the next and the hub cannot tell who they are.
    order = np.argsort(next(iter(views.values())))
    kept = np.ones(len(order), dtype=bool)
    known = [(name, np.isin(view, one), len(one)) for name, view in views.items() for one in earlier[name]]
    while kept.any():
        # A patient whose values have changed has both joined and left, and counts once.
        apart = [max((kept & ~was).sum(), size - (kept & was).sum()) for _, was, size in known]
        repeated = {name for (name, _, _), count in zip(known, apart, strict=True) if not count}
        near = [
            was
            for (name, was, _), count in zip(known, apart, strict=True)
            if count < min_count and name not in repeated
        ]
        if not near:
            break
        newcomers = kept & ~near[0]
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
