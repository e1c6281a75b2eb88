"""A federation of real sites, reached through a hub."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from pydantic import Field

from fedstudy.arrays import Array
from fedstudy.data.cohort.splits import STEADY, Trial
from fedstudy.federation.coordinator import Coordinator, read_reply
from fedstudy.federation.failure import Failure, SiteError, SiteVersionError
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import Hex
from fedstudy.federation.secure_sum.roster import Roster
from fedstudy.federation.task import Federation
from fedstudy.federation.trips.strands import Line, exchange
from fedstudy.federation.wire import Message, as_array, encode, other_version


class Request(Message):
    """A message for one variant of one approved study."""

    study: Hex  # the study's hash
    title: str  # tells a changed study from an unknown one
    variant: str
    run: Annotated[str, Field(pattern="^([0-9a-f]{32})?$")]  # empty until there is a results folder
    fingerprint: str  # of the site's data when the run began
    message: Array  # the bytes of the task
    step: tuple[tuple[int, ...], bool] = ((), False)  # how far the variant's selection has come
    limits: Limits = Limits()  # the strictest of the sites' policies, once they have told them
    steady: bool = False  # whether a site tests as many of a rare class in every repeat
    plugins: dict[str, str] = {}  # the hub's version of each plug-in package that the study uses


class Begin(Message):
    """Asks whether a site's approval, its policy and, once there is a run, its budget let it take part."""

    leaves: ClassVar[str] = (
        f"its min_rows and min_count, whether it holds anything back, and whether a class has under {STEADY} patients "
        "here"
    )


class Ready(Message):
    limits: Limits  # of the site's policy
    rare_class: bool  # whether the site has a rare class, which its hidden counts would show anyway
    holds_back: bool  # whether it leaves some patients out, to keep two runs from being compared


class End(Message):
    """Tells a site that the run is complete, so that it can empty its store."""


class Keep(Message):
    """Asks a site to save a model of its own in its kit, as the first of its trials left it."""

    arm: str
    name: str
    trial: Trial


class SharedModel(Message):
    """The files of a finished run's shared model, for the site to keep."""

    arm: str
    card: Array
    weights: Array


class Tables(Message):
    """A finished run's record and tables. The site makes its own pages of them, so no page comes from the hub."""

    record: Array
    tables: dict[str, Array]


class Done(Message):
    pass


class Logged(Message):
    digest: Hex  # of the last entry in the site's audit log


@dataclass(frozen=True)
class Address:
    """The fields of `Request` that are the same throughout a run, with each site's fingerprint."""

    study: str
    title: str
    variant: str
    run: str
    fingerprints: Mapping[str, str]
    step: tuple[tuple[int, ...], bool] = ((), False)
    limits: Limits = field(default_factory=Limits)
    steady: bool = False
    plugins: dict[str, str] = field(default_factory=dict)


class Remote(Coordinator):
    def __init__(self, line: Line, address: Address, secure_sum: bool, roster: Roster | None = None) -> None:
        super().__init__(secure_sum, roster)
        self._line, self._address = line, address
        self._elsewhere: dict[str, Address] = {}  # by site, in place of the one address

    def with_sites_of(self, others: Mapping[str, Federation]) -> Federation:
        mixed = Remote(self._line, self._address, self._secure_sum, self._roster)
        mixed._elsewhere = {
            site: one._address for site, one in others.items() if isinstance(one, Remote) and one is not self
        }
        return mixed if mixed._elsewhere else self

    def refusals(self, requests: Mapping[str, Message]) -> dict[str, SiteError]:
        """Sends to all sites at once, and returns why each one failed that did."""
        replies = self._exchange(requests, Done)
        return {site: SiteError(site, one.code) for site, one in replies if isinstance(one, Failure)}

    def _exchange(self, requests: Mapping[str, Message], kind: type[Message]) -> Generator[tuple[str, Message]]:
        def addressed(site: str, request: Message) -> bytes:
            fields = vars(self._elsewhere.get(site, self._address)).copy()
            fingerprint = fields.pop("fingerprints").get(site, "")
            return encode(Request(**fields, fingerprint=fingerprint, message=as_array(request)))

        waiting = list(requests)
        early: dict[str, bytes] = {}
        contents = {site: addressed(site, request) for site, request in requests.items()}
        for site, reply in exchange(self._line, contents):
            if version := other_version(reply):
                raise SiteVersionError(site, version)
            early[site] = reply
            while waiting and waiting[0] in early:
                first = waiting.pop(0)
                yield first, read_reply(first, early.pop(first), kind)
