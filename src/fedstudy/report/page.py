"""Turns a results folder into one page and its figures."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedstudy.evaluation.compare import FEW_CASES, LEAST_FOR_VERDICT
from fedstudy.experiment.folder import read_record
from fedstudy.experiment.results import Results
from fedstudy.files import folder_name, write_whole
from fedstudy.problems import counted, listing
from fedstudy.report import answer, curation, design, result_tables, words
from fedstudy.report.cohort_tables import Cohort
from fedstudy.report.confusion import confusion
from fedstudy.report.figures.boxes import boxes
from fedstudy.report.figures.canvas import Picture, drawing
from fedstudy.report.figures.curves import calibration_curves, roc_curves
from fedstudy.report.figures.forest import forests, variants_forest
from fedstudy.report.figures.training import training_curves
from fedstudy.report.odds_ratios import odds_ratios
from fedstudy.report.view import View, site_name, views_of
from fedstudy.study.study import MEAN

REPORT = "report.html"
FIGURES = "figures"

# A grid may have hundreds. Those after this many are only in the overview.
MOST_VARIANTS = 24

_FAMILIES = {
    "forests": forests,
    "boxes": boxes,
    "roc": roc_curves,
    "calibration": calibration_curves,
    "training": training_curves,
}


def write_report(results: Results) -> None:
    """Writes report.html and figures/ into the results folder. The same results give the same bytes."""
    record, figures = read_record(results.folder), results.folder / FIGURES
    views = views_of(results, record)
    several = len(views) > 1
    with drawing():
        overview = _saved(list(variants_forest(views)) if several else [], figures)
        chapters = [
            (view, _pictures(view, figures / folder_name(view.name) if several else figures))
            for view in views[:MOST_VARIANTS]
        ]
    page = _templates().get_template("page.html")
    write_whole(results.folder / REPORT, page.render(record=record, views=views, overview=overview, chapters=chapters))


def _pictures(view: View, folder: Path) -> dict[str, list[Picture]]:
    return {name: _saved(list(family(view)), folder) for name, family in _FAMILIES.items()}


def _saved(pictures: list[Picture], folder: Path) -> list[Picture]:
    for picture in pictures:
        write_whole(folder / f"{picture.name}.svg", picture.svg)
    return pictures


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("fedstudy.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # As an image, a figure keeps its ids and styles to itself.
    templates.filters["data_url"] = lambda svg: f"data:image/svg+xml;base64,{b64encode(svg).decode()}"
    templates.globals.update(
        answers=answer,
        curation=curation,
        design=design,
        tables=result_tables,
        words=words,
        Cohort=Cohort,
        confusion=confusion,
        odds_ratios=odds_ratios,
        counted=counted,
        listing=listing,
        site_name=site_name,
        MEAN=MEAN,
        FEW_CASES=FEW_CASES,
        LEAST_FOR_VERDICT=LEAST_FOR_VERDICT,
    )
    return templates
