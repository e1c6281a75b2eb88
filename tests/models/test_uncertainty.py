"""Which terms of a regression have no estimate, and why."""

from dataclasses import replace

import numpy as np

from fedstudy.models.regression.uncertainty import Uncertainty, directions, inverse_root


def test_an_input_that_does_not_vary_is_never_taken_to_separate():
    for seed in range(20):
        columns = np.random.default_rng(seed).normal(size=(30, 8)) * (np.arange(8) != 3)
        basis, unknown = directions(hessian := columns.T @ columns)
        root = inverse_root(hessian, basis)
        # Every direction that the rows determine separates.
        fit = replace(Uncertainty.none(8), basis=basis, unknown=unknown, inverse=root @ root.T)
        fit = replace(fit, separation=fit.inverse)
        assert np.flatnonzero(~fit.is_infinite(np.eye(8))).tolist() == [3]
        assert np.flatnonzero(fit.is_undetermined(np.eye(8))).tolist() == [3]
