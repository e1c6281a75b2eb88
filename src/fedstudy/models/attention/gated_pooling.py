"""One bag's way through gated attention (Ilse, Tomczak and Welling 2018, equations 7 and 9), and back.

    h = relu(W x + b)                             for each image x
    a = softmax(w . (tanh(V h) * sigmoid(U h)))   over the bag's images
    output = C (sum of a h) + c

It is written out because bags differ in size, and a library's overhead on each would exceed the arithmetic.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedstudy.arrays import State

Values = NDArray[np.floating[Any]]

# The names of the arrays by stage, from the input on. A bias of the scores would cancel in the softmax.
STAGES = {
    "image": ["image.weight", "image.bias"],
    "attention": ["tanh.weight", "tanh.bias", "gate.weight", "gate.bias", "score.weight"],
    "out": ["out.weight", "out.bias"],
}


class Pass(NamedTuple):
    """What the way back needs of the way forward. The first five have a row for each image."""

    inputs: Values
    hidden: Values
    tanh: Values
    gate: Values
    shares: Values
    pooled: Values
    outputs: Values


def forward(weights: State, inputs: Values) -> Pass:
    def layer(name: str, below: Values) -> Values:
        return np.asarray(below @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])

    hidden = np.maximum(layer("image", inputs), 0)
    tanh, gate = np.tanh(layer("tanh", hidden)), expit(layer("gate", hidden))
    scores = (tanh * gate) @ weights["score.weight"][0]
    shares = np.exp(scores - scores.max())
    shares /= shares.sum()
    pooled = shares @ hidden
    return Pass(inputs, hidden, tanh, gate, shares, pooled, layer("out", pooled))


def add_gradient(weights: State, made: Pass, slopes: Values, gradient: State) -> None:
    """Adds to `gradient` that of a loss which has these `slopes` in the outputs."""

    def back(name: str, above: Values, below: Values) -> None:
        gradient[f"{name}.weight"] += above.T @ below
        gradient[f"{name}.bias"] += above.sum(axis=0)

    back("out", slopes[None], made.pooled[None])
    of_pooled = slopes @ weights["out.weight"]
    of_scores = made.shares * (made.hidden @ of_pooled - made.pooled @ of_pooled)
    gradient["score.weight"] += of_scores @ (made.tanh * made.gate)
    of_product = of_scores[:, None] * weights["score.weight"] * made.gate
    of_tanh, of_gate = of_product * (1 - made.tanh**2), of_product * made.tanh * (1 - made.gate)
    back("tanh", of_tanh, made.hidden)
    back("gate", of_gate, made.hidden)
    of_hidden = made.shares[:, None] * of_pooled + of_tanh @ weights["tanh.weight"] + of_gate @ weights["gate.weight"]
    back("image", of_hidden * (made.hidden > 0), made.inputs)
