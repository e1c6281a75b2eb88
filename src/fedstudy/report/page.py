"""Turns a results folder into one page, its figures and the model cards."""

from collections.abc import Iterable
from pathlib import Path

from fedstudy.files import folder_name, named_folder, write_whole
from fedstudy.report.contents import CHAPTER, CLOSING, OPENING
from fedstudy.report.paper.card import CARD, Card
from fedstudy.report.section import Section
from fedstudy.report.templating import render
from fedstudy.report.view import views_of
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import read_record

REPORT = "report.html"
FIGURES = "figures"
MOST_VARIANTS = 24  # a grid may have hundreds, and those after this many are only in the overview


def write_report(results: Results) -> None:
    """Writes report.html, figures/ and the model cards. The same results give the same bytes."""
    run, figures = read_record(results.folder), results.folder / FIGURES
    views = views_of(results, run)
    several = len(views) > 1
    opening, closing = (_prepared((kind(views) for kind in kinds), figures) for kinds in (OPENING, CLOSING))
    chapters = {
        view: _prepared((kind(view) for kind in CHAPTER), figures / folder_name(view.name) if several else figures)
        for view in views[:MOST_VARIANTS]
    }
    page = render("report_page.html", run=run, several=several, opening=opening, chapters=chapters, closing=closing)
    write_whole(results.folder / REPORT, page)
    for view in views:
        for arm in view.arms:
            if (home := named_folder(named_folder(results.folder / "models", view.name), arm)).is_dir():
                write_whole(home / CARD, render("card_page.html", section=Card(view, arm), view=view, several=several))


def _prepared(sections: Iterable[Section], folder: Path) -> list[Section]:
    """Returns the sections that apply, after saving their figures in the folder."""
    shown = [section for section in sections if section.applies]
    for section in shown:
        for picture in section.pictures:
            if not picture.shows_patients:
                write_whole(folder / f"{picture.name}.svg", picture.svg)
    return shown
