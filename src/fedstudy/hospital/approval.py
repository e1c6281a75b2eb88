"""A site's consent to one exact study, by its hash."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from fedstudy.data.codes import code
from fedstudy.data.source import Source
from fedstudy.federation.failure import RefusedError
from fedstudy.files import write_whole
from fedstudy.hospital import audit
from fedstudy.hospital.kept import Kept, changing
from fedstudy.problems import Problem, StudyError, suggest
from fedstudy.study.document import parse_changes, read_toml
from fedstudy.study.load import load_study
from fedstudy.study.study import Study

_STUDIES, _RECORD, _STUDY = "studies", "approval.json", "study.toml"


class Approval(Kept):
    study: str  # its hash
    title: str
    site: str  # as the study spells it
    changes: list[str]  # as --set gave them
    source: Source  # as it was shown, with the salt
    approved: datetime
    expires: date | None = None  # the last day
    withdrawn: datetime | None = None

    @property
    def expired(self) -> bool:
        return self.expires is not None and date.today() > self.expires

    @property
    def state(self) -> str:
        if self.withdrawn:
            return f"withdrawn on {self.withdrawn.astimezone().date()}"
        if self.expires:
            return f"{'expired after' if self.expired else 'approved until'} {self.expires}"
        return "approved"


def folder_of(kit: Path, study: str) -> Path:
    return kit / _STUDIES / study[:16]


def record_of(kit: Path, study: str) -> Path:
    return folder_of(kit, study) / _RECORD


def approvals(kit: Path) -> Iterator[Approval]:
    return map(Approval.read, sorted((kit / _STUDIES).glob(f"*/{_RECORD}")))


def consent(kit: Path, study: str, title: str) -> Approval:
    """The approval that stands now."""
    approval = Approval.read(record_of(kit, study)) if record_of(kit, study).exists() else None
    if approval is None or approval.study != study:
        if any(other.title == title and not other.withdrawn for other in approvals(kit)):
            raise RefusedError("changed", f'"{title}" has changed since it was approved.')
        raise RefusedError("unapproved", "The hub asked for a study that is not approved.")
    if approval.withdrawn or approval.expired:
        raise RefusedError(
            "withdrawn" if approval.withdrawn else "expired",
            f'The approval of "{approval.title}" was {approval.state}.',
        )
    return approval


def approved_study(kit: Path, approval: Approval) -> Study:
    path = folder_of(kit, approval.study) / _STUDY
    study = load_study(path, parse_changes(approval.changes))
    if study.digest() != approval.study:
        raise StudyError(Problem(str(path), "This is no longer the study that was approved.", "Approve it again."))
    return study


def name_in(study: Study, site: str) -> str:
    """The study's spelling of a kit's site."""
    names = {code(name): name for variant in study.variants for name in variant.origin.sites}
    if code(site) not in names:
        cause = f'This kit is for site "{site}", which the study does not name.'
        raise StudyError(Problem("sites", cause, suggest(site, names.values())))
    return names[code(site)]


@dataclass(frozen=True)
class Draft:
    """An approval that has yet to be given."""

    approval: Approval
    text: bytes  # of the study file
    salt_drawn: bool

    @classmethod
    def of(
        cls, kit: Path, site: str, study: Study, text: bytes, changes: list[str], source: Source, expires: date | None
    ) -> "Draft":
        drawn, record = source.salt is None, record_of(kit, study.digest())
        if drawn:
            # An earlier salt is kept, so that a run can resume and no new splits overlap the old.
            salt = Approval.read(record).source.salt if record.exists() else secrets.token_hex(16)
            source = source.model_copy(update={"salt": salt})
        approval = Approval(
            study=study.digest(),
            title=study.name,
            site=site,
            changes=changes,
            source=source,
            approved=datetime.now(UTC),
            expires=expires,
        )
        return cls(approval, text, drawn)

    def give(self, kit: Path) -> None:
        approval = self.approval
        audit.append(
            kit, audit.Entry(event="approved", study=approval.study, note=f"{approval.title}: {approval.state}")
        )
        with changing(kit):
            write_whole(folder_of(kit, approval.study) / _STUDY, self.text)
            approval.write(record_of(kit, approval.study))


def withdraw(kit: Path, study: str, changes: list[str]) -> list[Approval]:
    """Every approval with the name that this study file has, or with this name or start of a hash."""
    title = str((read_toml(Path(study)) | parse_changes(changes)).get("name")) if Path(study).is_file() else study
    known = list(approvals(kit))
    found = [one for one in known if one.title == title or (len(study) >= 8 and one.study.startswith(study))]
    if not found:
        remedy = suggest(title, {one.title for one in known}) if known else "Check the kit."
        raise StudyError(Problem(study, "This site has approved no such study.", remedy))
    for approval in (one for one in found if not one.withdrawn):
        with changing(kit):
            approval.model_copy(update={"withdrawn": datetime.now(UTC)}).write(record_of(kit, approval.study))
        audit.append(kit, audit.Entry(event="withdrawn", study=approval.study, note=approval.title))
    return found
