"""FedProx (Li et al. 2020): fedavg, with (mu / 2) x the squared distance to the shared weights in the loss."""

from typing import Annotated

from pydantic import Field

from fedstudy.methods.network.fedavg import FedAvg


class FedProx(FedAvg):
    mu: Annotated[float, Field(ge=0)] = 0.01

    def describe(self) -> str:
        return f"FedProx with mu {self.mu:g}"

    def summary(self) -> str:
        return "Federated, as fedavg, with a penalty that holds each hospital near the shared model."

    def pull(self) -> float:
        return self.mu
