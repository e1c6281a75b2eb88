"""The inverse of the normal distribution function, which turns uniform numbers into differential privacy's noise.

This is algorithm AS 241 (Wichura 1988), which is exact to about sixteen digits. Unlike SciPy's, it takes several
numbers at once.
"""

import math

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.models.neural.kernels.arithmetic import compiled, part

Polynomial = tuple[float, ...]

# The coefficients of a numerator and a denominator, from the highest power down.
_CENTRE = (
    (2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
     13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665),
    (5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0),
)  # fmt: skip
_TAIL = (
    (0.0007745450142783414, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835),
    (1.0507500716444169e-09, 0.0005475938084995345, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0),
)  # fmt: skip
_FAR_TAIL = (
    (2.0103343992922881e-07, 2.7115555687434876e-05, 0.0012426609473880784, 0.026532189526576124,
     0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103),
    (2.0442631033899397e-15, 1.421511758316446e-07, 1.8463183175100548e-05, 0.0007868691311456133,
     0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0),
)  # fmt: skip


@part
def _rational(coefficients: tuple[Polynomial, Polynomial], at: float) -> float:
    top = bottom = 0.0
    for power in range(8):
        top, bottom = top * at + coefficients[0][power], bottom * at + coefficients[1][power]
    return top / bottom


@compiled
def normal_quantiles(shares: Floats) -> Floats:
    """Returns the quantile of each share [trial, place]. Shares lie strictly between 0 and 1."""
    quantiles, tails = np.empty(shares.shape), np.empty(shares.shape[1], np.int64)
    logs = np.empty(len(tails))
    for trial in range(len(shares)):
        own, found, count = shares[trial], quantiles[trial], 0
        for at in range(len(own)):
            found[at] = (own[at] - 0.5) * _rational(_CENTRE, 0.180625 - (own[at] - 0.5) * (own[at] - 0.5))
        # Those in the tails are listed first, since the processor cannot guess which they are.
        for at in range(len(own)):
            tails[count] = at
            count += abs(own[at] - 0.5) > 0.425
        for at in range(count):
            logs[at] = math.log(min(own[tails[at]], 1 - own[tails[at]]))
        for at in range(count):
            depth = math.sqrt(-logs[at])
            size = _rational(_TAIL, depth - 1.6) if depth <= 5 else _rational(_FAR_TAIL, depth - 5)
            found[tails[at]] = math.copysign(size, own[tails[at]] - 0.5)
    return quantiles
