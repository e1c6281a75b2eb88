"""What an approval means, in plain words, for whoever has to give it."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fedstudy.data.records import Fault
from fedstudy.data.source import Source
from fedstudy.explain.pictures.gallery import PICTURES
from fedstudy.hospital.consent.approval import obstacle, record_of, stored_study, versions
from fedstudy.hospital.consent.bag_text import bag_terms
from fedstudy.hospital.consent.releases import releases
from fedstudy.hospital.consent.review import Review
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.hospital.post.inbox import proposals
from fedstudy.hospital.post.reading import since_earlier
from fedstudy.hospital.site_data import CACHE, SiteData
from fedstudy.methods.method import Arm
from fedstudy.predict.held_out import PREDICTIONS
from fedstudy.preprocess.images.network_pin import network_name
from fedstudy.problems import StudyError, counted, listing
from fedstudy.study.differences import differences, table_differences
from fedstudy.study.study import Variant

_ALL = 10_000


def disclosure(review: Review) -> dict[str, list[str]]:
    """Returns the approval's points by heading. A point that holds for several variants is made once."""
    approval = review.draft.approval
    sections = {
        "The study": list(_study(review)),
        "What has changed": list(_changes(review)),
        "Plug-ins": list(_plugins(review)),
        "What will be read": list(approval.source.lines()),
        "What will be computed here": [],
        "What will leave this site": [],
        "What never leaves": [
            "Rows, patient ids, file names, any patient's score by itself, the text of errors, and the source file.",
            *(_images_stay(review) if any(variant.schema.modality.image for variant, _ in review.variants) else ()),
            *(_predictions_stay(review) if approval.predictions else ()),
        ],
        "What comes back": ["After each run: the report, this site's own page, and the shared models."],
        "What protects it": [],
        "Be aware": [],
        "This site's policy": list(review.policy.lines().values()),
        "This approval": list(_terms(review)),
    }
    if len(review.variants) > 1:
        sections["The study"].append(f"It is run in {len(review.variants)} variants.")
    for variant, site_data in review.variants:
        trains = not variant.is_test_site(approval.site)
        arms = [arm for one in variant.possible for arm in one.every_arm.values() if not arm.method.is_pooled]
        sections["The study"].append(f"Sites: {listing(list(variant.origin.sites), _ALL)}")
        sections["What will be read"] += _read(variant, site_data, approval.source)
        sections["What will be computed here"] += _computed(variant, arms, trains)
        for heading, points in releases(review, variant).items():
            sections[heading] += points
    return {heading: list(dict.fromkeys(points)) for heading, points in sections.items() if points}


def seal(review: Review) -> str:
    """Returns a digest of all that is shown and would be approved. A later review has it only if nothing changed."""
    draft = review.draft
    # The time is new in each review, and so is a salt that is drawn.
    terms = draft.approval.model_dump(mode="json", exclude={"approved"})
    if draft.salt_drawn:
        del terms["source"]["salt"]
    whole = [terms, hashlib.sha256(draft.text).hexdigest(), disclosure(review)]
    return hashlib.sha256(json.dumps(whole).encode()).hexdigest()


def _study(review: Review) -> Iterator[str]:
    study, approval = review.study, review.draft.approval
    yield f"Name: {study.name}"
    yield f"Aim: {study.aim}" if study.aim else "It gives no aim. You can ask for one, as aim under [about]."
    yield f"Hash: {approval.study}"
    if approval.hub:
        yield f"Hub: {approval.hub}. Its team sees the same in `fedstudy hub status`."
    yield from (f"{key} (may be edited later): {text}" for key, text in study.about.items() if key != "aim")


