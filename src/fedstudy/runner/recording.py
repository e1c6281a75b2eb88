"""Makes the run.json of a run that is about to start."""

import platform
import secrets
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version

from fedstudy import plugins
from fedstudy.evaluation.cohort.describe import Description
from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.privacy.small_counts import Count
from fedstudy.results.run_record import Disclosure, RunRecord, SiteRecord, VariantRecord
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.planning.notices import notices
from fedstudy.runner.planning.sample_size import sample_size
from fedstudy.runner.planning.starts import start_digests
from fedstudy.study.study import Study
from fedstudy.version import VERSION


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_record(study: Study, summaries: list[SiteSummary]) -> RunRecord:
    real = summaries[0].real
    return RunRecord(
        status="running",
        study=study.resolved(),
        study_hash=study.digest(),
        variants={summary.variant.name: variant_record(summary) for summary in summaries},
        libraries={"python": platform.python_version(), "fedstudy": VERSION, **dict(_libraries(study, real))},
        starts=start_digests(study),
        started=now(),
        run=secrets.token_hex(16) if real else "",
        limits={summary.variant.name: summary.policies for summary in summaries if summary.policies},
    )


def _libraries(study: Study, real: bool) -> Iterator[tuple[str, str]]:
    """Yields each installed library and plug-in that the study's numbers rest on, with its version."""
    names = {"numpy", "pandas", "scipy"}
    for variant in study.possible:
        names.update(variant.schema.modality.libraries, *(arm.model.libraries for arm in variant.arms.values()))
        names.update(
            name for arm in variant.arms.values() if (pin := arm.preprocess.network) for name in (pin.library, "torch")
        )
        names.update(["openslide-bin"] if variant.schema.slides else ())
    for name in sorted(names):
        # A build without GPU code may be a distribution of its own, as xgboost-cpu is.
        for distribution in (name, f"{name}-cpu"):
            with suppress(PackageNotFoundError):
                yield name, version(distribution)
    # A real site reads its own data, so the hub need not have its reader.
    sources = [one for variant in study.variants for one in (variant.origin.source, *variant.origin.sites.values())]
    readers = [plugins.find("reader", source.reader) for source in sources if source.reader and not real]
    yield from ((plugin.package, plugin.version) for plugin in (*study.plugins, *readers))


def variant_record(summary: SiteSummary) -> VariantRecord:
    training, fixed, tested, counted = summary.training, summary.fixed, summary.tested, summary.counted
    limits = summary.variant.privacy.limits.stricter(summary.limits)
    hides = any(None in _tested_patients(summary.sites[site]) for site in tested)
    return VariantRecord(
        sites={
            name: SiteRecord(
                fingerprint=site.fingerprint,
                trains=name in training,
                test_set="fixed" if name in fixed else "redrawn" if name in tested else "none",
                people=site.people,
                patients=site.patients,
                tested_patients=_tested_patients(site),
                min_count=site.min_count,
                withholds=("nothing", "risks", "results")[site.withheld if name in tested else Withheld.NOTHING],
                counted=name in counted or name not in tested,
            )
            for name, site in summary.sites.items()
        },
        undealt=dict(summary.undealt),
        references=summary.references,
        unavailable=summary.unavailable,
        approximate=summary.approximate,
        trials=len(summary.repeats),
        size=sample_size(summary),
        notices=notices(summary),
        rare_threshold=next(filter(None, map(summary.threshold_for, summary.variant.arms.values())), None),
        disclosure=Disclosure(min_rows=limits.min_rows, min_count=limits.min_count, totals=summary.overall is not None),
        tested_patients=summary.tested_patients(counted).by_stratum if hides else None,
    )


def _tested_patients(site: Description) -> list[Count]:
    """Returns its tested patients by stratum. They are shown wherever its metrics are, which would give them back."""
    return [None] * len(site.patients) if site.tested is None or site.covers_strata else [*site.tested.by_stratum]
