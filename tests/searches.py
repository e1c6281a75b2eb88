"""One column's values, dealt to sites, for the steps that search them."""

import numpy as np

from fedstudy.arrays import pick
from fedstudy.data.records import Rows


def rows_of(values, patients=None):
    zeros = np.zeros(len(values), int)
    patients = np.arange(len(values)) if patients is None else np.array(patients)
    return Rows(np.array(values, float).reshape(-1, 1), zeros, patients, zeros, zeros)


def searched(step, sites, state=None, seen=lambda state, total: None):
    """One trial's state afterwards. `seen` is told all that the coordinator learns."""
    dealt = [site if isinstance(site, Rows) else rows_of(site) for site in sites]

    def total(fitted):
        sums = [step.summarise(pick(fitted, 0), rows) for rows in dealt]
        added = {name: sum(each[name].astype(float) for each in sums) for name in sums[0]}
        seen(pick(fitted, 0), added)
        return {name: part[None] for name, part in added.items()}

    return pick(step.fit(state or {"trials": np.zeros(1)}, total), 0)
