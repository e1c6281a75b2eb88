"""`site log`: the audit log for people to read."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fedstudy.codes import code
from fedstudy.hospital import ledger
from fedstudy.hospital.consent.approval import approvals
from fedstudy.hospital.consent.approval_status import standing
from fedstudy.hospital.log import audit
from fedstudy.problems import Problem, StudyError, counted
from fedstudy.results.run_record import RECORD, read_record


def logbook(kit: Path) -> Iterator[str]:
    """Yields a line for each entry, and then the totals."""
    replies, sizes, refused = Counter[str](), Counter[str](), 0
    for entry in audit.entries(kit):
        if entry is None:
            yield "A damaged line. Run this command with --verify."
            continue
        left = f"{'masked ' if entry.masked else ''}{entry.release}" if entry.release else ""
        if left:
            replies[left] += 1
            sizes[left] += entry.size or 0
        refused += entry.event == "refused"
        size = f"{left}, {counted(entry.size or 0, 'byte')}, digest {(entry.digest or '')[:12]}" if left else ""
        study = entry.study and f"study {entry.study[:8]}"
        arm, by = entry.arm and f"arm {entry.arm}", entry.by and f"by {entry.by}"
        parts = (entry.time, entry.event, study, entry.task, arm, size, entry.note, by)
        yield "  ".join(filter(None, parts))
    yield ""
    for approval in approvals(kit):
        yield f'Study {approval.study[:8]}, "{approval.title}": {standing(kit, approval)}.'
    for left, count in sorted(replies.items()):
        yield f"Released as {left}: {counted(count, 'reply', 'replies')}, {counted(sizes[left], 'byte')}."
    yield f"{'' if replies else 'Nothing has been released. '}Refused: {counted(refused, 'request')}."
    if spent := ledger.statement(kit):
        yield spent


def verification(kit: Path, site: str, results: Path | None) -> str:
    """Raises StudyError unless the log is whole."""
    witnesses = {}
    if results:
        folder = results.parent if results.name == RECORD else results
        witnesses = {str(folder): one for name, one in read_record(folder).audit.items() if code(name) == code(site)}
        if not witnesses:
            cause = f"These results hold no audit digest of site {site}."
            raise StudyError(Problem(str(results), cause, "Name a finished run that this site took part in."))
    count, last = audit.verify(kit, witnesses)
    logged = {entry.study for entry in audit.entries(kit) if entry and entry.event == "approved"}
    if lacking := [approval.title for approval in approvals(kit) if approval.study not in logged]:
        raise audit.broken(kit, f'It lacks the approval of "{lacking[0]}", so it was removed or begun again.')
    return f"The audit log is whole: {counted(count, 'entry', 'entries')}." + (f" Last digest: {last}" if last else "")
