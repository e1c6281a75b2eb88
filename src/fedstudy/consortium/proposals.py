"""The studies that a hub has proposed. Studies of one name are versions of each other, and only one is open."""

import tomllib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import tomlkit
from filelock import FileLock

from fedstudy.codes import code
from fedstudy.consortium.contacts import contact_of
from fedstudy.federation.wire import encode
from fedstudy.files import write_whole
from fedstudy.hospital.kit_files import KitFile
from fedstudy.hospital.post.letters import LARGEST_LETTER, LONGEST_REMARK, MOST_OPEN, GivenCard, Proposed
from fedstudy.problems import Problem, StudyError, suggest
from fedstudy.results.run_record import RECORD, read_record
from fedstudy.study.loading.checks import check_deployable
from fedstudy.study.loading.given_loading import CARD
from fedstudy.study.loading.load import load_study
from fedstudy.study.pinning import pinned
from fedstudy.study.shared_document import shared, without_sources
from fedstudy.study.study import Study
from fedstudy.transport import Hub, read_hub

_STUDIES, _RECORD, _STUDY, _SENT = "studies", "proposal.json", "study.toml", "sent.json"


class Offer(KitFile):
    """The hub's record of one proposal."""

    study: str  # its hash
    title: str
    version: int  # counts the proposals of this name
    note: str
    sites: list[str]
    proposed: datetime
    is_open: bool = True
    keys: dict[str, str] = {}  # those that it names. A site with none has its key pinned when it is first seen

    def file(self, hub: Hub) -> Path:
        """Returns the hub's own copy of the study, which can be run."""
        return _folder(hub, self.study) / _STUDY

    def letter(self, hub: Hub) -> Proposed:
        sent = _Sent.read(_folder(hub, self.study) / _SENT)
        return Proposed(study=self.study, title=self.title, note=self.note, text=sent.text, cards=sent.cards)

    def names(self, site: str) -> bool:
        return code(site) in map(code, self.sites)


class _Sent(KitFile):
    text: str
    cards: list[GivenCard]


def _folder(hub: Hub, study: str) -> Path:
    return hub.folder / _STUDIES / study[:16]


def _store(hub: Hub, offer: Offer) -> None:
    offer.write(_folder(hub, offer.study) / _RECORD)


def _changing(hub: Hub) -> FileLock:
    return FileLock(hub.folder / _STUDIES / ".lock")


def offers(hub: Hub) -> list[Offer]:
    """Returns them from the oldest to the newest."""
    return sorted(map(Offer.read, (hub.folder / _STUDIES).glob(f"*/{_RECORD}")), key=lambda one: one.proposed)


def as_proposed(folder: Path, study: Study, out: Path | None = None) -> Study:
    """Returns the study with the keys that `propose` gave it, so that the coordinator's own file finds its approvals.

    Those are the keys of the run that `out` holds, or of the open proposal, or of a closed one that all have approved.
    """
    if out and (out / RECORD).is_file():
        return study.with_keys(read_record(out).study.get("keys", {}))
    if not (folder / _STUDIES).is_dir():
        return study
    hub = read_hub(folder)
    for offer in sorted(offers(hub), key=lambda one: (one.is_open, one.proposed), reverse=True):
        if (named := study.with_keys(offer.keys)).digest() == offer.study and (
            offer.is_open or all(contact_of(hub, site).on(offer.study).state == "approved" for site in study.sites)
        ):
            return named
    return study


def changed_keys(hub: Hub, study: Study) -> Iterator[Problem]:
    for site, key in study.keys.items():
        if (now := contact_of(hub, site).key) not in (None, key):
            cause = f"The study names the key {key} for site {site}, which reports {now}."
            remedy = "If its staff confirm that, mend any [keys] in the file, and run `fedstudy hub propose` again."
            yield Problem(f"keys.{site}", cause, remedy)


def propose(hub: Hub, study: Study, note: str = "", add_keys: bool = True) -> Offer:
    """Puts a study in the post for its sites, and closes its earlier version. No source, path or salt goes with it.

    It adds the keys that the sites have reported, so the proposal's hash is that of `as_proposed`.
    """
    hub.require(study.sites)
    study = pinned(study)
    if problems := list(changed_keys(hub, study)):
        raise StudyError(*problems)
    if add_keys:
        study = study.with_keys({site: key for site in study.sites if (key := contact_of(hub, site).key)})
    if max(len(note), len(study.name)) > LONGEST_REMARK:
        raise StudyError(Problem("note", f"It or the name is over {LONGEST_REMARK:,} letters.", "Shorten it."))
    check_deployable(own := load_study(tomllib.loads(text := tomlkit.dumps(without_sources(study.document)))))
    if own.digest() != study.digest():
        cause = "These change the sites' sources, which each hospital sets for itself."
        raise StudyError(Problem("vary", cause, "Remove such keys from [vary] and [variants]."))
    cards = [GivenCard(arm=arm, folder=at.name, text=(at / CARD).read_text("utf-8")) for arm, at in study.saved_models]
    sent = _Sent(text=tomlkit.dumps(shared(study.document)), cards=cards)
    if len(encode(Proposed(study=study.digest(), title=study.name, note=note, **dict(sent)))) > LARGEST_LETTER:
        raise StudyError(Problem(study.name, f"This is over {LARGEST_LETTER // 10**6} MB.", "Test fewer saved models."))
    with _changing(hub):
        known = offers(hub)
        versions = [one for one in known if code(one.title) == code(study.name)]
        if sum(one.is_open for one in known if one not in versions) >= MOST_OPEN:
            remedy = "Close some with `fedstudy hub retract`."
            raise StudyError(Problem(str(hub.folder), f"This hub has {MOST_OPEN} open proposals.", remedy))
        same = next((one for one in versions if one.study == study.digest()), None)
        offer = Offer(
            study=study.digest(),
            title=study.name,
            version=same.version if same else len(versions) + 1,
            note=note or (same.note if same else ""),
            sites=study.sites,
            keys=study.keys,
            proposed=same.proposed if same and same.is_open else datetime.now(UTC),
        )
        write_whole(offer.file(hub), text)
        sent.write(_folder(hub, offer.study) / _SENT)
        _store(hub, offer)
        for one in (one for one in versions if one.is_open and one is not same):
            _store(hub, one.model_copy(update={"is_open": False}))
    return offer


def retract(hub: Hub, name: str) -> Offer:
    """Closes the open proposal of this name or start of a hash. Approvals that were given stay the sites' to end."""
    with _changing(hub):
        known = [one for one in offers(hub) if one.is_open]
        for one in known:
            if code(one.title) == code(name) or (len(name) >= 8 and one.study.startswith(name)):
                _store(hub, one.model_copy(update={"is_open": False}))
                return one
    remedy = suggest(name, [one.title for one in known]) if known else "Check the hub's folder."
    raise StudyError(Problem(name, "No open proposal has this name.", remedy))
