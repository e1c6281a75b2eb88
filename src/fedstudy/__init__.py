"""Multi-hospital studies from one TOML file. The names in `__all__` are the public ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedstudy.problems import RunError, StudyError

if TYPE_CHECKING:
    from fedstudy.api import check, run
    from fedstudy.predict.saved_model import load_model
    from fedstudy.report.notebook.shown_results import Results, load_results
    from fedstudy.study.loading.load import load_study

__all__ = ["Results", "RunError", "StudyError", "check", "load_model", "load_results", "load_study", "run"]

# These are imported on first use, so that the command line starts at once.
_HOMES = {
    "Results": "report.notebook.shown_results",
    "check": "api",
    "load_model": "predict.saved_model",
    "load_results": "report.notebook.shown_results",
    "load_study": "study.loading.load",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
