"""One hospital's own page of a run's results."""

from pathlib import Path
from typing import NamedTuple

from fedstudy.files import folder_name
from fedstudy.predict.model_folder import CARD
from fedstudy.report.page import chapter
from fedstudy.report.sections.findings.answer_section import Answers
from fedstudy.report.sections.findings.results_section import SiteResults
from fedstudy.report.table import Table
from fedstudy.report.templating import render
from fedstudy.report.view import View, views_of
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import read_record


class _Part(NamedTuple):
    view: View
    answers: Answers | None
    tables: list[Table]
    models: dict[str, str]  # each shared model's folder, by its arm's label


def site_page(results: Results, site: str) -> str:
    run, parts = read_record(results.folder), []
    for view in (view for view in views_of(results, run) if site in view.record.sites):
        sections = chapter(view)
        answers = next((one for one in sections if isinstance(one, Answers)), None)
        shown = (one.metrics_at(site) for one in sections if isinstance(one, SiteResults) and site in view.showing)
        homes = {view.label(arm): Path("models", folder_name(view.name), folder_name(arm)) for arm in view.arms}
        models = {label: home.as_posix() for label, home in homes.items() if (results.folder / home / CARD).is_file()}
        parts.append(_Part(view, answers, next(shown, []), models))
    return render("site_page.html", run=run, site=site, parts=parts)
