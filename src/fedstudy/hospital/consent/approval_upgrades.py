"""Turns the approval.json of an earlier release into today's."""

from fedstudy.formats import Fields, Upgrade
from fedstudy.version import FIRST

UNNAMED = "someone whose name was not recorded"


def _1_to_2(approval: Fields) -> Fields:
    """The approval keeps its hash, which no study has today, so it covers nothing until it is given again."""
    # 0.1.0 wrote its default out, and that did not override what an SPSS or Stata file says.
    source = approval["source"] | ({"encoding": None} if approval["source"].get("encoding") == "utf-8" else {})
    return approval | {"version": FIRST, "hub": None, "by": UNNAMED, "source": source}


UPGRADES: list[Upgrade] = [_1_to_2]
