"""`simulate.histogram_shift`: each simulated site's scanner bends intensities by a rising curve of its own."""

from dataclasses import replace

import numpy as np

from fedstudy.data.cohort.admission import Cohort
from fedstudy.problems import Problem, StudyError, counted
from fedstudy.seeds import generator


def curve(points: int, rng: np.random.Generator) -> tuple[float, ...]:
    """Draws a curve whose inner points move anywhere between their neighbours, as MONAI's RandHistogramShift does."""
    moved = np.linspace(0, 1, points)
    for at in range(1, points - 1):
        moved[at] = rng.uniform(moved[at - 1], moved[at + 1])
    return tuple(moved.tolist())


def shifted(cohorts: dict[str, Cohort], points: list[int], seed: int, holdout: bool) -> dict[str, Cohort]:
    """Gives each site's images one curve. The holdout, which comes last, gets one only if it has an entry too."""
    sites = len(cohorts) - holdout
    if len(points) not in (sites, len(cohorts)):
        cause = f"This has {counted(len(points), 'entry', 'entries')} for {counted(sites, 'site')}."
        raise StudyError(Problem("simulate.histogram_shift", cause, "Give one for each, with 0 for no shift."))
    found = dict(cohorts)
    for at, ((name, cohort), count) in enumerate(zip(cohorts.items(), points, strict=False)):
        if count and cohort.records.images is not None:
            own = curve(count, generator(seed, "histogram shift", at))
            images = np.array([replace(image, curve=own) for image in cohort.records.images.tolist()], dtype=object)
            found[name] = replace(cohort, records=replace(cohort.records, images=images))
    return found
