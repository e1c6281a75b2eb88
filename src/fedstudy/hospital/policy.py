"""KIT/policy.toml: what a site allows, whatever it has approved. It is read again for every request."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

import tomlkit
from pydantic import AfterValidator, Field, field_validator

from fedstudy.federation.failure import RefusedError
from fedstudy.federation.limits import MIN_COUNT, MIN_ROWS, Limits
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.files import write_whole
from fedstudy.methods.meta.site_fits import FitOwnSlopes
from fedstudy.plugins import package_name
from fedstudy.problems import Problem, StudyError, counted, listing
from fedstudy.settings import Settings
from fedstudy.study.loading.document import read_toml
from fedstudy.study.loading.findings import Findings
from fedstudy.study.study import Study, Variant

FILE = "policy.toml"

_COMMENTS = {
    "min_rows": "No figure, model or update of this site's own from fewer patients.",
    "min_count": "Smaller counts are hidden, rarer values are merged, and two cohorts differ by so many patients.",
    "allow_models": "Whether a model trained here may leave, as transfer, incremental and meta need.",
    "allow_wide_fits": "Whether gradients may leave where records are so few for the inputs that one could be found.",
    "require_secure_sum": "With true, sums leave only masked among three sites. With false, masks may be switched off.",
    "max_trials": "Many sums over overlapping splits can be solved for single patients.",
    "max_epsilon": "A number requires differential privacy, and caps the total that all studies spend.",
    "plugins": "The installed packages whose models, methods, metrics and readers may run here, with the data.",
}
# Version 0.1.0 wrote this comment, which now names the wrong default.
_ONCE_OFFERED = b"\n# Whether sums leave only masked.\n# require_secure_sum = false\n"


class Policy(Settings):
    min_rows: Annotated[int, Field(ge=1)] = MIN_ROWS
    min_count: Annotated[int, Field(ge=1)] = MIN_COUNT
    allow_models: bool = True
    allow_wide_fits: bool = False
    require_secure_sum: bool | Literal["when-possible"] = "when-possible"
    max_trials: Annotated[int, Field(ge=1)] = 100
    max_epsilon: Annotated[float, Field(ge=0)] | None = None
    plugins: list[Annotated[str, AfterValidator(package_name)]] = []

    @field_validator("require_secure_sum", mode="before")
    @classmethod
    def _one_of_three(cls, given: object) -> object:
        if isinstance(given, bool) or given == "when-possible":
            return given
        raise ValueError('This is none of its three values. Write true, false or "when-possible".')

    @property
    def limits(self) -> Limits:
        return Limits(self.min_rows, self.min_count)

    def lines(self) -> dict[str, str]:
        return {key: f"{key} = {json.dumps(False if value is None else value)}" for key, value in self}

    def conflicts(self, study: Study, site: str) -> Iterator[RefusedError]:
        """Yields each way in which the study breaks this policy that can be seen without reading the data."""
        variants = [variant for variant in study.possible if site in variant.origin.sites]
        trained = [arm for variant in variants for arm in variant.arms.values() if not variant.is_test_site(site)]
        passing = [arm.name for arm in trained if arm.method.passes_models or FitOwnSlopes in arm.tasks]
        if passing and not self.allow_models:
            arms = listing(list(dict.fromkeys(passing)))
            yield RefusedError("allow_models", f"allow_models is false, and a model would leave under {arms}.")
        if self.require_secure_sum and not all(variant.privacy.secure_sum for variant in variants):
            yield RefusedError("require_secure_sum", "require_secure_sum is set, and privacy.secure_sum is false.")
        elif self.require_secure_sum is True and (shown := _seen_alone(variants, site)):
            cause = f"require_secure_sum is true, and under {listing(shown)} this site's sums would not be masked"
            yield RefusedError("require_secure_sum", f"{cause} among {LEAST_SITES} sites.")
        # Variants that cut the same patients in the same way share their trials.
        cuts = {
            (variant.origin.seed, variant.schema.digest(), variant.evaluation.cuts): len(variant.evaluation.trials())
            for variant in variants
        }
        if (trials := sum(cuts.values())) > self.max_trials:
            cause = f"The study has {counted(trials, 'trial')}, and max_trials is {self.max_trials}."
            yield RefusedError("max_trials", cause)
        if self.max_epsilon is not None and not all(variant.privacy.dp for variant in variants):
            yield RefusedError("max_epsilon", "max_epsilon requires differential privacy, and privacy.dp is not set.")


def _seen_alone(variants: list[Variant], site: str) -> list[str]:
    """Returns the arms in whose totals a site has fewer than two others to hide among, or a row of its own."""
    names = (
        arm.name
        for variant in variants
        for arm in variant.every_arm.values()
        if arm.takes_totals and site in variant.training_sites
        if arm.model.sums_by_site
        or len(variant.training_sites) < arm.model.hides_among
        or arm.method.fewest_sites(len(variant.training_sites) - variant.evaluation.leave_one_site_out) < LEAST_SITES
    )
    return list(dict.fromkeys(names))


def read_policy(kit: Path) -> Policy:
    path, findings = kit / FILE, Findings()
    if misnamed := next(kit.glob("[pP]olicy*.txt"), None):  # as Notepad saves it
        raise StudyError(Problem(str(misnamed), "A policy in this file would not be read.", f"Name it {FILE}."))
    policy = findings.settle(Policy, "", read_toml(path)) if path.exists() else Policy()
    findings.raise_any(path)
    assert policy is not None
    return policy


def offer_policy(kit: Path) -> None:
    """Writes the defaults as comments, for the site's staff to find and change."""
    path = kit / FILE
    offered = {key: f"\n# {_COMMENTS[key]}\n# {line}\n" for key, line in Policy().lines().items()}
    if not path.exists():
        head = "# This site's limits, at their defaults. Remove a # to change one. A change holds at once.\n"
        write_whole(path, head + "".join(offered.values()))
    elif _ONCE_OFFERED in (content := path.read_bytes()):
        write_whole(path, content.replace(_ONCE_OFFERED, offered["require_secure_sum"].encode()))


def change_policy(kit: Path, values: Mapping[str, object]) -> None:
    """Sets these keys, where None removes one, and keeps the file's comments. A wrong value changes nothing."""
    offer_policy(kit)
    path, findings, defaults = kit / FILE, Findings(), dict(Policy())
    read_toml(path)  # which explains a slip of syntax
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    for key, value in values.items():
        if value is None:
            document.pop(key, None)
        elif key in document or value != defaults[key]:
            document[key] = value
    findings.settle(Policy, "", document.unwrap())
    findings.raise_any(path)
    write_whole(path, tomlkit.dumps(document))
