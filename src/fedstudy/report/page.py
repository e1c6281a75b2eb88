"""Turns a results folder into one page, its figures and the model cards."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fedstudy.files import folder_name, named_folder, write_whole
from fedstudy.report import canvas
from fedstudy.report.contents import CHAPTER, CLOSING, OPENING
from fedstudy.report.paper.card import CARD, Card
from fedstudy.report.section import Section
from fedstudy.report.templating import compiling, render
from fedstudy.report.view import View, views_of
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import REPORT, read_record

FIGURES = "figures"
MOST_VARIANTS = 24  # a grid may have hundreds, and those after this many are only in the overview


def write_report(results: Results, draw_ahead: Callable[[list[Section]], None] = lambda sections: None) -> None:
    """Writes report.html, figures/ and the model cards. The same results give the same bytes."""
    run, figures = read_record(results.folder), results.folder / FIGURES
    views = views_of(results, run)
    several = len(views) > 1
    sections = {view: chapter(view) for view in views}
    chapters = {view: sections[view] for view in views[:MOST_VARIANTS]}
    shown = {False: views, True: [view for view in views if view.arms]}
    opening, closing = (
        _applying(kind(shown[kind.needs_arms]) for kind in kinds if shown[kind.needs_arms])
        for kinds in (OPENING, CLOSING)
    )
    draw_ahead([*opening, *(section for own in chapters.values() for section in own), *closing])
    _save_figures(opening + closing, figures)
    for view, own in chapters.items():
        _save_figures(own, figures / folder_name(view.name) if several else figures)
    page = render("report_page.html", run=run, several=several, opening=opening, chapters=chapters, closing=closing)
    write_whole(results.folder / REPORT, page)
    for view in views:
        for arm in view.arms:
            if (home := named_folder(named_folder(results.folder / "models", view.name), arm)).is_dir():
                write_whole(home / CARD, render("card_page.html", section=Card(view, arm), view=view, several=several))


def warming_up() -> Iterator[object]:
    """Does in small steps what only a process's first report has to: it loads the fonts and compiles the templates."""
    with canvas.drawing():
        canvas.finished(canvas.panels(["title"], "x")[0], "", "", "")
    yield from compiling()


def chapter(view: View) -> list[Section]:
    """Returns the sections that apply to a variant, and gives the view their statements."""
    sections = _applying(kind(view) for kind in CHAPTER if view.arms or not kind.needs_arms)
    view.statements = [one for section in sections for one in section.statements()]
    return sections


def _applying(sections: Iterable[Section]) -> list[Section]:
    return [section for section in sections if section.applies]


def _save_figures(sections: list[Section], folder: Path) -> None:
    for section in sections:
        for picture in section.pictures:
            if not picture.shows_patients:
                write_whole(folder / f"{folder_name(picture.name)}.svg", picture.svg)
