"""A study's simulated sites, opened so that a test can run one method and watch what is sent."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from fedstudy.federation.in_process import InProcess
from fedstudy.federation.serving import ServingSite
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.wire import encode
from fedstudy.methods.alone import release
from fedstudy.methods.method import Fitted, Run
from fedstudy.models.predictor import Predictor
from fedstudy.runner.planning.plan import plan
from fedstudy.study.study import Study


class SimulatedSites:
    def __init__(self, study: Study, work: Path) -> None:
        planned = plan(study)
        self.summary, self.variant, self.work = planned.summaries[0], planned.summaries[0].variant, work
        self.federation, self.pool = planned.simulations[0].open(self.variant, work / "sites")
        assert isinstance(self.federation, InProcess)
        self.wires = cast(dict[str, Any], self.federation.wires)  # each site's bound method `handle`
        self.sites: dict[str, ServingSite] = {name: handle.__self__ for name, handle in self.wires.items()}
        self.trials = self.variant.evaluation.trials()

    def run(self, arm: str, **fields: Any) -> Run:
        return Run(
            arm=self.variant.arms[arm],
            schema=self.variant.schema,
            seed=self.variant.origin.seed,
            trials=self.trials,
            federation=self.federation,
            strata=self.summary.strata,
            pool=self.pool,
            checkpoints=Checkpoints(self.work / "coordinator"),
            **fields,
        )

    def fit(self, arm: str, **fields: Any) -> Fitted:
        return self.variant.arms[arm].method.fit(self.run(arm, **fields))

    def predictors(self, arm: str) -> dict[str, Predictor]:
        """Trains an arm, and returns its predictors by site, and any shared one under "shared"."""
        fitted = self.fit(arm)
        return ({"shared": fitted.shared} if fitted.shared else {}) | release(self.run(arm), fitted)

    def fitted_bytes(self) -> dict[tuple[str, str], bytes]:
        return {(arm, site): encode(one) for arm in self.variant.arms for site, one in self.predictors(arm).items()}

    def tap(self, listen: Callable[[str, bytes, bytes], object]) -> None:
        """Calls listen(site, request, reply) for every message from now on."""

        def tapped(site: str, handle: Callable[[bytes], bytes], request: bytes) -> bytes:
            reply = handle(request)
            listen(site, request, reply)
            return reply

        self.wires |= {site: partial(tapped, site, handle) for site, handle in self.wires.items()}
