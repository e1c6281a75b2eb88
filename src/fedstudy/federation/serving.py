"""A site that answers requests. Bytes come in, bytes go out, and nothing else crosses."""

import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fedstudy.federation.computing import noting
from fedstudy.federation.failure import Failure, RefusedError, memory_code
from fedstudy.federation.secure_sum import Greet, Mask, Masker
from fedstudy.federation.site import Site, SiteData, StudyCopy
from fedstudy.federation.store import Store
from fedstudy.federation.task import NotFiniteError, Sums, Task
from fedstudy.federation.wire import Content, Message, WireError, decode, encode


@dataclass(frozen=True, kw_only=True)
class Terms(StudyCopy):
    """A site's copy of the study, with the tasks that it allows."""

    tasks: Collection[type[Task[Any]]]
    admit: Callable[[Site, Task[Any]], None]  # raises RefusedError for a task outside the study
    sites: Collection[str]
    # Gives the fewest sites that a task's total must have. It is None if sums may leave without masks.
    fewest: Callable[[Site, Task[Any]], int] | None
    # Is shown each task that has run, so that the site can keep something for itself. It cannot change the reply.
    keep: Callable[[Site, Task[Any]], None] | None = None
    # Puts back into a task what the site has been sent before.
    made_whole: Callable[[Site, Task[Any]], Task[Any]] | None = None
    # Returns the site as an admitted task is to see it.
    seen_by: Callable[[Site, Task[Any]], Site] = lambda site, task: site


@dataclass
class Receipt:
    """What a request turned out to be, for the audit log."""

    task: str = ""
    arm: str = ""
    release: str = ""
    masked: bool = False
    held: str = ""  # what the reply held, in plain words


class ServingSite(Site):
    _terms: Terms

    def __init__(
        self, name: str, site_data: SiteData, terms: Terms, store: Store, masker: Masker | None = None
    ) -> None:
        super().__init__(name, site_data, terms, store)
        self._masker = masker or Masker()

    def handle(self, request: bytes) -> bytes:
        """Answers a simulated request. An error's text goes to errors.log, and only its code is returned."""
        try:
            return encode(self.answer(request, Receipt()))
        except Exception as error:
            self.store.folder.mkdir(parents=True, exist_ok=True)
            with (self.store.folder / "errors.log").open("a", encoding="utf-8") as log:
                traceback.print_exc(file=log)
            return encode(failure_of(error))

    def answer(self, request: Content, receipt: Receipt) -> Message:
        """Checks and runs a request, and fills in the receipt. The text of what it raises must not leave the site."""
        terms = self._terms
        accepted: list[type[Message]] = [*terms.tasks, Greet, Mask] if terms.fewest else [*terms.tasks]
        message = decode(request, accepted)
        receipt.task = type(message).__name__
        if isinstance(message, Greet):
            return self._masker.greet()
        task = decode(message.task, terms.tasks) if isinstance(message, Mask) else message
        assert isinstance(task, Task)
        arm = getattr(task, "arm", "")
        receipt.task, receipt.arm = type(task).__name__, arm if arm in terms.arms else ""
        receipt.masked = isinstance(message, Mask)
        receipt.release = task.release if receipt.masked else task.unmasked
        task = terms.made_whole(self, task) if terms.made_whole else task
        terms.admit(self, task)
        fewest = terms.fewest(self, task) if terms.fewest and receipt.release == "sum" else 0
        if isinstance(message, Mask) and fewest:
            self._masker.admit(self.name, message, terms.sites, fewest)
        elif receipt.masked or fewest > 1:
            raise RefusedError("unmasked")
        with noting(self, receipt.arm):
            site = terms.seen_by(self, task)
            reply: Message = task.run(site) if receipt.masked else task.in_clear(site)
        receipt.held = task.held(reply)
        if terms.keep:
            terms.keep(self, task)
        # A part is checked before it leaves, so that one bad part cannot spoil a total.
        if isinstance(reply, Sums) and not reply.finite():
            raise NotFiniteError
        if isinstance(message, Mask):
            assert isinstance(reply, Sums)
            return self._masker.mask(self.name, message, reply.arrays, task.limbs)
        return reply


def failure_of(error: Exception) -> Failure:
    if isinstance(error, RefusedError):
        return error.failure
    if isinstance(error, NotFiniteError):
        return Failure(code="not-finite")
    return Failure(code="unknown-task" if isinstance(error, WireError) else memory_code(error) or "error")
