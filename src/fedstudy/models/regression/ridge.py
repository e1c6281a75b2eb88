"""Chooses a ridge penalty from a regression's own sums, so no site is asked for more and no row is set aside.

The slopes are taken to be drawn from one normal distribution, whose variance is 1 / l2. The likelihood is approximated
as a normal one about the present fit, and the penalty is the one under which the training rows are most probable.
"""

import numpy as np

from fedstudy.arrays import Floats, Mask

# Ten to a decade is as fine as matters, and makes a fit across sites choose exactly as the pooled one does.
PENALTIES = 10 ** (np.arange(-30, 81) / 10)


def best_penalty(parameters: Floats, gradient: Floats, hessian: Floats, slopes: Mask) -> float:
    """Returns the penalty for the marked slopes, from the derivatives of the likelihood without any penalty."""
    target = gradient + hessian @ parameters
    through = hessian[np.ix_(slopes, ~slopes)] @ np.linalg.pinv(hessian[np.ix_(~slopes, ~slopes)], hermitian=True)
    curvatures, axes = np.linalg.eigh(hessian[np.ix_(slopes, slopes)] - through @ hessian[np.ix_(~slopes, slopes)])
    curvatures, pulls = np.maximum(curvatures, 0), axes.T @ (target[slopes] - through @ target[~slopes])
    each = PENALTIES[:, None]
    evidence = (pulls**2 / (curvatures + each) - np.log1p(curvatures / each)).sum(axis=1)
    # A prior that rises with the slopes' SD keeps a weak signal from being shrunk to nothing at all.
    return float(PENALTIES[np.argmax(evidence - np.log(PENALTIES))])
