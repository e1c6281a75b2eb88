"""The accountant, against Opacus's and against exact answers."""

import math
from decimal import Decimal, localcontext

import pytest
from opacus.accountants.utils import get_noise_multiplier
from private import accountant

from fedstudy.privacy.accountant import _ORDERS, Mechanism, _divergences, calibrated, epsilon_of

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")


@pytest.mark.parametrize(
    ("runs", "delta"),
    [
        ([(1.1, 256 / 60_000, 14_063)], 1e-5),
        ([(0.85, 1 / 46, 1_380)], 1e-5),
        ([(0.1, 1 / 2, 4)], 1e-3),
        ([(0.4, 1e-5, 100_000)], 1e-9),
        ([(40, 1 / 30, 60)], 1e-5),
        ([(2, 1, 30)], 1e-6),
        ([(1.15, 1 / 15, 450), (1.56, 1 / 7, 210), (3, 1, 2)], 1e-5),
    ],
)
def test_epsilon_is_opacus_s(runs, delta):
    ours = epsilon_of([Mechanism(*run) for run in runs], delta)
    assert ours == pytest.approx(accountant(*runs, delta=delta), rel=1e-8)


@pytest.mark.parametrize(
    ("epsilon", "delta", "steps_per_epoch", "epochs"),
    [
        (8, 1e-5, 46, 30),
        (1, 1e-7, 3_000, 10),
        (0.13, 1e-5, 1, 100),
        (1_000, 1e-5, 1, 1),
        pytest.param(0.13, 1e-5, 20, 100, marks=pytest.mark.slow),
        pytest.param(1_000, 1e-5, 2, 1, marks=pytest.mark.slow),
    ],
)
def test_calibrated_noise_is_opacus_s(epsilon, delta, steps_per_epoch, epochs):
    rate, steps = 1 / steps_per_epoch, steps_per_epoch * epochs
    theirs = get_noise_multiplier(target_epsilon=epsilon, target_delta=delta, sample_rate=rate, steps=steps)
    ours = calibrated(epsilon, delta, rate, steps)
    assert ours == (theirs, rate, steps)
    assert epsilon - 0.01 <= epsilon_of([ours], delta) <= epsilon


@pytest.mark.parametrize("noise", [0.1, 0.7, 1, 5, 3_000])
@pytest.mark.parametrize("rate", [1e-6, 0.02, 0.5])
def test_whole_orders_equal_the_binomial_sum_in_sixty_digits(noise, rate):
    found = dict(zip(_ORDERS.tolist(), _divergences(noise, rate), strict=True))
    with localcontext(prec=60):
        q, twice_variance = Decimal(rate), 2 * Decimal(noise) ** 2
        for order in (2, 9, 63):
            mean = sum(
                math.comb(order, k) * q**k * (1 - q) ** (order - k) * ((k * k - k) / twice_variance).exp()
                for k in range(order + 1)
            )
            assert found[order] == pytest.approx(float(mean.ln()) / (order - 1), rel=1e-12, abs=2e-15)


def test_an_epsilon_that_no_noise_reaches_ends_the_search():
    with pytest.raises(ValueError, match="No amount of noise"):
        calibrated(0.1, 1e-5, 0.5, 10)
