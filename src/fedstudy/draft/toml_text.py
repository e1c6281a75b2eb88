"""A drafted study as commented TOML. Whatever comes from the data is quoted, even in comments."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

import tomlkit

from fedstudy.outcomes.outcome import OutcomeKind

WIDTH = 110

# Each outcome's regression in words and by name, and its metric.
_USUAL: dict[OutcomeKind, tuple[str, str, str]] = {
    "class": ("Logistic regression", "logistic", "auroc"),
    "survival": ("Cox regression", "cox", "c_index"),
    "number": ("Linear regression", "linear", "rmse"),
    "count": ("Negative binomial regression", "negative_binomial", "deviance"),
    "ordinal": ("Proportional odds regression", "ordinal", "c_index"),
}

_TRAINING = """\
[methods]
# $title, with a ridge penalty that is chosen from the training rows.
local = { model = { type = "$regression", l2 = "auto" } }   # each site alone
pooled = { model = { type = "$regression", l2 = "auto" } }  # all rows in one place, as a yardstick
exact = { model = { type = "$regression", l2 = "auto" } }   # federated: the same fit, from the sites' sums
fedavg = {}                                              # federated: the neural network below

[methods.trees]         # federated boosted trees, which are small so that their risks are calibrated
type = "exact"
model = { type = "boosting", trees = 40, depth = 2, learning_rate = 0.2, l2 = 10, min_gain = 1.5, bins = 64 }

[model]                 # of any arm that names none
type = "mlp"
hidden = [16]           # units in each layer

[training]              # plain gradient steps, which suit small sites as well as large ones
rounds = 50             # at most
local_epochs = 10       # passes over a site's rows in each round
batch_size = 256
optimizer = "sgd"
learning_rate = 0.15
weight_decay = $decay# stronger for few patients, whose validation rows cannot say when to stop
keep_best = "loss"      # keep the round with the lowest validation loss
patience = 30           # stop after this many epochs with no gain

[evaluation]
test = 0.2              # shares of each site's patients
validation = 0.1
repeats = 20            # each draws a new test set
$scoring
final_fit = true        # the saved models are fitted again, on all rows
"""


@dataclass(frozen=True)
class Draft:
    text: str  # the study file or source file
    remarks: list[str]  # what was left out and why, and what to check


def training(patients: int, kind: OutcomeKind, horizon: float | None) -> str:
    title, regression, _ = _USUAL[kind]
    decay = f"{min(max(6 / patients, 0.005), 0.05):<9.2g}"
    return Template(_TRAINING).substitute(
        title=title, regression=regression, decay=decay, scoring=scoring(kind, horizon)
    )


def usual_regression(kind: OutcomeKind) -> tuple[str, str]:
    """Returns the title and the type of the regression that a draft has for this outcome."""
    return _USUAL[kind][:2]


def scoring(kind: OutcomeKind, horizon: float | None) -> str:
    """Returns the lines of [evaluation] that say how this outcome is measured."""
    lines = [entry("metric", _USUAL[kind][2]).ljust(22) + "  # what the verdicts are about"]
    if horizon:
        lines.append(entry("horizons", [horizon]).ljust(22) + "  # the times by which risks are predicted")
    return "\n".join(lines)


def plain(spellings: Sequence[str]) -> list[str] | list[int]:
    """Converts whole numbers, so that they are written without quotes as users write them."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,8}", each) for each in spellings):
        return [int(each) for each in spellings]
    return list(spellings)


def quoted(text: str) -> str:
    """Puts text in quotes, on one line, with nothing that a terminal would act on."""
    return _printable(tomlkit.string(text).as_string())


def key(name: str) -> str:
    return _printable(tomlkit.key(name).as_string())


def entry(name: str, value: Any, note: str = "") -> str:
    line = f"{key(name)} = {_value(value)}"
    if not note:
        return line
    return f"{line}  # {_printable(note)}" if len(line) + len(note) + 4 <= WIDTH else f"{comment(note)}\n{line}"


def entries_of(keys: Mapping[str, Any]) -> list[str]:
    return [entry(name, value) for name, value in keys.items()]


def comment(text: str) -> str:
    lines = textwrap.wrap(_printable(text), WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(entries_of(value)) + " }"
    return _printable(tomlkit.item(value).as_string())


def _printable(text: str) -> str:
    # tomlkit writes the escape character as \e, which the TOML of Python's own reader lacks.
    text = "\\\\".join(part.replace("\\e", "\\u001b") for part in text.split("\\\\"))
    return "".join(char if char.isprintable() else _escaped(ord(char)) for char in text)


def _escaped(point: int) -> str:
    return f"\\u{point:04x}" if point < 0x10000 else f"\\U{point:08x}"
