"""Opens a proposal for the site's staff. It is checked as a document, and no data is read."""

from collections.abc import Iterator
from pathlib import Path

from fedstudy import plugins
from fedstudy.hospital import policy
from fedstudy.hospital.consent.approval import name_in
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.inbox import Proposal
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.study.differences import differences
from fedstudy.study.loading.document import read_toml
from fedstudy.study.loading.load import load_copy
from fedstudy.study.shared_document import shared
from fedstudy.study.study import Study, Variant

_ALL = 10_000
_ASK = "Decline it, and ask the hub's team to propose it again from the same version of fedstudy."


def proposed_study(kit: Path, proposal: Proposal) -> Study:
    """Raises StudyError unless the proposal is the study that the hub says it is, and names no file here."""
    try:
        return _checked(kit, proposal)
    except RecursionError:
        raise StudyError(Problem(str(proposal.file(kit)), "Its tables are nested too deeply.", _ASK)) from None


def _checked(kit: Path, proposal: Proposal) -> Study:
    path = proposal.file(kit)
    if shared(document := read_toml(path)) != document:
        raise StudyError(
            Problem(str(path), "This proposal names a source or a folder, which is not the hub's to do.", _ASK)
        )
    with plugins.only(policy.read_policy(kit).plugins, kit / policy.FILE):
        study = load_copy(path, {})
    if (study.digest(), study.name) != (proposal.study, proposal.title):
        raise StudyError(Problem(str(path), "This proposal does not have the hash and name that came with it.", _ASK))
    return study


def outline(kit: Path, site: str, proposal: Proposal) -> dict[str, list[str]]:
    """Returns what a proposal asks, by heading. What would leave is shown at approval, once the data has been read."""
    study = proposed_study(kit, proposal)
    name, rules = name_in(study, site), policy.read_policy(kit)
    own = [variant for variant in study.variants if name in variant.origin.sites]
    sections = {
        "The study": [
            f"Name: {study.name}",
            f"Aim: {study.aim or 'none is given'}",
            f"Hash: {proposal.study}",
            *(f"Sites: {listing(list(variant.origin.sites), _ALL)}" for variant in own),
            *(f"{key}: {text}" for key, text in study.about.items() if key != "aim"),
        ],
        "The coordinator's note": [proposal.note] * bool(proposal.note),
        "What has changed": list(since_earlier(kit, proposal, study)),
        "What it needs": [line for variant in own for line in _needs(variant)],
        "What it trains": [f"{arm.name}: {arm.describe_method()}." for one in own for arm in one.every_arm.values()],
        "Conflicts with this site's policy": list(map(str, rules.conflicts(study, name))),
    }
    return {heading: list(dict.fromkeys(points)) for heading, points in sections.items() if points}


def since_earlier(kit: Path, proposal: Proposal, study: Study) -> Iterator[str]:
    """Yields what changed since the version that was proposed before."""
    if (before := inbox.earlier(kit, proposal)) is None:
        return
    said = f", which this site declined: {before.declined.reason}" if before.declined else "."
    yield f"Against version {before.study[:16]} of {before.received.astimezone().date()}{said}"
    try:
        yield from (f"{one}." for one in differences(proposed_study(kit, before).approvable(), study.approvable()))
    except StudyError:
        yield "That one can no longer be read, so read all of this as a new study."


def _needs(variant: Variant) -> Iterator[str]:
    schema = variant.schema
    strata = f" ({listing(schema.named_strata, _ALL)})" * bool(schema.named_strata)
    yield f"Outcome: {listing(list(schema.outcome_columns.values()))}{strata}"
    if schema.modality.image:
        yield f"Each record's {schema.held}"
    yield from [f"{schema.pool_column}, to pool the images"] if schema.pool_column else ()
    yield from schema.omop.sentences() if schema.omop else ()
    yield from (f"Included only if {words}." for words in schema.criteria_words.values())
    for name, column in (schema.columns | schema.criteria_columns).items():
        bounds = f" from {column.range[0]:g} to {column.range[1]:g}" if column.range else ""
        unit = f", in {column.unit}" if column.unit else ""
        yield f"{name}: {listing(column.levels, _ALL, last='or') or 'a number' + bounds + unit}"
    yield from (f"{name}, to split the patients" for name in (schema.patient, schema.split) if name)
