"""Asks the sites what they ran networks on, for the record of a run."""

from collections.abc import Iterable, Iterator

from fedstudy.federation.computing import TellDevices, Use, distinct
from fedstudy.methods.method import POOL
from fedstudy.problems import listing
from fedstudy.results.run_record import Notice
from fedstudy.runner.fitting import Fitting


def devices_used(fittings: Iterable[Fitting]) -> dict[str, list[Use]]:
    """Returns each site's uses of a device, and those of a simulation's pool. A study on tables has none."""
    found: dict[str, list[Use]] = {}
    for fitting in (one for one in fittings if one.summary.variant.schema.modality.gallery):
        replies = fitting.federation.ask(dict.fromkeys(fitting.summary.sites, TellDevices()))
        replies |= fitting.pool.ask({POOL: TellDevices()}) if fitting.pool else {}
        found |= {site: distinct(found.get(site, []) + reply.uses) for site, reply in replies.items() if reply.uses}
    return found


def device_notices(used: dict[str, list[Use]]) -> Iterator[Notice]:
    for site, uses in used.items():
        for failed, device in dict.fromkeys((listing(use.passed_over), use.device) for use in uses if use.passed_over):
            yield Notice(
                site=site, topic="design", text=f"{site} could not run a network on {failed}, and used {device}."
            )
