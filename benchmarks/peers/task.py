# The network and its training, as a user of either peer writes them.
import json
import os
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(os.environ["STUDY_FOLDER"])
STUDY = json.loads((FOLDER / "study.json").read_text())


class Network(nn.Sequential):
    def __init__(self, repeat=0):
        torch.manual_seed(repeat)
        layers, width = [], STUDY["width"]
        for units in STUDY["hidden"]:
            layers += [nn.Linear(width, units), nn.ReLU()]
            width = units
        super().__init__(*layers, nn.Linear(width, 1))


def train(weights, repeat, round_, site):
    features, labels = torch.load(FOLDER / f"rows-{repeat}-{site}.pt")
    network = Network()
    network.load_state_dict(weights)
    optimiser = torch.optim.Adam(network.parameters(), lr=STUDY["learning_rate"])
    # Both peers see the rows in one order, so each is a check on the other.
    torch.manual_seed(hash((repeat, round_, site)))
    for _ in range(STUDY["local_epochs"]):
        for batch in torch.randperm(len(labels)).split(STUDY["batch_size"]):
            optimiser.zero_grad()
            logits = network(features[batch])[:, 0]
            losses = nn.functional.binary_cross_entropy_with_logits(logits, labels[batch], reduction="none")
            ((1 - torch.exp(-losses)) ** STUDY["gamma"] * losses).mean().backward()
            optimiser.step()
    return network.state_dict(), len(labels)


def save(weights, repeat):
    torch.save(weights, FOLDER / f"weights-{repeat}.pt")