def _changes(review: Review) -> Iterator[str]:
    kit, approval, earlier = review.kit, review.draft.approval, review.draft.earlier
    if earlier is None:
        for proposal in (one for one in proposals(kit) if one.study == approval.study):
            yield from since_earlier(kit, proposal, review.study)
        return
    given = f"approved on {earlier.approved.astimezone().date()} by {earlier.by}"
    ended = f", and {earlier.state}" if earlier.withdrawn or earlier.expired else ""
    yield f"Against version {earlier.study[:16]}, which was {given}{ended}:"
    try:
        changes = list(map(str, differences(stored_study(kit, earlier), review.draft.stored)))
    except StudyError:
        changes = ["Its settings can no longer be read, so read all of this as a new study"]
    sources = (one.source.model_dump(mode="json", exclude={"salt"}) for one in (earlier, approval))
    changes += map(str, table_differences("source", *sources))
    if earlier.source.salt != approval.source.salt:
        changes.append("The salt is another, so the patients are split anew")
    if earlier.predictions != approval.predictions:
        changes.append(f"Test predictions are {'now' if approval.predictions else 'no longer'} written here")
    if earlier.hub and earlier.hub != approval.hub:
        changes.append(f"The hub was {earlier.hub}, and is now {approval.hub}")
    if earlier.plugins != approval.plugins:
        changes.append(f"It ran {listing(earlier.plugins, _ALL) or 'no plug-in'}")
    if earlier.version != approval.version:
        changes.append(f"fedstudy was {earlier.version}, and is now {approval.version}")
    yield from (f"{change}." for change in changes or ["Nothing has changed"])


def _plugins(review: Review) -> Iterator[str]:
    """Yields each plug-in's package, version and own words."""
    words: dict[tuple[str, str], list[str]] = defaultdict(list)
    for variant in review.study.possible:
        for name, metric in variant.schema.outcome.metrics.items():
            words["metric", name].append(f"{metric.title}, which is {metric.meaning}")
        for arm in variant.every_arm.values():
            words["method", arm.method.type].append(arm.describe_method())
            words["model", arm.model.type].append(arm.describe_model())
    used, reader = review.draft.approval.plugins, review.draft.approval.source.reader or ""
    words["reader", reader] = [f"it fetches this site's records. {review.reader.discloses()}".strip()]
    yield from (f"It runs {plugin}: {own.rstrip('.')}." for plugin in used for own in words[plugin.kind, plugin.name])
    if used:
        yield (
            "A plug-in is not part of fedstudy, and its code can read the patients' data here. What this text says "
            "will leave is true only if the plug-in does no more than it says. Another version needs a new approval."
        )


def _images_stay(review: Review) -> Iterator[str]:
    pictures = record_of(review.kit, review.draft.approval.study).with_name(PICTURES)
    yield f"Images and heat maps. Pictures are written to {pictures}, and decoded images to {review.kit / CACHE}."
    if any(variant.embeds for variant, _ in review.variants):
        yield "The features that a frozen network gives any one image. They are kept with the decoded images."
    yield "An opt-out erases a patient from that cache when the data is next read. Withdrawal empties it of this data."


def _predictions_stay(review: Review) -> Iterator[str]:
    folder = record_of(review.kit, review.draft.approval.study).with_name(PREDICTIONS)
    yield f"Each tested patient's id, outcome and predictions, which you asked to have written to {folder}."


def _read(variant: Variant, site_data: SiteData, source: Source) -> Iterator[str]:
    schema, records = variant.schema, site_data.cohort.records

    def named(name: str) -> str:
        rule = source.rule(name)
        return f"{name} (absent here)" if rule.absent else f'{name} (from "{rule.origin}")' if rule.origin else name

    strata = np.bincount(records.labels, minlength=len(schema.outcome.strata))
    by_stratum = listing([f"{count:,} {name}" for name, count in zip(schema.outcome.strata, strata, strict=True)], _ALL)
    held = f"{counted(len(records), 'record')} of {counted(len(records.by_patient()[0]), 'patient')}"
    yield f"{held}: {by_stratum}." if schema.named_strata else f"{held}."
    yield from schema.omop.sentences() if schema.omop else ()
    for reason, words in schema.criteria_words.items():
        yield f"Included only if {words}. This leaves out {counted(site_data.cohort.excluded[reason], 'row')}."
    if excluded := sum(site_data.cohort.excluded.get(reason, 0) for reason in schema.exclusions):
        yield f"Left out by the study's rules: {counted(excluded, 'more row')}."
    if site_data.opt_outs:
        yield str(site_data.opt_outs._replace(file=str(source.exclude)))
    yield f"Outcome: {listing(list(map(named, schema.outcome_columns.values())))}"
    if schema.modality.image:
        yield f"Each record's {schema.held}{' and mask' * records.has_masks}."
    if schema.has_bags and records.images is not None:
        yield from bag_terms(schema, records.images)
    yield from site_data.remarks
    if schema.columns:
        role = "Features" if schema.predictors or variant.predictors else "Only to describe the patients"
        yield f"{role}: {listing(list(map(named, schema.columns)), _ALL)}"
    if judged := [named(name) for name in schema.criteria_columns]:
        yield f"Only for the inclusion criteria: {listing(judged, _ALL)}"
    if helpers := [named(name) for name in (schema.patient, schema.split) if name]:
        yield f"Only to split the patients: {listing(helpers)}"
    for name, faults in zip(schema.columns, records.faults.T, strict=True):
        for fault, what in ((Fault.OUT_OF_RANGE, "range"), (Fault.UNDECLARED_LEVEL, "levels")):
            if count := int((faults == fault).sum()):
                yield f"{name}: {counted(count, 'value')} outside the study's {what} will count as missing."
    yield "No other column is read."


