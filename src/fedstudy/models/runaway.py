"""Models in which separation gives some effect no finite size, so that only a floor or the fit's end holds it back."""

from abc import abstractmethod

from fedstudy.data.records import Mask
from fedstudy.federation.wire import State
from fedstudy.models.model import Model

FEW = 0.05  # of the rarest class's training rows


class MayRunAway(Model):
    """All states are one trial's. `unbounded` names the inputs that take part in such an effect."""

    @abstractmethod
    def bounded(self, state: State) -> State:
        """The same fit without those effects."""

    @abstractmethod
    def decisive(self, state: State) -> Mask:
        """The unbounded inputs that decide more than FEW rows, so that `bounded` would belittle them."""
