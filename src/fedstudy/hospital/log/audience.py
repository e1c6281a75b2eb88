"""Who sees a reply, in the words of the approval and of the audit log."""

from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.serving import Receipt
from fedstudy.study.study import Variant

_UNMASKED = {
    "summary": "the hub, and readers of the results",
    "sum": "the hub, as this site's own part",
    "model": "the hub, the other sites, and holders of the results",
}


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
