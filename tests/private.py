"""Small studies under differential privacy."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from studies import COLUMNS, patients, write_study

from fedstudy.models.neural import perceptron_trainer

DP = {"epsilon": 8.0, "delta": 1e-5, "max_grad_norm": 1.0}
RANGED = COLUMNS | {"age": {"type": "number", "range": [20, 100]}, "dose": {"type": "number", "range": [0, 60]}}


def private_study(folder, table=None, **changes):
    usual = {
        "data": {"columns": RANGED},
        "privacy": {"dp": DP},
        "evaluation": {"repeats": 1},
        "training": {"rounds": 2, "local_epochs": 1, "batch_size": 1_000},
    }
    return write_study(folder, table, **changes | {key: table | changes.get(key, {}) for key, table in usual.items()})


def with_visits(sizes, most=4, seed=0):
    """`sizes` is patients by hospital. Each has from one to `most` records, which differ."""
    rng = np.random.default_rng(seed)
    records = {site: rng.integers(1, most + 1, size) for site, size in sizes.items()}
    ids = [f"{site} {patient}" for site, own in records.items() for patient in np.repeat(np.arange(len(own)), own)]
    return patients({site: int(own.sum()) for site, own in records.items()}, seed).assign(patient=ids)


@contextmanager
def other_arithmetic():
    """As on another processor, whose clipped sums differ in their last bits."""
    exact = perceptron_trainer.clipped_sums

    def rounded(*arguments):
        summed, loss = exact(*arguments)
        return np.nextafter(summed, np.inf), loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(perceptron_trainer, "clipped_sums", rounded)
        yield


@cache
def accountant(*runs, delta=1e-5):
    """Opacus's epsilon, stepped through each (noise multiplier, sample rate, steps) as its own engine would."""
    from opacus.accountants import RDPAccountant

    ledger = RDPAccountant()
    for noise, rate, steps in runs:
        for _ in range(int(steps)):
            ledger.step(noise_multiplier=noise, sample_rate=rate)
    return ledger.get_epsilon(delta)
