"""FedProx (Li et al. 2020): fedavg, with (mu / 2) x the squared distance to the shared weights in the loss."""

from typing import Annotated

from pydantic import Field

from fedstudy.methods.network.fedavg import FedAvg


class FedProx(FedAvg):
    mu: Annotated[float, Field(ge=0)] = 0.01

    def pull(self) -> float:
        return self.mu
