"""The studies that the hub has proposed to a site, and the site's answer to each. Nothing here gives consent."""

import hashlib
import shutil
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

from fedstudy.codes import code
from fedstudy.files import write_whole
from fedstudy.hospital.consent.approval import Approval, obstacle, record_of, signature
from fedstudy.hospital.kit_files import KitFile, changing
from fedstudy.hospital.log import audit
from fedstudy.hospital.post.letters import LONGEST_REMARK, MOST_OPEN, Proposed, Standing
from fedstudy.problems import Problem, StudyError, listing, suggest
from fedstudy.study.loading.document import kept_card
from fedstudy.study.loading.given_loading import CARD
from fedstudy.transport import hub_of
from fedstudy.version import VERSION

_INBOX, _RECORD, _STUDY = "inbox", "proposal.json", "study.toml"
_MOST_KEPT = 2 * MOST_OPEN  # beyond that, closed proposals make room, so that a hub cannot fill the disk


class Refusal(BaseModel):
    reason: str
    by: str
    given: datetime


class Proposal(KitFile):
    """The hub wrote `title` and `note`, and only claims that `study` is the hash."""

    study: str
    title: str
    note: str
    received: datetime
    is_open: bool = True  # until the hub retracts or revises it
    declined: Refusal | None = None

    def file(self, kit: Path) -> Path:
        return _folder(kit, self.study) / _STUDY


def _folder(kit: Path, study: str) -> Path:
    return kit / _INBOX / study[:16]


def _find(kit: Path, study: str) -> Proposal | None:
    path = _folder(kit, study) / _RECORD
    return found if path.exists() and (found := Proposal.read(path)).study == study else None


def _store(kit: Path, proposal: Proposal) -> None:
    proposal.write(_folder(kit, proposal.study) / _RECORD)


def proposals(kit: Path) -> list[Proposal]:
    """Returns them from the oldest to the newest."""
    return sorted(map(Proposal.read, (kit / _INBOX).glob(f"*/{_RECORD}")), key=lambda one: one.received)


def proposal_named(kit: Path, name: str) -> Proposal:
    """Returns the proposal with this start of a hash, or else the open one of this name."""
    known = proposals(kit)
    found = [one for one in known if len(name) >= 8 and one.study.startswith(name)]
    found = found or [one for one in known if one.is_open and code(one.title) == code(name)]
    if len(found) > 1:
        remedy = f"Name one by its hash: {listing([one.study[:16] for one in found], last='or')}."
        raise StudyError(Problem(name, "Several proposals have this name.", remedy))
    if not found:
        remedy = suggest(name, titles) if (titles := {one.title for one in known if one.is_open}) else "It is empty."
        raise StudyError(Problem(name, "This is neither a file nor a study in the site's inbox.", remedy))
    return found[0]


def earlier(kit: Path, proposal: Proposal) -> Proposal | None:
    """Returns the version that was proposed before this one."""
    alike = (one for one in proposals(kit) if code(one.title) == code(proposal.title))
    return next((one for one in reversed(list(alike)) if one.received < proposal.received), None)


def note_digest(note: str) -> str:
    return hashlib.sha256(note.encode(errors="replace")).hexdigest()


def receive(kit: Path, letter: Proposed) -> bool:
    """Stores a proposal, and returns whether it is new. Of one that is here already, only the note can change."""
    known = _find(kit, letter.study)
    if not (known and known.note == letter.note):
        with changing(kit):
            if known := _find(kit, letter.study):
                _store(kit, known.model_copy(update={"note": letter.note}))
            else:
                _admit(kit, letter)
        note = (known.title if known else letter.title) + f": {letter.note}" * bool(letter.note)
        audit.append(kit, audit.Entry(event="proposed", study=letter.study, note=note))
    return not known


def _admit(kit: Path, letter: Proposed) -> None:
    folder, kept = _folder(kit, letter.study), proposals(kit)
    closed = [one for one in kept if not one.is_open]
    refusal = StudyError(Problem(str(folder.parent), "This proposal cannot be kept.", "Tell the hub's team."))
    if (folder / _RECORD).exists() or len(kept) - len(closed) >= MOST_OPEN:
        raise refusal
    for one in closed[: max(len(kept) + 1 - _MOST_KEPT, 0)]:
        shutil.rmtree(_folder(kit, one.study))
    try:
        write_whole(folder / _STUDY, letter.text)
        for card in letter.cards:
            write_whole(folder / kept_card(card.arm, Path(card.folder)) / CARD, card.text)
        _store(kit, Proposal(study=letter.study, title=letter.title, note=letter.note, received=datetime.now(UTC)))
    except (OSError, ValueError):
        # With no record, it would never be counted or cleared away.
        shutil.rmtree(folder, ignore_errors=True)
        raise refusal from None


def keep_open(kit: Path, studies: list[str]) -> None:
    """Closes every other proposal."""
    for study in (one.study for one in proposals(kit) if one.is_open != (one.study in studies)):
        with changing(kit):
            if found := _find(kit, study):
                # One that is proposed again is the newest version.
                received = datetime.now(UTC) if study in studies else found.received
                _store(kit, found.model_copy(update={"is_open": study in studies, "received": received}))


def decline(kit: Path, proposal: Proposal, reason: str, by: str = "") -> None:
    """Records a refusal. The hub is told the reason, and not who gave it."""
    if not 0 < len(reason := reason.strip()) <= LONGEST_REMARK:
        raise StudyError(Problem("reason", f"This needs 1 to {LONGEST_REMARK:,} letters.", "Say what should change."))
    if standing(kit, proposal.study).state == "approved":
        raise StudyError(Problem(proposal.title, "This site has approved this study.", "Withdraw it first."))
    refusal = Refusal(reason=reason, by=signature(by), given=datetime.now(UTC))
    note = f"{proposal.title}: {reason}"
    audit.append(kit, audit.Entry(event="declined", study=proposal.study, note=note, by=refusal.by))
    with changing(kit):
        _store(kit, (_find(kit, proposal.study) or proposal).model_copy(update={"declined": refusal}))


def standing(kit: Path, study: str) -> Standing:
    """Returns the site's last word on a study, whether it came by post or by hand."""
    proposal = _find(kit, study)
    refusal, note = (proposal.declined, note_digest(proposal.note)) if proposal else (None, None)
    approval = Approval.read(record_of(kit, study)) if record_of(kit, study).exists() else None
    approval = approval if approval and approval.study == study else None
    if refusal and not (approval and approval.approved > refusal.given):
        return Standing(state="declined", reason=refusal.reason, note=note)
    if approval is None:
        return Standing(state="waiting" if proposal else "unseen", note=note)
    if approval.withdrawn or approval.expired:
        return Standing(state="withdrawn" if approval.withdrawn else "expired", note=note)
    hub = hub_of(kit)
    if (hub and hub.root) != (approval.hub and approval.hub.root) or (
        approval.version != VERSION and obstacle(kit, approval)
    ):
        return Standing(state="lapsed", note=note)
    return Standing(state="approved", until=approval.expires, note=note)
