"""Turns the run.json of an earlier release into today's."""

from fedstudy.formats import Fields, Upgrade
from fedstudy.predict.digests import UNKNOWN
from fedstudy.study.study_upgrades import variant_1_to_2

_UNRULED = (
    "fedstudy 0.1.0 made these results, before it had disclosure rules. Its saved models can hold a patient's values, "
    "so run `fedstudy scrub` on them before you pass them on."
)
# 0.1.0 wrote every one of its tables, even an empty one, and recorded no digests.
_TABLES_OF_1 = (
    "metrics summary comparisons history cohort curves confusion coefficients spread thresholds training_rows "
    "importance privacy classic_tests validation ensemble selection subgroups"
)


def _1_to_2(record: Fields) -> Fields:
    notice = {"site": "", "topic": "design", "text": _UNRULED}
    settings = {name: variant_1_to_2(variant) for name, variant in record["study"]["variants"].items()}
    variants = {
        name: own
        | {"selected": own["selected"] and variant_1_to_2(own["selected"]), "notices": [*own["notices"], notice]}
        for name, own in record["variants"].items()
    }
    digests = {f"{name}.csv": UNKNOWN for name in _TABLES_OF_1.split()}
    return record | {"study": record["study"] | {"variants": settings}, "variants": variants, "digests": digests}


UPGRADES: list[Upgrade] = [_1_to_2]
