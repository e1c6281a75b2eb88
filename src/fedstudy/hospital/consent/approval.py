"""A site's consent to one exact study, with its aim, for one hub. Studies of one name are versions of each other."""

import getpass
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from fedstudy import plugins
from fedstudy.codes import code
from fedstudy.data.imaging.cache import erase, home_of
from fedstudy.data.modalities import MODALITIES
from fedstudy.data.source import Source
from fedstudy.federation.failure import RefusedError
from fedstudy.files import write_whole
from fedstudy.formats import Fields
from fedstudy.hospital import policy
from fedstudy.hospital.kit_files import STORES, KitFile, changing
from fedstudy.hospital.log import audit
from fedstudy.hospital.log.audit_upgrades import UNNAMED
from fedstudy.hospital.site_data import CACHE
from fedstudy.plugins import Plugin
from fedstudy.problems import Problem, StudyError, suggest
from fedstudy.study.differences import differences
from fedstudy.study.loading.document import kept_card, parse_changes, read_toml
from fedstudy.study.loading.given_loading import CARD
from fedstudy.study.loading.load import load_copy
from fedstudy.study.study import Study
from fedstudy.study.study_upgrades import as_read_by
from fedstudy.transport import HubName, hub_of
from fedstudy.version import FIRST, VERSION

_STUDIES, _RECORD, _STUDY, _STORED = "studies", "approval.json", "study.toml", "study.json"
_AGAIN = "Approve it again."


def _1_to_2(approval: Fields) -> Fields:
    """The approval keeps its hash, which no study has today, so it covers nothing until it is given again."""
    # 0.1.0 wrote its default out, and that did not override what an SPSS or Stata file says.
    source = approval["source"] | ({"encoding": None} if approval["source"].get("encoding") == "utf-8" else {})
    return approval | {"version": FIRST, "hub": None, "by": UNNAMED, "source": source}


class Approval(KitFile):
    """The record of one approval, which is kept beside a copy of the study file."""

    upgrades: ClassVar = (_1_to_2,)

    study: str  # its hash
    title: str
    site: str  # as the study spells it
    hub: HubName | None
    version: str  # of fedstudy, when it was given
    changes: list[str]  # as --set gave them
    source: Source  # as it was shown, with the salt
    plugins: list[Plugin] = []  # of the study and of the source, in the versions that were shown
    approved: datetime
    by: str
    expires: date | None = None  # the last day
    predictions: bool = False  # whether the site writes its patients' test predictions. The hub is not told
    withdrawn: datetime | None = None
    withdrawn_by: str | None = None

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


class _Stored(KitFile):
    """The study as it was approved, with every setting written out."""

    study: Fields


def folder_of(kit: Path, study: str) -> Path:
    return kit / _STUDIES / study[:16]


def record_of(kit: Path, study: str) -> Path:
    return folder_of(kit, study) / _RECORD


def approvals(kit: Path) -> Iterator[Approval]:
    """Returns the kit's approvals, from the oldest to the newest."""
    return iter(sorted(map(Approval.read, (kit / _STUDIES).glob(f"*/{_RECORD}")), key=lambda one: one.approved))


def versions(kit: Path, title: str) -> list[Approval]:
    return [one for one in approvals(kit) if code(one.title) == code(title)]


def consent(kit: Path, study: str, title: str, hubs_plugins: Mapping[str, str] | None = None) -> Approval:
    """Returns the approval of the study with this hash, or raises RefusedError if none stands now."""
    record = record_of(kit, study)
    approval = (_parsed(record.read_bytes(), record) or Approval.read(record)) if record.exists() else None
    if approval is None or approval.study != study:
        raise _refusal_of_another(kit, versions(kit, title), hubs_plugins or {})
    if approval.withdrawn or approval.expired:
        cause = f'The approval of "{approval.title}" was {approval.state}.'
        raise RefusedError("withdrawn" if approval.withdrawn else "expired", cause)
    return approval


@lru_cache(maxsize=16)
def _parsed(content: bytes, path: Path) -> Approval | None:
    """The record is read for every task, and checking its fields again would take longer than most tasks do."""
    return Approval.parse(content, path)


def _refusal_of_another(kit: Path, others: list[Approval], hubs_plugins: Mapping[str, str]) -> RefusedError:
    """Says why a study has no approval, given those of its other versions."""
    live = [one for one in others if not one.withdrawn]
    if not others:
        return RefusedError("unapproved", "The hub asked for a study that is not approved.")
    if not live:
        return RefusedError("withdrawn", f'The approval of "{others[-1].title}" was {others[-1].state}.')
    try:
        with suppress(StudyError):
            approved_study(kit, live[-1])
    except RefusedError as lapsed:
        return lapsed
    for one in live[-1].plugins:
        if (theirs := hubs_plugins.get(one.package, one.version)) != one.version:
            # The staff read this, so the hub's text is shown only if it looks like a version.
            other = theirs if re.fullmatch(r"[0-9][0-9a-z.+!]{0,31}", theirs) else "another version"
            cause = f"The hub has {other} of the plug-in {one.package}, and this site approved {one.version}."
            return RefusedError("plugin-version", cause, [f"{one.package}, of which it approved {one.version}"])
    return RefusedError("changed", f'"{live[-1].title}" has changed since it was approved.')


