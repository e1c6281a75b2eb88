"""FedOpt (Reddi et al. 2021): fedavg, with the averaged change as the gradient of an optimiser at the coordinator."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator

from fedstudy.arrays import State
from fedstudy.methods.network.fedavg import FedAvg

_SQUARE_DECAY = 0.99
_ADAPTIVITY = 1e-3  # the paper's tau


class FedOpt(FedAvg):
    optimizer: Literal["adam", "yogi", "sgd"] = "adam"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9

    @model_validator(mode="before")
    @classmethod
    def _rate_by_optimiser(cls, given: Any) -> Any:
        # An adaptive step is about as large as the rate, whatever the sites' changes were.
        adaptive = isinstance(given, dict) and given.get("optimizer") != "sgd"
        return {"server_rate": 0.03} | given if adaptive else given

    def describe(self) -> str:
        return f"federated averaging with the server optimiser {self.optimizer}"

    def summary(self) -> str:
        return "Federated, as fedavg, with the averaged change passed through an optimiser."

    def server_step(self, changes: State, memory: State, sums: State) -> tuple[State, State]:
        steps, memory = {}, dict(memory)
        for name, change in changes.items():
            mean = self.momentum * memory.get(f"mean/{name}", 0.0)
            if self.optimizer == "sgd":
                steps[name] = memory[f"mean/{name}"] = mean + change
                continue
            mean = memory[f"mean/{name}"] = mean + (1 - self.momentum) * change
            square = memory.get(f"square/{name}", _ADAPTIVITY**2)
            pull = square - change**2 if self.optimizer == "adam" else change**2 * np.sign(square - change**2)
            square = memory[f"square/{name}"] = square - (1 - _SQUARE_DECAY) * pull
            steps[name] = mean / (np.sqrt(square) + _ADAPTIVITY)
        return steps, memory
