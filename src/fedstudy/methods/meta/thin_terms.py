"""Finds the terms that a few patients decide. The estimate of a level with one patient tells that patient's outcome."""

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask

_ROUNDING = 1e-9


def thin_terms(columns: Floats, patients: Ints, contrasts: Floats, min_count: int) -> Mask:
    """Marks the contrasts [term, column] that could not be estimated without fewer than `min_count` patients.

    That covers a rare level, a rare reference level, a rare cell of an interaction, and columns that differ in only a
    few rows. For each term, it removes the patient who weighs most in least squares, again and again.
    """
    thin = np.zeros(len(contrasts), dtype=bool)
    scale = np.linalg.norm(columns, axis=0) + ~columns.any(axis=0)
    rows, sizes, axes = np.linalg.svd(columns / scale, full_matrices=False)
    known = sizes > _ROUNDING * sizes.max(initial=0)
    # In these coordinates the columns are orthonormal, so a direction that is lost has an eigenvalue near 0.
    rows, wanted = rows[:, known], contrasts / scale @ axes[known].T / sizes[known]
    firsts, owners = np.unique(patients, return_index=True, return_inverse=True)[1:]
    for at, contrast in enumerate(wanted):
        kept, pull = np.ones(len(firsts), dtype=bool), contrast
        for _ in range(min_count - 1):
            kept[np.argmax(np.add.reduceat((rows @ pull) ** 2, firsts) * kept)] = False
            gone = rows[~kept[owners]]
            _, shares, lost = np.linalg.svd(gone, full_matrices=False)
            left, along = 1 - shares**2, lost @ contrast
            if (along[left < _ROUNDING] ** 2).sum() > _ROUNDING * (contrast @ contrast):
                thin[at] = True
                break
            pull = contrast + (along * np.where(left < _ROUNDING, 0, shares**2 / np.maximum(left, _ROUNDING))) @ lost
    return thin
