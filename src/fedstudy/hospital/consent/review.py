"""What `site approve` does before it asks: it reads the data, and finds every conflict with the site's policy."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import tomlkit

from fedstudy import plugins
from fedstudy.data.readers.reader import Reader, reader_of
from fedstudy.federation.failure import RefusedError
from fedstudy.hospital import ledger, peers, policy
from fedstudy.hospital.consent.approval import Draft, name_in
from fedstudy.hospital.post.inbox import Proposal
from fedstudy.hospital.post.reading import proposed_study
from fedstudy.hospital.site_data import SiteData, open_site, read_site_data, site_data_key
from fedstudy.problems import Problem, StudyError
from fedstudy.runner.planning.starts import network_problems
from fedstudy.study.loading.checks import check_deployable
from fedstudy.study.loading.document import parse_changes
from fedstudy.study.loading.load import load_study
from fedstudy.study.loading.source_file import load_source
from fedstudy.study.pinning import pinned
from fedstudy.study.study import Study, Variant


@dataclass(frozen=True)
class Review:
    kit: Path
    study: Study
    draft: Draft
    policy: policy.Policy
    variants: list[tuple[Variant, SiteData]]  # those that name this site
    reader: Reader


def review(
    kit: Path,
    site: str,
    study_file: Path | Proposal,
    changes: list[str],
    source_file: Path,
    expires: date | None,
    predictions: bool = False,
) -> Review:
    """Raises StudyError if the study cannot be approved. It imports no plug-in that the policy does not name."""
    rules = policy.read_policy(kit)
    with plugins.only(rules.plugins, kit / policy.FILE):
        if isinstance(study_file, Path):
            written = load_study(study_file, parse_changes(changes))
            if (study := pinned(written, fetch_pinned=False)) is not written:
                # The site's copy of the study is read again with these changes, and must then fetch nothing.
                pins = tomlkit.inline_table()
                pins.update(study.document["networks"])
                changes = [*changes, f"networks={pins.as_string()}"]
        elif changes:
            raise StudyError(
                Problem("--set", "A proposal is approved as it is.", "Decline it, and say what to change.")
            )
        else:
            study, study_file = proposed_study(kit, study_file), study_file.file(kit)
        check_deployable(study)
        if problems := list(network_problems(study, fetch=False)):
            raise StudyError(*problems)
        site = name_in(study, site)
        if problems := list(peers.key_problems(kit, site, study.keys)):
            raise StudyError(*problems)
        variants = [variant for variant in study.variants if site in variant.origin.sites]
        sources = [load_source(source_file, variant.schema, site) for variant in variants]
        draft = Draft.of(kit, site, study, study_file.read_bytes(), changes, sources[0], expires)
        draft = replace(draft, approval=draft.approval.model_copy(update={"predictions": predictions}))
        read, source = {site_data_key(variant): variant for variant in variants}, draft.approval.source
        site_data = {key: read_site_data(variant, source, study, kit, rules.limits) for key, variant in read.items()}
        reader = reader_of(variants[0].schema, source)
    found = Review(kit, study, draft, rules, [(one, site_data[site_data_key(one)]) for one in variants], reader)
    if conflicts := list(_conflicts(found)):
        remedy = "Ask for the study to be changed, or change the policy."
        raise StudyError(*(Problem(f"{kit / policy.FILE}, {one.code}", str(one), remedy) for one in conflicts))
    return found


def _conflicts(found: Review) -> Iterator[RefusedError]:
    name, rules = found.draft.approval.site, found.policy
    yield from rules.conflicts(found.study, name)
    try:
        ledger.require_budget(found.kit, found.study, name, None, rules.max_epsilon)
    except RefusedError as conflict:
        yield conflict
    for variant, site_data in ((one, held) for each, held in found.variants for one in each.possible):
        open_site(name, variant, site_data.cohort, rules.limits, found.kit, found.kit)
