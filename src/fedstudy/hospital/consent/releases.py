"""Says what leaves a site and who sees it, for the approval and the audit log. It follows from the site's duties."""

from collections.abc import Iterator
from dataclasses import asdict

from fedstudy.federation.limits import Limits
from fedstudy.federation.remote import Begin
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.secure_sum.ring import collusion
from fedstudy.federation.serving import Receipt
from fedstudy.federation.task import Task
from fedstudy.hospital import ledger
from fedstudy.hospital.consent.review import Review
from fedstudy.methods.method import Arm
from fedstudy.problems import listing
from fedstudy.study.duties import AMONG_THREE, TaskKind, duties
from fedstudy.study.rules import under_rules
from fedstudy.study.study import Variant

_ALL = 10_000
_UNMASKED = {
    "summary": "the hub, and readers of the results",
    "sum": "the hub, as this site's own part",
    "model": "the hub, the other sites, and holders of the results",
}


def releases(review: Review, variant: Variant) -> dict[str, list[str]]:
    """Returns the approval's points on what leaves, what protects it and what does not, by heading."""
    trains = not variant.is_test_site(review.draft.approval.site)
    variant = under_rules(variant, len(variant.training_sites), review.policy.limits)
    arms = [arm for one in variant.possible for arm in one.every_arm.values() if trains and not arm.method.is_pooled]
    return {
        "What will leave this site": [
            *_replies(variant, trains, review.policy.limits),
            *_models(review, variant, arms),
        ],
        "What protects it": list(_protections(review, variant, arms)),
        "Be aware": list(_cautions(review, variant, arms)),
    }


def _replies(variant: Variant, trains: bool, limits: Limits) -> Iterator[str]:
    arms: dict[tuple[str, str], list[str]] = {(Begin.leaves, _UNMASKED["summary"]): []}
    for one in variant.possible:
        for arm, kinds in duties(one, len(one.origin.sites), trains, real=True).items():
            for kind in kinds:
                leaves = kind.leaves.format(**asdict(limits))
                arms.setdefault((leaves, _audience(kind, one, arm)), []).append(arm)
    for (leaves, seen), names in sorted(arms.items(), key=lambda each: each[0][1], reverse=True):
        named = listing([name for name in dict.fromkeys(names) if name], _ALL)
        yield f"{f'For {named}: {leaves}' if named else leaves[0].upper() + leaves[1:]}. Seen by {seen}."
    if subgroups := variant.evaluation.subgroups:
        each = [f"{one.column} (cut at {listing(one.cuts, _ALL)})" if one.cuts else one.column for one in subgroups]
        yield f"The subgroups are the levels of {listing(each, _ALL)}."


def _audience(kind: TaskKind, variant: Variant, name: str) -> str:
    """Says who sees a task's reply in the worst case, when the fewest sites take part."""
    arm, sites = variant.every_arm.get(name), len(variant.origin.sites)
    if kind.release != "sum" or not variant.privacy.secure_sum:
        return audience(Receipt(release=kind.release), variant, 0)
    if kind.unmasked is not Task.unmasked:
        own = "as this site's own figure, if it has enough patients"
        total = f"the hub, only in a total over {LEAST_SITES} sites or more"
        if kind in AMONG_THREE:
            return total
        return f"{total}. Among fewer sites, the hub sees it {own}" if sites >= LEAST_SITES else f"the hub, {own}"
    if arm:
        sites = len(variant.training_sites) - variant.evaluation.leave_one_site_out
        sites = arm.method.fewest_sites(sites) if kind.once is not Task.once else sites
    return audience(Receipt(arm=name, release="sum", masked=sites > 1), variant, sites)


def _models(review: Review, variant: Variant, arms: list[Arm]) -> Iterator[str]:
    if shared := list(dict.fromkeys(arm.name for arm in arms if arm.method.takes_totals)):
        yield (
            f"The shared model of {listing(shared, _ALL)}, which is made from the totals. Seen by the hub, the other "
            "sites, and holders of the results."
        )
    for arm in arms:
        yield from arm.disclosures(review.draft.approval.site)
        if arm.method.takes_totals and not arm.dp and (sums := arm.pipeline(variant.schema).discloses()):
            yield f"About {arm.name}: {sums}"
    yield (
        "If the site refuses a request, a code for the reason. It names a column if the values of "
        f"{review.policy.min_count} patients or more do not fit the study. Seen by the hub."
    )
    if not any(arm.method.passes_models for arm in arms):
        yield "No model that is trained here alone."


