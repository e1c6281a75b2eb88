"""`site studies`: each approval in a kit, and whether it still holds."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedstudy.hospital.consent.approval import Approval, approvals, obstacle, stored_study
from fedstudy.problems import StudyError


def standing(kit: Path, approval: Approval) -> str:
    return "no longer covered" if obstacle(kit, approval) else approval.state


def studies(kit: Path) -> Iterator[str]:
    found = list(approvals(kit))
    if not found:
        yield "No study is approved yet."
    for at, approval in enumerate(found):
        yield from [""] * bool(at)
        yield f'"{approval.title}": {standing(kit, approval)}'
        yield from (f"  {line}" for line in _details(kit, approval))


def _details(kit: Path, approval: Approval) -> Iterator[str]:
    yield f"Hash: {approval.study[:16]}"
    # If the study cannot be read, the obstacle says why.
    with suppress(StudyError):
        yield f"Aim: {stored_study(kit, approval)['about']['aim'] or 'none is given'}"
    yield f"Hub: {approval.hub or 'not recorded'}"
    yield f"Data: {approval.source.path or approval.source.url or approval.source.location}"
    yield from (f"Runs {plugin}." for plugin in approval.plugins)
    if approval.changes:
        yield f"With: {' '.join(f'--set {change}' for change in approval.changes)}"
    yield f"Approved on {approval.approved.astimezone().date()} by {approval.by}, under fedstudy {approval.version}."
    if approval.withdrawn_by:
        yield f"Withdrawn by {approval.withdrawn_by}."
    if why := obstacle(kit, approval):
        yield why
