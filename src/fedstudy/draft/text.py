"""A drafted study as commented TOML. Whatever comes from the data is quoted, even in comments."""

import textwrap
from collections.abc import Mapping
from typing import Any

import tomlkit

WIDTH = 110

TRAINING = """\
[model]
type = "mlp"            # a small neural network
hidden = [16, 10]       # units in each layer

[training]
rounds = 40
local_epochs = 1        # passes over a site's rows in each round
batch_size = 32
learning_rate = 0.003
keep_best = "loss"      # keep the round with the lowest validation loss
patience = 10           # stop after this many epochs with no gain

[methods]
local = {}              # each site alone
pooled = {}             # all rows in one place, as a yardstick
fedavg = {}             # federated: only the model's weights travel

[evaluation]
test = 0.2              # shares of each site's patients
validation = 0.15
repeats = 20            # each draws a new test set
metric = "auroc"        # what the verdicts are about
"""


def quoted(text: str) -> str:
    """`text` in quotes, on one line, with nothing that a terminal would act on."""
    return _printable(tomlkit.string(text).as_string())


def key(name: str) -> str:
    return _printable(tomlkit.key(name).as_string())


def entry(name: str, value: Any, note: str = "") -> str:
    line = f"{key(name)} = {_value(value)}"
    if not note:
        return line
    return f"{line}  # {_printable(note)}" if len(line) + len(note) + 4 <= WIDTH else f"{comment(note)}\n{line}"


def comment(text: str) -> str:
    lines = textwrap.wrap(_printable(text), WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(entry(name, each) for name, each in value.items()) + " }"
    return _printable(tomlkit.item(value).as_string())


def _printable(text: str) -> str:
    # tomlkit writes the escape character as \e, which the TOML of Python's own reader lacks.
    text = "\\\\".join(part.replace("\\e", "\\u001b") for part in text.split("\\\\"))
    return "".join(char if char.isprintable() else _escaped(ord(char)) for char in text)


def _escaped(point: int) -> str:
    return f"\\u{point:04x}" if point < 0x10000 else f"\\U{point:08x}"
