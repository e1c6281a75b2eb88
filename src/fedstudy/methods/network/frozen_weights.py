"""Sends each site a network's frozen weights once. From then on, a predictor holds only their digest in their place.

Methods never see this: the coordinator takes the arrays out of each task, and the site puts them back before it checks
the task.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from fedstudy.arrays import State, digest_of, pick
from fedstudy.federation.failure import SiteError
from fedstudy.federation.secure_sum import Hex
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Reply, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.models.model import Model
from fedstudy.models.neural.network import Network
from fedstudy.models.predictor import Predictor, Recipe

T = TypeVar("T")

_DIGEST = "digest of the frozen weights"


def frozen_part(network: Network, weights: State) -> State:
    return {name: weights[name] for name in sorted(network.still(pick(weights, 0)))}


class _Frozen(Message):
    arrays: State


class Holding(Message):
    has_them: bool


class KeepFrozen(Task[Holding]):
    """Brings the frozen weights with this digest. Without any, it only asks whether the site has them."""

    release: ClassVar = "summary"
    leaves: ClassVar = "word of whether it has been sent the network's frozen weights"

    arm: str
    digest: Hex
    arrays: State = {}

    def within(self, site: Site) -> bool:
        if not self.arrays:
            return True
        shapes = site.arm(self.arm, Recipe).shapes(site.schema)
        fits = all(shapes.get(name) == array.shape[1:] for name, array in self.arrays.items())
        return fits and digest_of(self.arrays) == self.digest

    def run(self, site: Site) -> Holding:
        if self.arrays:
            site.store.add(_name(self.digest), _Frozen(arrays=self.arrays))
        return Holding(has_them=site.store.has(_name(self.digest)))


def _name(digest: str) -> str:
    return f"frozen weights {digest}"


def _with_each(value: T, change: Callable[[State], State]) -> T:
    """Returns a message with each of its predictors' weights changed."""
    if isinstance(value, Predictor):
        changed = {"weights": value.weights and change(value.weights), "copies": list(map(change, value.copies))}
        return cast(T, value.model_copy(update=changed))
    if isinstance(value, Message):
        inner = {name: _with_each(own, change) for name, own in vars(value).items()}
        return cast(T, value.model_copy(update=inner))
    return cast(T, [_with_each(own, change) for own in value]) if isinstance(value, list) else value


def made_whole(site: Site, task: Task[Any]) -> Task[Any]:
    """Returns the task as the method set it, with the frozen weights from the site's store."""

    def whole(weights: State) -> State:
        if _DIGEST not in weights:
            return weights
        frozen = site.store.read(_name(weights[_DIGEST].tobytes().hex()), _Frozen).arrays
        return frozen | {name: array for name, array in weights.items() if name != _DIGEST}

    return _with_each(task, whole)


def frozen_once(federation: Federation, arm: str, model: Model) -> Federation:
    """Returns the federation for one arm's tasks. One that is for this arm already knows which site has what."""
    if isinstance(federation, FrozenOnce) and federation.arm == arm:
        return federation
    whole = _whole(federation)
    return FrozenOnce(whole, arm, model) if isinstance(model, Network) and model.has_still_weights else whole


def _whole(federation: Federation) -> Federation:
    return federation.whole if isinstance(federation, FrozenOnce) else federation


class FrozenOnce:
    """A federation that leaves the frozen weights out of one arm's tasks."""

    def __init__(self, whole: Federation, arm: str, network: Network) -> None:
        self.whole, self.arm, self._network = whole, arm, network
        self._held = set[tuple[str, str]]()  # each site, with the digest of weights that it has

    @property
    def simulated(self) -> bool:
        return self.whole.simulated

    def ask(self, tasks: Mapping[str, Task[Reply]]) -> dict[str, Reply]:
        with self._lean(tasks) as lean:
            return self.whole.ask(lean)

    def total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        with self._lean(tasks) as lean:
            return self.whole.total(lean)

    def with_sites_of(self, others: Mapping[str, Federation]) -> Federation:
        mixed = self.whole.with_sites_of({site: _whole(one) for site, one in others.items()})
        # Those sites may have another network, and are sent it whole.
        return self if mixed is self.whole else mixed

    @contextmanager
    def _lean(self, tasks: Mapping[str, Task[Reply]]) -> Iterator[dict[str, Task[Reply]]]:
        # Sites mostly get the same weights, which take a while to hash.
        known: dict[int, tuple[str, State]] = {}
        lean_tasks: dict[int, tuple[Task[Reply], list[int]]] = {}

        def lean(weights: State) -> State:
            if id(weights) not in known:
                known[id(weights)] = digest_of(part := frozen_part(self._network, weights)), part
            digest, frozen = known[id(weights)]
            if not frozen:
                return weights
            needed.append(id(weights))
            rest = {name: array for name, array in weights.items() if name not in frozen}
            return rest | {_DIGEST: np.frombuffer(bytes.fromhex(digest), np.uint8)}

        for task in (task for task in tasks.values() if id(task) not in lean_tasks):
            needed: list[int] = []
            lean_tasks[id(task)] = _with_each(task, lean), needed
        try:
            for key, (digest, frozen) in known.items():
                self._send([site for site, task in tasks.items() if key in lean_tasks[id(task)][1]], digest, frozen)
            yield {site: lean_tasks[id(task)][0] for site, task in tasks.items()}
        except SiteError:
            # It may be these that the site has lost.
            self._held.clear()
            raise

    def _send(self, sites: list[str], digest: str, frozen: State) -> None:
        asking = KeepFrozen(arm=self.arm, digest=digest)
        replies = self.whole.ask({site: asking for site in sites if (site, digest) not in self._held})
        bringing = asking.model_copy(update={"arrays": frozen})
        self.whole.ask({site: bringing for site, reply in replies.items() if not reply.has_them})
        self._held |= {(site, digest) for site in sites}
