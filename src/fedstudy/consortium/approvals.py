"""Lets a run wait until every hospital has approved its study."""

import time
from collections.abc import Callable

from fedstudy.consortium.courier import visit
from fedstudy.consortium.proposals import changed_keys, offers, propose
from fedstudy.problems import Problem, StudyError
from fedstudy.study.study import Study
from fedstudy.transport import Hub

_LOOK_EVERY = 1.0  # seconds


def await_approvals(hub: Hub, study: Study, waiting: Callable[[tuple[str, ...]], None], add_keys: bool = True) -> Study:
    """Proposes the study if a site lacks it. `waiting` is often told who has yet to approve, and may raise.

    Returns the study that they approved, which names their keys if it was proposed.
    Raises StudyError if a site says no, or if the study is revised or retracted meanwhile.
    """
    proposed = False
    while True:
        digest = study.digest()
        states = {one.name: one.contact.on(digest) for one in visit(hub, study.sites, digest)}
        if against := {site: one for site, one in states.items() if one.state in ("declined", "withdrawn")}:
            remedy = "Revise the study, or take that site out of it."
            raise StudyError(
                *(
                    Problem(f"sites.{site}", f"Site {site} {str(one).rstrip('.')}.", remedy)
                    for site, one in against.items()
                )
            )
        if not (lacking := tuple(site for site, one in states.items() if one.state != "approved")):
            return study
        if problems := list(changed_keys(hub, study)):
            raise StudyError(*problems)
        if not any(one.is_open and one.study == digest for one in offers(hub)):
            if proposed:
                cause = "This version was revised or retracted while the run waited for its approvals."
                raise StudyError(Problem(study.name, cause, "Run the version that is open."))
            study = study.with_keys(propose(hub, study, add_keys=add_keys).keys)
        proposed = True
        waiting(lacking)
        time.sleep(_LOOK_EVERY)