def _protections(review: Review, variant: Variant, arms: list[Arm]) -> Iterator[str]:
    own, privacy = review.policy.limits, variant.privacy
    if own != Limits():
        yield (
            f"Counts of patients below {own.min_count} are hidden, with whatever would give them back. This site shows "
            f"no result of its own if it has under {own.min_rows} test patients, or under {own.min_count} patients "
            "of a class in all its data. Otherwise its test results leave, and they include how many test records of "
            "each class were predicted rightly and wrongly, however few those are."
        )
    if own.min_count > 1:
        yield (
            f"If the data changes by under {own.min_count} patients between runs, or the other sites change, a few "
            "patients are held back."
        )
    ruled = [arm for arm in arms if arm.rules.min_count > 1 and not arm.method.is_solitary]
    if ruled:
        yield (
            f"Before training, levels and values that under {ruled[0].rules.min_count} patients have are merged or "
            "left out. No extreme is sought, and a saved model holds no count."
        )
    for arm in (arm for arm in ruled if arm.rules.apart or arm.rules.sampled):
        pipeline = arm.pipeline(variant.schema)
        yield (
            f"Under {arm.name} this site's part could be seen by itself. So the site recodes its rare values, and "
            f"shows no part that rests on under {pipeline.least_at_a_site} patients, or under {arm.rules.min_count} of "
            "a class."
        )
    # A site that only tests has no part in the training sites' totals.
    trains = not variant.is_test_site(review.draft.approval.site)
    if privacy.secure_sum and (sites := len(variant.training_sites if trains else variant.origin.sites)) >= LEAST_SITES:
        yield collusion(sites) if trains else collusion(sites, "sites")
    if (wide := _could_be_wide(variant, arms)) and not review.policy.allow_wide_fits:
        yield f"This site stops {wide} before any gradient leaves, if the records are too few to hide in it."
    if privacy.dp and arms:
        yield (
            f"Training has differential privacy: epsilon {privacy.dp.epsilon:g} and delta {privacy.dp.delta:g} for "
            f"each model and patient. A whole run spends {ledger.cost(review.study, review.draft.approval.site):g}, "
            f"and this site has spent {ledger.spent(review.kit)[0]:g} so far. Summaries are not covered."
        )


def _cautions(review: Review, variant: Variant, arms: list[Arm]) -> Iterator[str]:
    if review.policy.min_count == 1:
        yield "This site's min_count is 1, so no count is hidden, and its figures can show single patients."
    if not variant.privacy.secure_sum:
        yield "The study switches secure sums off, so the hub sees this site's part of every sum."
    summing = (arm for arm in arms if arm.method.takes_totals and not arm.is_given)
    cautions = ((arm.name, arm.model.caution(arm.pipeline(variant.schema))) for arm in summing)
    yield from dict.fromkeys(f"About {name}: {text}" for name, text in cautions if text)
    if (wide := _could_be_wide(variant, arms)) and review.policy.allow_wide_fits:
        yield (
            f"This site's allow_wide_fits is true, so the gradients of {wide} leave even if the records are too few "
            "for the inputs. Another site or the hub could then work out the rest of a record from a part of it."
        )
    if not variant.privacy.dp and any(not arm.method.is_solitary for arm in arms):
        yield (
            "There is no differential privacy. Someone who has a patient's record may be able to tell from a model "
            "that it was trained on, and a hub that crafts its requests could learn more than is listed here."
        )


def _could_be_wide(variant: Variant, arms: list[Arm]) -> str:
    """Lists the arms whose gradients lie in the span of the records."""
    names = [arm.name for arm in arms if arm.moves_along_rows and not arm.method.is_solitary]
    summing = (arm for arm in arms if arm.method.takes_totals and not arm.is_given)
    names += [arm.name for arm in summing if arm.model.can_use_gradients(arm.pipeline(variant.schema))]
    return listing(list(dict.fromkeys(names)), _ALL)


def audience(receipt: Receipt, variant: Variant, peers: int) -> str:
    """Says who sees a reply that is masked among `peers` sites, this one included."""
    if not receipt.masked:
        return _UNMASKED[receipt.release]
    arm, sites = variant.every_arm.get(receipt.arm), len(variant.training_sites)
    seen = f"the hub, only in a total over {peers} sites"
    if peers < LEAST_SITES:
        return f"{seen}, from which the other site can work out this site's part"
    if arm and arm.model.sums_by_site:
        return f"{seen}, which can have a row for each site"
    if arm and (variant.evaluation.leave_one_site_out or arm.method.fewest_sites(sites) < sites):
        return f"{seen}, though totals over different sites can show this site's part"
    return seen
