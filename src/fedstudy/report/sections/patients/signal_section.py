"""How well a patient's hospital can be told from their images, and why that matters for the results."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedstudy.cores import cached_property
from fedstudy.evaluation.comparison.intervals import ALPHA
from fedstudy.evaluation.site_signal.appearance import FIGURES
from fedstudy.evaluation.site_signal.telling_apart import MOST_IMAGES, MOST_PATIENTS
from fedstudy.problems import listing
from fedstudy.report.section import Section
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, Row, Table, rows_of
from fedstudy.report.view import View
from fedstudy.report.words import joined, natural_order
from fedstudy.study.study import MEAN

_NOTABLE = 0.25  # of the way from chance to always right
_UNLIKE = 0.1  # a difference between two sites in an outcome's share


class Share(NamedTuple):
    share: float
    low: float
    high: float
    chance: float
    patients: int

    @property
    def interval(self) -> str:
        return f"{self.low:.0%} to {self.high:.0%}"

    @property
    def is_notable(self) -> bool:
        return self.low > self.chance and self.share - self.chance >= _NOTABLE * (1 - self.chance)

    def __str__(self) -> str:
        return f"{self.share:.0%} of patients (95% interval {self.interval}; chance is {self.chance:.0%})"


class SiteSignal(Section):
    id, heading, reads = "site-signal", "Telling the hospitals apart", "site_signal"

    def __init__(self, view: View) -> None:
        super().__init__(view)
        each = rows_of(self.table, "method", "site", *Share._fields)
        self._shares = {(arm, site): Share(*figures) for arm, site, *figures in each}
        self._arms: list[str] = list(dict.fromkeys(arm for arm, _ in self._shares))
        self._sites = sorted({site for _, site in self._shares} - {MEAN}, key=natural_order)

    @cached_property
    def _clearest(self) -> str:
        return max(self._arms, key=lambda arm: self._shares[arm, MEAN].share)

    @property
    def _overall(self) -> Share:
        return self._shares[self._clearest, MEAN]

    def _found(self) -> str:
        arm = f", as arm {self._clearest} prepares them," * (len(self._arms) > 1)
        return f"The look of the images alone{arm} gave the right hospital for {self._overall}."

    def answer(self) -> str:
        if self._overall.is_notable:
            return f"Yes. {self._found()}"
        if self._overall.low > self._overall.chance:
            return f"A little. {self._found()}"
        return f"Not by this test. {self._found()} A network may still find subtler marks of a hospital."

    def outcomes(self) -> str:
        """Says how the outcome differs between the sites that show their counts, if it clearly does."""
        from scipy.stats import chi2_contingency  # slow to import

        sites = {name: self.view.record.sites[name].patients for name in self._sites}
        known = {name: counts for name, counts in sites.items() if None not in counts}
        counts = np.array(list(known.values()), dtype=float)
        if len(known) < 2 or np.count_nonzero(held := counts.any(axis=0)) < 2:
            return ""
        shares = counts / counts.sum(axis=1, keepdims=True)
        # Of two classes, the second is the one that is predicted.
        at = counts.shape[1] - 1 - int(np.ptp(shares, axis=0).round(9)[::-1].argmax())
        own, names = shares[:, at], list(known)
        if np.ptp(own) < _UNLIKE or chi2_contingency(counts[:, held]).pvalue >= ALPHA:
            return ""
        return (
            f"The outcome differs by hospital too: “{self.view.outcome.strata[at]}” makes up {own.min():.0%} of "
            f"patients at {names[own.argmin()]} and {own.max():.0%} at {names[own.argmax()]}."
        )

    def advice(self) -> str:
        if not self._overall.is_notable:
            return ""
        trust = "The results at hospitals that no model was trained on show whether that happened."
        if not self.view.unseen:
            trust = "To see whether that happened, test at a hospital that did not train, as leave_one_site_out does."
        mixed = "So a model could score well by recognising the hospital, though some of the look may be the disease’s."
        return joined(*([self.outcomes(), mixed] if self.outcomes() else []), trust)

    def by_site(self) -> Table:
        def row(site: str, label: str, style: str = "") -> Row:
            each = [self._shares[arm, site] for arm in self._arms]
            cells = [Cell(f"{one.share:.0%}", one.interval) for one in each]
            return Row(label, [Cell(f"{each[0].patients:,.0f}"), *cells], style)

        rows = [*(row(site, site) for site in self._sites), row(MEAN, "Mean of hospitals", "total")]
        columns = [f"Right, for {arm}" for arm in self._arms] if len(self._arms) > 1 else ["Assigned rightly"]
        key = f"Under each share is its 95% interval. By chance, the mean would be {self._overall.chance:.0%}."
        if left := [name for name, site in self.view.record.sites.items() if site.people and name not in self._sites]:
            key += f" Left out, as too small or no hospital of its own: {listing(left)}."
        return Table("Hospital", ["Patients tested", *columns], rows, key=key)

    def method(self) -> str:
        return (
            f"To see whether images showed their site, each site’s patients were halved at random, with up to "
            f"{MOST_PATIENTS} in each half and up to {MOST_IMAGES} images of each. Linear discriminant analysis of "
            f"{FIGURES} figures of colour or intensity, contrast and sharpness was fitted to one half and tested on "
            "the other. The sites’ shares of right answers were averaged, and their Wilson intervals combined."
        )

    def statements(self) -> Iterator[Statement]:
        yield Statement("analyses", self.method())
        if self._overall.is_notable:
            risk = "A model can then learn the hospital instead of the disease."
            yield Statement("cautions", joined(self._found(), self.outcomes(), risk))