@contextmanager
def approved_plugins(kit: Path, approval: Approval) -> Iterator[None]:
    """Within this block, only the approval's plug-ins can be imported.

    Raises RefusedError unless the policy still names each, and each is installed in the version that was approved.
    """
    for one in approval.plugins:
        if one.package not in policy.read_policy(kit).plugins:
            cause = f'"{approval.title}" uses {one}, which {policy.FILE} does not list under plugins.'
            raise RefusedError("plugins", cause, [one.package])
        if one not in plugins.installed():
            now = next((other.version for other in plugins.installed() if other[:3] == one[:3]), "none")
            cause = f'"{approval.title}" was approved with {one}, and the version now installed is {now}. {_AGAIN}'
            raise RefusedError("plugin-version", cause, [f"{one.package}, of which it approved {one.version}"])
        if loaded := plugins.stale(one):
            cause = f"This site still has version {loaded} of {one.package} loaded. Start the site again."
            raise RefusedError("plugin-version", cause, [f"{one.package}, for which it must be restarted"])
    with plugins.only({one.package for one in approval.plugins}, kit / policy.FILE):
        yield


def _copy(kit: Path, approval: Approval) -> Study:
    with approved_plugins(kit, approval):
        return load_copy(folder_of(kit, approval.study) / _STUDY, parse_changes(approval.changes))


def stored_study(kit: Path, approval: Approval) -> Fields:
    """Returns what was approved, as `Study.approvable` gives it. No later default changes it."""
    if approval.version == FIRST:
        # That release stored only the study file.
        return as_read_by(FIRST, _copy(kit, approval)).approvable()
    return _Stored.read(folder_of(kit, approval.study) / _STORED).study


def approved_study(kit: Path, approval: Approval) -> Study:
    """Loads the site's copy of the study file, and raises unless it still means exactly what was approved."""
    study = _copy(kit, approval)
    # Of several stages, each candidate is stored, but not each combination, in which another default could show.
    staged = any(variant.selection and len(variant.selection.stages) > 1 for variant in study.variants)
    if study.digest() == approval.study and (approval.version == VERSION or not staged):
        return study
    changes = "".join(f" {one}." for one in differences(stored_study(kit, approval), study.approvable()))
    if approval.version == VERSION:
        path = folder_of(kit, approval.study) / _STUDY
        raise StudyError(Problem(str(path), f"This is no longer the study that was approved.{changes}", _AGAIN))
    cause = f'"{approval.title}" was approved under fedstudy {approval.version}, and this is {VERSION}.'
    raise RefusedError("lapsed", f"{cause}{changes} {_AGAIN}")


def require_hub(kit: Path, approval: Approval) -> None:
    """Refuses another hub. A hub is known by its root certificate, so it may move and renew its kits."""
    now = hub_of(kit)
    if (now and now.root) != (approval.hub and approval.hub.root):
        cause = f'"{approval.title}" was approved for the hub {approval.hub}, and this kit is now for {now}.'
        raise RefusedError("other-hub", f"{cause} {_AGAIN}")


def obstacle(kit: Path, approval: Approval) -> str:
    """Says why an approval that is neither withdrawn nor expired no longer covers its study. It is empty if it does."""
    try:
        if not (approval.withdrawn or approval.expired):
            approved_study(kit, approval)
            require_hub(kit, approval)
    except (RefusedError, StudyError) as error:
        return str(error)
    return ""


def name_in(study: Study, site: str) -> str:
    """Returns the study's spelling of a kit's site."""
    names = {code(name): name for variant in study.variants for name in variant.origin.sites}
    if code(site) not in names:
        cause = f'This kit is for site "{site}", which the study does not name.'
        raise StudyError(Problem("sites", cause, suggest(site, names.values())))
    return names[code(site)]


def terms_of(approval: Approval, stored: Fields) -> audit.Terms:
    own = [variant for variant in stored["variants"].values() if approval.site in variant["sites"]]
    schemas = [variant["data"] for variant in own]
    read = [[*one["columns"], *one["criteria_columns"]] for one in schemas]
    columns = (
        name
        for one, own in zip(schemas, read, strict=True)
        for name in (one["label"], *own, one["patient"], one["split"])
    )
    return audit.Terms(
        title=approval.title,
        aim=stored["about"]["aim"],
        hub=approval.hub,
        sites=list(dict.fromkeys(site for variant in own for site in variant["sites"])),
        file=str(approval.source.location),
        source=list(approval.source.lines()),
        opt_outs=approval.source.exclude,
        columns=list(dict.fromkeys(filter(None, columns))),
        images=any(MODALITIES[one["kind"]].image for one in schemas),
        plugins=list(map(str, approval.plugins)),
    )


