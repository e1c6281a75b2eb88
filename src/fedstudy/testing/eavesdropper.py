"""A hub that follows the protocol and keeps all that it receives, and what a reader finds in its results."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from fedstudy.arrays import Floats, State
from fedstudy.federation.remote import Request
from fedstudy.federation.secure_sum import Mask
from fedstudy.federation.secure_sum.fixed_point import named
from fedstudy.federation.task import Task
from fedstudy.federation.trips.bundle import pairs
from fedstudy.federation.wire import WireError, decode
from fedstudy.results.results_folder import load_results
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan

TOTAL = "total"  # in place of a site's name, for the total of masked replies


@dataclass
class Heard:
    """One reply, or the total of some masked ones."""

    site: str
    task: Task[Any]
    body: dict[str, Any]  # its fields, with the arrays in place


class Eavesdropper:
    """Runs a study at real sites into the folder `out`, and keeps every reply."""

    def __init__(self, deployment: Deployment, out: Path) -> None:
        self._line, self.heard = deployment.line, list[Heard]()
        self._kinds = {kind for variant in deployment.study.possible for kind in variant.tasks}
        run_plan(plan_deployed(replace(deployment, line=self)), out)
        self.results = load_results(out)

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        masked: dict[str, tuple[Task[Any] | None, list[Any]]] = {}  # by lane
        waiting = set(requests)
        for site, replies in self._line.exchange(requests):
            for lane, request, reply in pairs(requests[site], replies):
                task, (kind, body) = _task(request, self._kinds), opened(reply)
                if kind == "Masked":
                    masked.setdefault(lane, (task, []))[1].append(body)
                elif task:
                    self.heard.append(Heard(site, task, body))
            waiting.remove(site)
            for task, parts in () if waiting else masked.values():
                self.heard += [Heard(TOTAL, task, {"arrays": _unmasked(parts)})] if task else []
            yield site, replies


def _task(content: bytes, kinds: Collection[type[Task[Any]]]) -> Task[Any] | None:
    message = decode(content, [Request]).message
    with suppress(WireError):
        message = decode(message, [Mask]).task
    with suppress(WireError):
        return decode(message, kinds)
    return None


def opened(content: bytes) -> tuple[str, Any]:
    """Returns a message's kind and fields, read as anyone could: it is a safetensors file with JSON in it."""
    arrays = safetensors.numpy.load(content)
    envelope = json.loads(arrays.pop("json").tobytes())

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: filled(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return arrays.get(value, value) if isinstance(value, str) else value

    return envelope["kind"], filled(envelope["body"])


def _unmasked(parts: Sequence[dict[str, Any]]) -> State:
    """Adds masked numbers in Python's integers. Each has limbs of 48 bits, with the point in the middle."""
    limbs: Any = sum(part["low"].astype(object) + (part["high"].astype(object) << 32) for part in parts)
    whole, half = sum(limb << (48 * at) for at, limb in enumerate(limbs)), 1 << (48 * len(limbs) - 1)
    totals = np.asarray(((whole + half) % (2 * half) - half) / (1 << (24 * len(limbs))), dtype=np.float64)
    return named(totals, parts[0]["shapes"])


def numbers(value: object) -> Floats:
    """Returns every number in an opened message or file, in one array."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return np.concatenate([np.zeros(0), *map(numbers, inner)])
    return np.ravel(value).astype(float) if isinstance(value, np.ndarray | int | float) else np.zeros(0)


def numbers_in(folder: Path) -> Floats:
    """Returns every number in the tables, models and records under a folder."""
    found = [json.loads(path.read_text(encoding="utf-8")) for path in folder.rglob("*.json")]
    found += [opened(path.read_bytes())[1] for path in folder.rglob("*.safetensors")]
    found += [pd.read_csv(path).select_dtypes("number").to_numpy(float) for path in folder.glob("*.csv")]
    return numbers(found)
