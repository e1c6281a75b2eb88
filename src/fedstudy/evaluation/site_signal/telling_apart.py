"""Linear discriminant analysis with the site as the class, fitted on half of the patients and tested on the rest.

A sum by class is here one site's own sum, which no mask hides. So a site's means leave as figures about it, and only if
they are of enough patients. The halves owe nothing to the study's splits, and no model of the outcome rests on them.
"""

from collections.abc import Callable, Collection, Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from fedstudy.arrays import Array, Floats
from fedstudy.codes import code
from fedstudy.data.imaging.bags import unpacked
from fedstudy.evaluation.cohort.withholding import MaskedTotal
from fedstudy.evaluation.site_signal.appearance import FIGURES, appearance, look_of
from fedstudy.federation.limits import MIN_ROWS
from fedstudy.federation.site import Site
from fedstudy.federation.task import Federation, Release, Sums, Task
from fedstudy.federation.wire import Message
from fedstudy.preprocess.pipeline import Preprocessed
from fedstudy.preprocess.step import PATIENTS_A_PARAMETER
from fedstudy.seeds import generator

MOST_PATIENTS, MOST_IMAGES = 200, 4  # in each half, and of each patient
_FOR_PRODUCTS = PATIENTS_A_PARAMETER * FIGURES  # patients
_DIGITS = 4
_SHRINKAGE, _LEAST_SD = 0.01, 1e-3


class Recognised(NamedTuple):
    """How many of a site's tested patients were assigned to it."""

    right: int
    tested: int


def _half(site: Site) -> int:
    """Returns how many patients each half has, which is 0 if the site has too few to take part."""
    half, least = len(site.cohort.records.by_patient()[0]) // 2, max(MIN_ROWS, *vars(site.limits).values())
    return min(half, max(MOST_PATIENTS, least)) * (half >= least)


def _halves(site: Site, arm: str) -> Floats:
    """Returns figures [(fitted, tested), patient, figure]. A patient's are the mean over some of their images."""
    settings, records = site.arm(arm, Preprocessed).preprocess, site.cohort.records

    def figures() -> Floats:
        assert records.images is not None
        rng, each = generator(site.seed_of(site.place), "site signal", code(site.name)), []
        by_patient = np.split(records.images, records.by_patient()[0][1:])
        for patient in rng.permutation(len(by_patient))[: 2 * _half(site)]:
            images = rng.permutation(unpacked(by_patient[patient])[0])[:MOST_IMAGES]
            each.append(np.mean([appearance(image, settings) for image in images], axis=0))
        return np.reshape(each, (2, -1, FIGURES))

    return site.remember("appearance", look_of(settings), figures)


class Look(Message):
    patients: int = 0
    means: Array | None = None  # [figure]


class DescribeLook(Task[Look]):
    release: ClassVar = "summary"
    leaves: ClassVar = (
        f"to tell the sites apart, {FIGURES} rounded means of its images' colour, contrast and sharpness, if they are "
        "of {min_rows} patients or more. No mask hides these, and the other sites are sent them too"
    )

    arm: str

    def held(self, reply: Look) -> str:
        return self.leaves if reply.patients else "word that it has too few patients to be told from other sites"

    def run(self, site: Site) -> Look:
        if not _half(site):
            return Look()
        return Look(patients=_half(site), means=_halves(site, self.arm)[0].mean(axis=0).round(_DIGITS))


class SumScatter(MaskedTotal):
    leaves: ClassVar = (
        f"to tell the sites apart, the sums of squares of {FIGURES} figures of its images about their means, with "
        f"their products if the sum is of {_FOR_PRODUCTS} patients or more. The sites are sent the total"
    )

    arm: str
    products: bool

    @property
    def unmasked(self) -> Release:
        return "summary"

    def within(self, site: Site) -> bool:
        return bool(_half(site))

    def safe_in_clear(self, site: Site) -> bool:
        return not self.products or _half(site) >= _FOR_PRODUCTS

    def run(self, site: Site) -> Sums:
        fitted = _halves(site, self.arm)[0]
        scatter = np.cov(fitted.T, bias=True) * len(fitted)
        return Sums(arrays={"scatter": scatter if self.products else np.diag(np.diag(scatter))})


class Assigned(Message):
    right: int


class AssignToSites(Task[Assigned]):
    """Gives each patient of the second half to the site whose means are nearest."""

    release: ClassVar = "summary"
    leaves: ClassVar = "how many of {min_rows} or more of its patients were told from other sites' by their images"

    arm: str
    means: Array  # [site, figure]
    precision: Array  # [figure, figure]
    own: int  # this site's row of the means

    def within(self, site: Site) -> bool:
        return bool(_half(site))

    def run(self, site: Site) -> Assigned:
        away = _halves(site, self.arm)[1][:, None] - self.means
        nearest = ((away @ self.precision) * away).sum(axis=-1).argmin(axis=1)
        return Assigned(right=int((nearest == self.own).sum()))


SIGNAL_TASKS = (DescribeLook, SumScatter, AssignToSites)


def recognised(
    federation: Federation, sites: Iterable[str], arm: str, masks: Callable[[Collection[str]], bool]
) -> dict[str, Recognised]:
    """Returns the result at each site that takes part, or nothing if under two do."""
    replies = federation.ask(dict.fromkeys(sites, DescribeLook(arm=arm)))
    looks = {site: look for site, look in replies.items() if look.patients}
    if len(looks) < 2:
        return {}
    patients = [look.patients for look in looks.values()]
    # A site is sent the total, and can take its own part from that.
    fewest_seen = sum(patients) - max(patients) if masks(looks) else min(patients)
    task = SumScatter(arm=arm, products=fewest_seen >= _FOR_PRODUCTS)
    covariance = federation.total(dict.fromkeys(looks, task))["scatter"] / (sum(patients) - len(looks))
    # The figures are strongly correlated, and a grey picture's three colours are the same.
    covariance += np.diag(_SHRINKAGE * np.diag(covariance) + _LEAST_SD**2)
    means, precision = np.array([look.means for look in looks.values()]), np.linalg.inv(covariance)
    tasks = {site: AssignToSites(arm=arm, means=means, precision=precision, own=at) for at, site in enumerate(looks)}
    return {site: Recognised(reply.right, looks[site].patients) for site, reply in federation.ask(tasks).items()}
