"""Models in which separation gives some effect no finite size, so that only a floor or the fit's end holds it back."""

from fedstudy.arrays import Mask, State
from fedstudy.models.model import Model

FEW = 0.05  # of the rarest class's training rows
BOUNDED = "bounded_"  # before the name of an array, for that array without the infinite effects


class MayRunAway(Model):
    """Its fit marks the inputs that take part in such an effect, so that a site needs no second moments to find them.

    A state holds `unbounded` and `decisive` [input], and the arrays whose names start with BOUNDED.
    """

    def for_scoring(self, states: State) -> State:
        marks = [name for name in states if name in ("unbounded", "decisive") or name.startswith(BOUNDED)]
        return super().for_scoring(states) | {name: states[name] for name in marks}

    def unbounded(self, state: State) -> Mask:
        return state["unbounded"]

    def bounded(self, state: State) -> State:
        """The same fit without those effects."""
        return state | {name.removeprefix(BOUNDED): array for name, array in state.items() if name.startswith(BOUNDED)}

    def decisive(self, state: State) -> Mask:
        """The unbounded inputs that decide more than FEW rows, so that `bounded` would belittle them."""
        return state["decisive"]