def signature(name: str) -> str:
    """Returns the name with the login, since anyone can type a name. Under sudo the login is still the person's."""
    try:
        login = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        login = "unknown" if sys.platform == "win32" else f"user {os.getuid()}"
    return f"{name.strip()} (login {login})" if name.strip() else login


@dataclass(frozen=True)
class Draft:
    """An approval that has yet to be given."""

    approval: Approval
    text: bytes  # of the study file
    stored: Fields
    salt_drawn: bool
    earlier: Approval | None  # the version that this renews or revises
    cards: dict[Path, bytes]  # those of the saved models that it tests, by where the kit keeps them

    @classmethod
    def of(
        cls, kit: Path, site: str, study: Study, text: bytes, changes: list[str], source: Source, expires: date | None
    ) -> "Draft":
        def likeness(other: Approval) -> tuple[bool, bool, datetime]:
            copy = folder_of(kit, other.study) / _STUDY
            same_file = other.changes == changes and copy.is_file() and copy.read_bytes() == text
            return other.study == study.digest(), same_file, other.approved

        drawn, earlier = source.salt is None, max(versions(kit, study.name), key=likeness, default=None)
        if drawn:
            # An earlier salt is kept, so that a run can resume and no new splits overlap the old.
            source = source.model_copy(update={"salt": earlier.source.salt if earlier else secrets.token_hex(16)})
        approval = Approval(
            study=study.digest(),
            title=study.name,
            site=site,
            hub=hub_of(kit),
            version=VERSION,
            changes=changes,
            source=source,
            plugins=study.plugins + ([plugins.find("reader", source.reader)] if source.reader else []),
            approved=datetime.now(UTC),
            by="",
            expires=expires,
        )
        cards = {kept_card(arm, folder) / CARD: (folder / CARD).read_bytes() for arm, folder in study.saved_models}
        return cls(approval, text, study.approvable(), drawn, earlier, cards)

    def give(self, kit: Path, by: str = "") -> None:
        """Logs the approval, and then stores it."""
        approval = self.approval.model_copy(update={"by": signature(by), "approved": datetime.now(UTC)})
        note, terms = f"{approval.title}: {approval.state}", terms_of(approval, self.stored)
        audit.append(kit, audit.Entry(event="approved", study=approval.study, note=note, by=approval.by, terms=terms))
        with changing(kit):
            write_whole(folder_of(kit, approval.study) / _STUDY, self.text)
            for path, card in self.cards.items():
                write_whole(folder_of(kit, approval.study) / path, card)
            _Stored(study=self.stored).write(folder_of(kit, approval.study) / _STORED)
            approval.write(record_of(kit, approval.study))


def withdraw(kit: Path, study: str, changes: list[str], by: str = "") -> list[Approval]:
    """Ends every version of the study that has this file, this name or this start of a hash."""
    title = str((read_toml(Path(study)) | parse_changes(changes)).get("name")) if Path(study).is_file() else study
    known, signed = list(approvals(kit)), signature(by)
    titles = {code(title), *(code(one.title) for one in known if len(study) >= 8 and one.study.startswith(study))}
    found = [one for one in known if code(one.title) in titles]
    if not found:
        remedy = suggest(title, {one.title for one in known}) if known else "Check the kit."
        raise StudyError(Problem(study, "This site has approved no such study.", remedy))
    live, ending = [one for one in found if not one.withdrawn], {"withdrawn": datetime.now(UTC), "withdrawn_by": signed}
    # All end before any is logged, so that a log which cannot be written leaves no version live.
    with changing(kit):
        for approval in live:
            approval.model_copy(update=ending).write(record_of(kit, approval.study))
    for approval in live:
        audit.append(kit, audit.Entry(event="withdrawn", study=approval.study, note=approval.title, by=signed))
    # Nothing else would ever read these sources again, and so nothing would erase a patient who later opts out.
    needed = {home_of(one.source) for one in approvals(kit) if not (one.withdrawn or one.expired)}
    for approval in (one for one in found if home_of(one.source) not in needed):
        erase(kit / CACHE, approval.source)
    # An unfinished run's store can hold embeddings too. If the run is ever resumed, its work is done again.
    for stores in (one for approval in found for one in folder_of(kit, approval.study).glob(f"runs/*/{STORES}")):
        shutil.rmtree(stores, ignore_errors=True)
    return found
