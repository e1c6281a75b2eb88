"""A whole study in one call."""

from pathlib import Path

from fedstudy.experiment.plan import plan, plan_file
from fedstudy.experiment.results import Results, read_results
from fedstudy.experiment.runner import run_plan
from fedstudy.report.page import write_report
from fedstudy.study.study import Study


def run(study: Study | str | Path, out: str | Path) -> Results:
    """Runs a study, or resumes what `out` holds, and writes the report.

    Raises StudyError if the study, its data or `out` is wrong, and RunError if the run stopped part-way.
    """
    run_plan(plan(study) if isinstance(study, Study) else plan_file(Path(study), {}), Path(out))
    results = read_results(Path(out))
    write_report(results)
    return results
