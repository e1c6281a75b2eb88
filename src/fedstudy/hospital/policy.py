"""KIT/policy.toml: what a site allows, whatever it has approved. It is read again for every request."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from fedstudy.federation.failure import RefusedError
from fedstudy.federation.limits import Limits
from fedstudy.files import write_whole
from fedstudy.problems import Problem, StudyError, counted, listing
from fedstudy.settings import Settings
from fedstudy.study.document import read_toml
from fedstudy.study.findings import Findings
from fedstudy.study.study import Study

FILE = "policy.toml"

_COMMENTS = {
    "min_rows": "No update, sum or metric from fewer patients.",
    "min_count": "Smaller counts in tables about patients are hidden.",
    "allow_models": "Whether a model trained here may leave, as transfer and incremental need.",
    "require_secure_sum": "Whether sums leave only masked.",
    "max_trials": "Many sums over overlapping splits can be solved for single patients.",
    "max_epsilon": "A number requires differential privacy, and caps the total that all studies spend.",
}


class Policy(Settings):
    min_rows: Annotated[int, Field(ge=1)] = 10
    min_count: Annotated[int, Field(ge=1)] = 5
    allow_models: bool = True
    require_secure_sum: bool = False
    max_trials: Annotated[int, Field(ge=1)] = 100
    max_epsilon: Annotated[float, Field(ge=0)] | None = None

    @property
    def limits(self) -> Limits:
        return Limits(self.min_rows, self.min_count)

    def lines(self) -> dict[str, str]:
        return {key: f"{key} = {str(False if value is None else value).lower()}" for key, value in self}

    def conflicts(self, study: Study, site: str) -> Iterator[RefusedError]:
        """Those that need no data."""
        variants = [variant for variant in study.possible if site in variant.origin.sites]
        trained = [arm for variant in variants for arm in variant.arms.values() if not variant.is_test_site(site)]
        passing = [arm.name for arm in trained if arm.method.passes_models]
        if passing and not self.allow_models:
            arms = listing(list(dict.fromkeys(passing)))
            yield RefusedError("allow_models", f"allow_models is false, and a model would leave under {arms}.")
        if self.require_secure_sum and not all(variant.privacy.secure_sum for variant in variants):
            yield RefusedError("require_secure_sum", "require_secure_sum is true, and privacy.secure_sum is not.")
        elif self.require_secure_sum and any(arm.model.sums_by_site and arm.method.takes_totals for arm in trained):
            cause = "require_secure_sum is true, and with site_intercepts a total shows this site's own sums."
            yield RefusedError("require_secure_sum", cause)
        # Variants that cut the same patients in the same way share their trials.
        cuts = {
            (variant.origin.seed, variant.schema.digest(), variant.evaluation.cuts): len(variant.evaluation.trials())
            for variant in variants
        }
        if (trials := sum(cuts.values())) > self.max_trials:
            yield RefusedError(
                "max_trials", f"The study has {counted(trials, 'trial')}, and max_trials is {self.max_trials}."
            )
        if self.max_epsilon is not None and not all(variant.privacy.dp for variant in variants):
            yield RefusedError("max_epsilon", "max_epsilon requires differential privacy, and privacy.dp is not set.")


def read_policy(kit: Path) -> Policy:
    path, findings = kit / FILE, Findings()
    if misnamed := next(kit.glob("[pP]olicy*.txt"), None):  # as Notepad saves it
        raise StudyError(Problem(str(misnamed), "A policy in this file would not be read.", f"Name it {FILE}."))
    policy = findings.settle(Policy, "", read_toml(path)) if path.exists() else Policy()
    if policy is None or findings.problems:
        raise StudyError(*(replace(problem, where=f"{path}, {problem.where}") for problem in findings.problems))
    return policy


def offer_policy(kit: Path) -> None:
    """Writes the defaults as comments, for the site's staff to find and change."""
    if not (kit / FILE).exists():
        head = "# This site's limits, at their defaults. Remove a # to change one. A change holds at once.\n"
        write_whole(
            kit / FILE, head + "".join(f"\n# {_COMMENTS[key]}\n# {line}\n" for key, line in Policy().lines().items())
        )
