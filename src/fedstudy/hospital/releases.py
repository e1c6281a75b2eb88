"""What will leave a site under a study, and who sees it."""

from collections.abc import Iterator

import numpy as np

from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.hospital import ledger
from fedstudy.hospital.holdings import Holdings
from fedstudy.hospital.review import Review
from fedstudy.methods.method import Arm
from fedstudy.preprocess.scale import unbounded
from fedstudy.problems import listing
from fedstudy.study.study import Variant

_ALL = 10_000


def releases(review: Review, variant: Variant, holdings: Holdings) -> dict[str, list[str]]:
    """Points by heading."""
    trains = not variant.is_test_site(review.draft.approval.site)
    arms = [arm for one in variant.possible for arm in one.every_arm.values() if not arm.method.is_pooled]
    cautions = [*(_cautions(variant, arms) if trains else []), *_rare_class(review, variant, holdings, trains)]
    return {"What will leave this site": list(_leaves(review, variant, arms, trains)), "Be aware": cautions}


def _leaves(review: Review, variant: Variant, arms: list[Arm], trains: bool) -> Iterator[str]:
    least, privacy = review.policy.min_count, variant.privacy
    hidden = f" Counts below {least} are hidden, and curves are drawn from groups of {least} patients or more."
    explained = (
        ", and how much each column matters" if variant.explain.methods and variant.schema.kind == "table" else ""
    )
    yield (
        f"Summaries of this site: its patient flow, Table 1, each model's metrics and curves{explained}."
        + (hidden if least > 1 else " No count is hidden, and curves can show single patients' risks.")
    )
    if subgroups := variant.evaluation.subgroups:
        each = [f"{one.column} (cut at {listing(one.cuts, _ALL)})" if one.cuts else one.column for one in subgroups]
        yield (
            f"Each model's metrics within the levels of {listing(each, _ALL)}. A level with under "
            f"{review.policy.min_rows} test patients, or a class of under {least}, is withheld."
        )
    if privacy.secure_sum:
        yield "Masked counts of test scores. Their total can show a score and its outcome, but not whose or where."
    if not trains:
        return
    if summed := list(dict.fromkeys(arm.name for arm in arms if arm.takes_totals)):
        how = (
            f"They are masked, so the hub sees only totals over {LEAST_SITES} sites or more."
            if privacy.secure_sum
            else "They are not masked, so the hub sees this site's part, small counts included."
        )
        yield f"Sums over patients, for {listing(summed, _ALL)}: counts, means and updates to the model. {how}"
    for arm in (arm for arm in arms if arm.method.passes_models):
        first = arm.method.may_release(review.draft.approval.site, continued=False)
        local = " The hub may take this site as the source, and that is then its local model." if first else ""
        yield f"A model as this site leaves it, for {arm.name}, unmasked, to the hub and the other sites.{local}"
    if not any(arm.method.passes_models for arm in arms):
        yield "No model that is trained here alone."
    if privacy.dp:
        yield (
            f"Training has differential privacy: epsilon {privacy.dp.epsilon:g} and delta {privacy.dp.delta:g} for "
            f"each model and patient. A whole run spends {ledger.cost(review.study, review.draft.approval.site):g}, "
            f"and this site has spent {ledger.spent(review.kit)[0]:g} so far. Summaries are not covered."
        )


def _cautions(variant: Variant, arms: list[Arm]) -> Iterator[str]:
    sites, shared = len(variant.training_sites), [arm for arm in arms if not arm.method.is_solitary]
    if variant.privacy.secure_sum and variant.evaluation.leave_one_site_out:
        yield "Totals are taken with and without each site (leave-one-site-out), which can reveal this site's part."
    if variant.privacy.secure_sum and any(arm.method.fewest_sites(sites) < sites for arm in arms):
        yield "Totals are taken over different sets of sites in each round, which can reveal this site's part."
    if variant.privacy.secure_sum and any(arm.model.sums_by_site and arm.method.takes_totals for arm in arms):
        yield "With site_intercepts, a total shows this site's own class counts and feature sums, masked or not."
    if shared and not variant.privacy.dp:
        yield "There is no differential privacy, and a trained model can reveal something of its patients."
    columns = list(variant.schema.columns)
    if (free := unbounded(variant.schema)) and any(arm.preprocess.scale == "minmax" for arm in shared):
        yield (
            f"Scaling finds the lowest and highest {listing([columns[at] for at in free])}, which are single "
            "patients' values. Ask for a `range` to be declared to avoid that."
        )
    if any(arm.method.type == "exact" and arm.model.type == "boosting" for arm in arms):
        yield "Exact trees need fine histograms, in which a cell can hold one patient."


def _rare_class(review: Review, variant: Variant, holdings: Holdings, trains: bool) -> Iterator[str]:
    counts, evaluation = np.bincount(holdings.cohort.records.patient_classes()), variant.evaluation
    if any(map(review.policy.limits.small, counts)) and (
        evaluation.leave_one_site_out or evaluation.final_fit or not trains
    ):
        how = (
            "a final model that is fitted on every record"
            if evaluation.final_fit and trains
            else "the metrics, since every record is tested on"
        )
        few = f"A class has fewer than {review.policy.min_count} patients here."
        yield f"{few} Table 1 hides that count, but it can be worked out from {how}."
