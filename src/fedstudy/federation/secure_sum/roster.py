"""The coordinator's half of a secure sum: it passes on the greetings, and says which sites are in each sum.

It does not say who masks with whom. Each site works that out for itself.
"""

from collections.abc import Iterable, Mapping
from itertools import islice

from fedstudy.federation.secure_sum.mask_messages import Greeting, Mask
from fedstudy.federation.wire import Message, as_array


class Roster:
    """The sites that have greeted, in order."""

    def __init__(self) -> None:
        self._greetings: dict[str, Greeting] = {}
        self._told: dict[str, int] = {}
        self._attempt = self.restarts = 0

    def strangers(self, sites: Iterable[str]) -> list[str]:
        """Returns those that have yet to greet."""
        return [site for site in sites if site not in self._greetings]

    def enter(self, greetings: Iterable[tuple[str, Greeting]]) -> None:
        self._greetings.update(greetings)

    def forget(self) -> None:
        """Has all sites greet again, as they must once one of them has restarted."""
        self._greetings, self._told = {}, {}
        self.restarts += 1

    def requests(self, tasks: Mapping[str, Message]) -> dict[str, Mask]:
        """Returns each site's request for one attempt at a sum. Sites must get attempts in the order of these calls."""
        # Sites often get the same task, which can hold a whole model.
        distinct = {id(task): task for task in tasks.values()}
        encoded = {key: as_array(task) for key, task in distinct.items()}
        among = sum(1 << at for at, site in enumerate(self._greetings) if site in tasks)
        self._attempt += 1
        requests = {}
        for site, task in tasks.items():
            told, self._told[site] = self._told.get(site, 0), len(self._greetings)
            requests[site] = Mask(
                task=encoded[id(task)],
                attempt=self._attempt,
                nonce=self._greetings[site].nonce,
                told=told,
                greetings=dict(islice(self._greetings.items(), told, None)) if told < len(self._greetings) else {},
                among=among,
            )
        return requests
