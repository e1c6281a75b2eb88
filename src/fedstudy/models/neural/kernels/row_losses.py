"""Each row's loss and its slopes, which the tests hold to torch."""

import math

import numpy as np

from fedstudy.arrays import Floats, Ints
from fedstudy.models.losses.loss import MOST_EXPECTED
from fedstudy.models.neural.kernels.arithmetic import Singles, compiled, part
from fedstudy.preprocess.inputs import Targets


@compiled
def class_losses(
    logits: Singles,
    labels: Ints,
    class_weights: Floats,
    rows: Ints,
    hinge: bool,
    gamma: float,
    share: float,
    losses: Floats,
) -> None:
    """Finds each row's weighted loss, and replaces the logits [output, row] by its gradient times `share`.

    A single output is the second class's.
    """
    outputs = len(logits)
    if hinge:
        _hinge_losses(logits, labels, rows, losses)
    elif outputs > 1:
        _softmax_losses(logits, labels, rows, losses)
    else:
        for row in range(len(rows)):
            losses[row] = 2 * labels[rows[row]] - 1
        _logistic_losses(logits[0], losses[: len(rows)])
    for row in range(len(rows)):
        label = labels[rows[row]]
        loss, weight, factor = losses[row], class_weights[label], share
        if gamma and not hinge:
            # The floor keeps the slope finite when gamma is below 1.
            miss = max(abs(logits[label if outputs > 1 else 0, row]), 1e-12)
            power = miss if gamma == 2 else miss ** (gamma - 1)
            loss, factor = loss * power * miss, share * power * (miss + gamma * (1 - miss) * loss)
        losses[row], logits[0, row] = loss * weight, _unless_tiny(logits[0, row] * factor * weight)
        for at in range(1, outputs):
            logits[at, row] = _unless_tiny(logits[at, row] * factor * weight)


@part
def _hinge_losses(logits: Singles, labels: Ints, rows: Ints, losses: Floats) -> None:
    losses[: len(rows)] = 0
    for at in range(len(logits)):
        for row in range(len(rows)):
            sign = 2.0 * (labels[rows[row]] == at + (len(logits) == 1)) - 1
            short = 1 - sign * logits[at, row]
            losses[row] += 0.0 if short <= 0 else short
            logits[at, row] = 0.0 if short <= 0 else -sign


@part
def _softmax_losses(logits: Singles, labels: Ints, rows: Ints, losses: Floats) -> None:
    for row in range(len(rows)):
        label, top, total = labels[rows[row]], float(logits[0, row]), 0.0
        for at in range(len(logits)):
            top = max(top, logits[at, row])
        short = top - logits[label, row]
        for at in range(len(logits)):
            logits[at, row] = math.exp(logits[at, row] - top)
            total += logits[at, row]
        losses[row] = short + math.log(total)
        for at in range(len(logits)):
            logits[at, row] = logits[at, row] / total - (at == label)


@part
def _logistic_losses(logits: Singles, signs: Floats) -> None:
    """Replaces the classes' signs by the losses.

    The exponential and the logarithm are series, which take several rows at once and are exact to nine digits.
    """
    for row in range(len(signs)):
        margin = signs[row] * logits[row]
        small, odds = (-40.0 if abs(margin) > 40 else -abs(margin)) / 256, 1.0
        for term in range(8, 0, -1):
            odds = 1 + odds * small * (1 / term)
        for _ in range(8):
            odds *= odds
        # log(1 + odds) is twice the inverse hyperbolic tangent of this.
        tangent, series = odds / (2 + odds), 0.0
        for term in range(17, 0, -2):
            series = 1 / term + series * tangent * tangent
        logits[row] = -signs[row] * (odds if margin > 0 else 1.0) / (1 + odds)
        signs[row] = (0.0 if margin > 0 else -margin) + 2 * tangent * series


@part
def _unless_tiny(slope: float) -> float:
    return 0.0 if abs(slope) < 1e-15 else slope


@compiled
def target_losses(
    outputs: Singles, targets: Targets, rows: Ints, rises: Singles, of_rises: Singles, share: float, losses: Floats
) -> None:
    """Finds each row's loss, as `Loss` defines it, and replaces `outputs` [output, row] by its slopes times `share`.

    Its slopes in the baseline's `rises` go into `of_rises` [rise, row].
    """
    observed, period, expected = targets
    periods = expected.shape[2]
    factors = np.empty(periods)
    for at in range(len(outputs)):
        first, level, centre = at * (periods - 1) - 1, 0.0, 0.0
        for one in range(periods):
            level += rises[first + one] if one else 0.0
            factors[one], centre = level, centre + level / periods
        for one in range(periods):
            factors[one] = math.exp(factors[one] - centre)
        for row in range(len(rows)):
            source, output, before = rows[row], float(outputs[at, row]), losses[row] if at else 0.0
            seen, when, null = observed[source, at], period[source, at], 0.0
            if not periods:
                losses[row], outputs[at, row] = before + (output - seen) ** 2 / 2, (output - seen) * share
                continue
            for one in range(periods):
                null += factors[one] * expected[source, at, one]
            mean, most = math.exp(min(output, 300.0)) * null, MOST_EXPECTED * (1 + seen)
            loss = most * (1 + output + math.log(null / most)) if mean > most else mean
            if seen:
                loss -= seen * (1 + output + math.log(factors[when] * expected[source, at, when] / seen))
            mean = min(mean, most)
            losses[row], outputs[at, row] = before + loss, _unless_tiny(mean - seen) * share
            # A rise lifts its own period and the later ones. All are then lowered alike, as their mean level is 0.
            relative, lowered, lifted = mean / null if null else 0.0, (mean - seen) / periods, 0.0
            for one in range(periods - 1, 0, -1):
                lifted += relative * factors[one] * expected[source, at, one] - (seen if one == when else 0.0) - lowered
                of_rises[first + one, row] = lifted * share
