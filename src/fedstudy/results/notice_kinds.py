"""Says each kind of notice once, however many sites it is about."""

import re
from collections.abc import Iterable

from fedstudy.problems import counted, listing
from fedstudy.results.run_record import Notice

_NAMED = 3  # the other sites that are named
# Any other number is part of a name, as in "week 2 score", and makes another kind of notice.
_COUNT = re.compile(r"\b\d[\d,]* (patient|record|row|value)s?\b")


def by_kind(notices: Iterable[Notice]) -> list[list[Notice]]:
    """Groups the notices of sites that differ only in the site and its numbers."""
    kinds: dict[str, list[Notice]] = {}
    for notice in notices:
        text = notice.text.removeprefix(notice.site)
        kinds.setdefault(_COUNT.sub(r"\1", text, count=1) if notice.site else text, []).append(notice)
    return list(kinds.values())


def once_each(notices: Iterable[Notice]) -> list[str]:
    """Returns the first notice of each kind, which also says where else it holds."""
    texts = []
    for first, *rest in by_kind(notices):
        others = list(dict.fromkeys(one.site for one in rest if one.site != first.site))
        where = listing(others) if len(others) <= _NAMED else counted(len(others), "other site")
        # A sentence that starts with a site's number would seem to start with a count.
        named = "Site " * (first.site[:1].isdigit() and first.text.startswith(first.site))
        texts.append(named + first.text + f" Likewise at {where}." * bool(others))
    return texts
