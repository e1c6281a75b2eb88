"""Begins one trial's fit from gradients, and turns its end into a regression's state."""

from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.models.regression.newton import Newton
from fedstudy.models.regression.regression import Regression
from fedstudy.models.regression.wide.descent import Answer, Ask, Descent, Found
from fedstudy.models.regression.wide.layout_of_points import Layout
from fedstudy.models.regression.wide.site_gradients import Sizes, origin_of


@dataclass(frozen=True)
class WideFit:
    model: Regression
    layout: Layout
    preprocessing: State
    state: State  # before any pass
    has_folds: bool

    def passes(self, sizes: Sizes) -> Generator[Ask, Answer, Found]:
        model, layout, slopes = self.model, self.layout, self.state["parameters"].shape[1] - self.layout.intercepts
        descent = Descent(
            layout.null_point(self.state),
            layout.is_slope,
            restarted=layout.is_extra & model.extras_are_dispersions,
            information=max(float(sizes.squared_residuals), 1e-3),
            spread=max(float(sizes.squared_inputs) / max(float(sizes.rows), 1), 1e-6),
            slopes=max(slopes, 1),
        )
        l2, l1 = (None if size == "auto" else float(size) for size in (model.l2, model.l1))
        return descent.fit(l2, l1, self.has_folds)

    def finished(self, found: Found, slopes: Floats) -> State:
        """Returns the fitted state. `slopes` [linear predictor, slope] are the point's, without their disguise."""
        (parameters,), (extras,) = self.layout.split(found.point[None])
        shift = slopes @ origin_of(self.state, self.preprocessing)
        fit = replace(
            Newton.of(self.state),
            parameters=np.hstack([parameters[:, : self.layout.intercepts] - shift[:, None], slopes]),
            extras=extras,
            passes=np.array(found.passes),
            l2=np.array(found.penalty.l2),
            l1=np.array(found.penalty.l1),
            is_tuning=np.array(self.model.tunes and not self.has_folds),
            converged=np.array(found.converged),
            done=np.array(True),
        )
        return self.state | fit.arrays()
