"""A whole study in one call."""

import warnings
from pathlib import Path

from fedstudy.models.cores import using_jobs
from fedstudy.models.imaging.device import AUTO, using_device
from fedstudy.report.page import write_report
from fedstudy.results.results_folder import Results, read_results
from fedstudy.runner.claim import reopen
from fedstudy.runner.planning.plan import planned
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.loading.load import load_study
from fedstudy.study.study import Study


def run(
    study: Study | str | Path,
    out: str | Path,
    *,
    hub: str | Path | None = None,
    wait: float | None = None,
    device: str = AUTO,
    jobs: int | None = None,
) -> Results:
    """Runs a study, or resumes what `out` holds, and writes the report.

    With `hub`, it runs across that hub's hospitals, each of which may be offline for `wait` seconds at a time.
    `device` is where simulated sites run networks for images. `jobs` is the most trials that train at once.
    Raises StudyError if the study, its data or `out` is wrong, and RunError if the run stopped part-way.
    """
    study, hub = study if isinstance(study, Study) else Path(study), None if hub is None else Path(hub)
    if not (hub and reopen(Path(out), study if isinstance(study, Study) else load_study(study))):
        with using_device(device), using_jobs(jobs), planned(study, {}, hub, wait, lambda sites, offline: None) as plan:
            for remark in plan.remarks:
                warnings.warn(remark, stacklevel=2)
            run_plan(plan, Path(out))
    results = read_results(Path(out))
    write_report(results)
    return results
