"""What a site computed on. It is kept in the site's store, so that it outlasts a restart, and told once at the end."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedstudy.federation.site import Site
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message

DEVICE = r"cpu|mps|cuda(:\d{1,3})?"
_NAME = "devices"

Work = Literal["embedding", "training", "scoring", "explaining"]
Precision = Literal["float32", "bfloat16"]
DeviceName = Annotated[str, Field(pattern=f"^({DEVICE})$")]


class Use(Message):
    """One kind of work that a network did on one device."""

    arm: str = ""
    work: Work
    device: DeviceName
    hardware: Annotated[str, Field(max_length=100)]  # a GPU's model, or a processor's architecture
    precision: Precision
    passed_over: list[DeviceName] = []  # the faster devices that could not run it


class Uses(Message):
    uses: list[Use] = []


_noted: ContextVar[list[Use] | None] = ContextVar("noted", default=None)


def note(use: Use) -> None:
    """Notes a use for the site whose task is running, if there is one."""
    if (noted := _noted.get()) is not None:
        noted.append(use)


@contextmanager
def noting(site: Site, arm: str) -> Iterator[None]:
    noted = list[Use]()
    token = _noted.set(noted)
    try:
        yield
    finally:
        _noted.reset(token)
    if noted:
        known = _known(site).uses
        uses = distinct([*known, *(use.model_copy(update={"arm": arm}) for use in noted)])
        if uses != known:
            Checkpoints(site.store.folder).save(_NAME, Uses(uses=uses))


def distinct(uses: list[Use]) -> list[Use]:
    return [use for at, use in enumerate(uses) if use not in uses[:at]]


def _known(site: Site) -> Uses:
    return Checkpoints(site.store.folder).find(_NAME, Uses) or Uses()


class TellDevices(Task[Uses]):
    release: ClassVar = "summary"
    leaves: ClassVar = "the kind of processor or GPU that it ran networks on, and in what precision"

    def run(self, site: Site) -> Uses:
        return _known(site)