def _computed(variant: Variant, arms: list[Arm], trains: bool) -> Iterator[str]:
    evaluation = variant.evaluation
    for settings in (arm.preprocess for arm in arms):
        if pin := settings.network:
            yield (
                f"The frozen network {network_name(str(settings.embedding))} turns each image into "
                f"{counted(pin.features, 'feature')}. The hub sends its weights, which hold no code, and this site "
                f"takes them only if their digest is {pin.sha256}."
            )
    if not trains:
        whose = "The other sites' models" if variant.evaluation.test < 1 else "Models that exist already"
        yield f"Nothing is trained here. {whose} are tested on this site's patients."
        yield from (f"Arm {arm.name}: {arm.describe_method()}." for arm in arms if arm.is_given)
        return
    if variant.effect:
        yield f"Once, on every row: the effect of {variant.effect.describe_method()}."
    if not variant.arms:
        return
    for arm in (arm for arm in arms if arm is not variant.effect):
        rounds = f", {counted(arm.training.rounds, 'round')}" if arm.model.trains_in_rounds else ""
        trained = f"method {arm.method.type}, model {arm.model.type}{rounds}"
        yield f"Arm {arm.name}: {arm.describe_method() if arm.is_given else trained}."
    for number, stage in enumerate(variant.selection.stages if variant.selection else [], 1):
        yield f"First, selection stage {number} trains {stage.method} with each of: {'; '.join(stage.candidates)}."
    more = [", and again without each other site"] * evaluation.leave_one_site_out
    more += [", then once on every row"] * evaluation.final_fit
    if evaluation.most_bootstraps and not variant.privacy.dp:
        more.append(f", and on up to {evaluation.most_bootstraps:,} resamples of its patients")
    yield f"Each arm is trained in {counted(len(evaluation.trials()), 'trial')}{''.join(more)}."


def _terms(review: Review) -> Iterator[str]:
    approval = review.draft.approval
    if approval.expired:
        yield f"It expired after {approval.expires}, which is in the past, so the site will refuse the study."
    else:
        until = f"to the end of {approval.expires}, or " if approval.expires else ""
        yield f"It holds {until}until `fedstudy site withdraw`, for any number of runs of this exact study."
    yield "A change to the aim or to any setting needs a new approval, and so does another hub."
    others = (one for one in versions(review.kit, approval.title) if one.study != approval.study)
    if live := [one.study[:16] for one in others if not (one.withdrawn or one.expired or obstacle(review.kit, one))]:
        yield f"Other versions stay approved: {listing(live, _ALL)}. To end them, withdraw the study first."
    if review.draft.salt_drawn:
        where = record_of(review.kit, approval.study)
        how = "the earlier version's is" if review.draft.earlier else "one is drawn and"
        yield f"A secret salt decides who is in each split. The source has none, so {how} kept in {where}."
    else:
        yield "The source's salt decides who is in each split. It protects only while the hub cannot know or guess it."
    if any(variant.privacy.secure_sum for variant, _ in review.variants):
        yield f"This site's key for secure sums: {own_fingerprint(review.kit)}"
        named = review.study.keys
        if peers := [site for site in named if site != approval.site]:
            yield (
                f"The study names the keys of {listing(peers, _ALL)}, and this site will take no others for them. "
                "To know that they are theirs, confirm with each, not through the hub, that it has approved this hash."
            )
        if unnamed := [site for site in review.study.sites if site not in (*named, approval.site)]:
            yield (
                f"It names no key for {listing(unnamed, _ALL)}. Such a key is pinned when it is first seen, "
                "so compare `fedstudy site peers` with them by phone."
            )
