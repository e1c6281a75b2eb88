"""Turns a results folder into one page and its figures."""

from pathlib import Path

from fedstudy.evaluation.comparison.compare import LEAST_FOR_VERDICT
from fedstudy.explain.pictures.gallery import PICTURES, galleries
from fedstudy.files import folder_name, named_folder, write_whole
from fedstudy.report.classification import threshold_section as thresholds
from fedstudy.report.classification.class_plots import class_counts, tumour_positions
from fedstudy.report.classification.confusion_section import confusion
from fedstudy.report.classification.curve_sections import (
    calibration_curves,
    decision_curves,
    precision_curves,
    roc_curves,
)
from fedstudy.report.classification.odds_section import odds_ratios
from fedstudy.report.figures.boxes import boxes
from fedstudy.report.figures.canvas import Picture, drawing
from fedstudy.report.figures.consortium import by_number_of_sites
from fedstudy.report.figures.forest_plots import forests, variants_forest
from fedstudy.report.figures.importance_plots import importance_figures
from fedstudy.report.figures.spread_plot import spread_figure
from fedstudy.report.figures.subgroup_plot import subgroup_figure
from fedstudy.report.figures.validation import validation_against_test, votes
from fedstudy.report.galleries import Album
from fedstudy.report.paper.card import CARD, Card, leading_arm
from fedstudy.report.paper.checklist_answers import Facts, answers, checklist_for
from fedstudy.report.sections import disclosure
from fedstudy.report.sections.findings import answer_text as answer
from fedstudy.report.sections.findings import results_section as result_tables
from fedstudy.report.sections.findings.answer_section import ranking
from fedstudy.report.sections.findings.spread_section import spread_table
from fedstudy.report.sections.findings.subgroup_section import Subgroups
from fedstudy.report.sections.fitting import design_section as design
from fedstudy.report.sections.fitting import privacy_section as privacy
from fedstudy.report.sections.fitting import selection_section as choices
from fedstudy.report.sections.fitting import training_rows_section as training_rows
from fedstudy.report.sections.fitting.biomarker_section import MOST_COLUMNS, Biomarkers
from fedstudy.report.sections.fitting.history_section import training_curves
from fedstudy.report.sections.patients import curation_section as curation
from fedstudy.report.sections.patients import size_section as sample_size
from fedstudy.report.sections.patients.table_one_section import CohortTables
from fedstudy.report.templating import templates_with
from fedstudy.report.view import View, site_name, views_of
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import read_record
from fedstudy.runner.planning.sample_size import LEAST_IMAGES, LEAST_PER_PARAMETER
from fedstudy.study.study import MEAN

REPORT = "report.html"
FIGURES = "figures"

# A grid may have hundreds. Those after this many are only in the overview.
MOST_VARIANTS = 24

_FAMILIES = {
    "forests": forests,
    "boxes": boxes,
    "roc": roc_curves,
    "precision": precision_curves,
    "calibration": calibration_curves,
    "decision": decision_curves,
    "spread": spread_figure,
    "subgroups": subgroup_figure,
    "importance": importance_figures,
    "training": training_curves,
    "classes": class_counts,
    "validation": validation_against_test,
    "votes": votes,
}
_HELPERS = {
    "answers": answer,
    "choices": choices,
    "curation": curation,
    "design": design,
    "disclosure": disclosure,
    "tables": result_tables,
    "thresholds": thresholds,
    "training_rows": training_rows,
    "ranking": ranking,
    "spread_table": spread_table,
    "Biomarkers": Biomarkers,
    "CohortTables": CohortTables,
    "Subgroups": Subgroups,
    "sample_size": sample_size,
    "Facts": Facts,
    "Card": Card,
    "leading_arm": leading_arm,
    "checklist_for": checklist_for,
    "checklist_answers": answers,
    "LEAST_PER_PARAMETER": LEAST_PER_PARAMETER,
    "LEAST_IMAGES": LEAST_IMAGES,
    "confusion": confusion,
    "odds_ratios": odds_ratios,
    "privacy": privacy,
    "site_name": site_name,
    "MEAN": MEAN,
    "MOST_COLUMNS": MOST_COLUMNS,
    "LEAST_FOR_VERDICT": LEAST_FOR_VERDICT,
}


def write_report(results: Results) -> None:
    """Writes report.html, figures/ and the model cards. The same results give the same bytes."""
    record, figures = read_record(results.folder), results.folder / FIGURES
    views = views_of(results, record)
    several = len(views) > 1
    with drawing():
        overview = _saved([*by_number_of_sites(views), *variants_forest(views)] if several else [], figures)
        chapters = [
            _chapter(view, figures / folder_name(view.name) if several else figures) for view in views[:MOST_VARIANTS]
        ]
    templates = templates_with(record=record, views=views, overview=overview, chapters=chapters, **_HELPERS)
    write_whole(results.folder / REPORT, templates.get_template("page.html").render())
    for view, arm in ((one, arm) for one in views for arm in one.arms):
        if (home := named_folder(named_folder(results.folder / "models", view.name), arm)).is_dir():
            card = Card(view, arm, record.libraries, record.study["about"])
            write_whole(home / CARD, templates.get_template("card_page.html").render(card=card))


def _chapter(view: View, folder: Path) -> tuple[View, dict[str, list[Picture]], Album]:
    found = galleries(named_folder(view.tables.folder / PICTURES, view.name))
    album = Album.of(found, list(view.record.sites), list(view.arms))
    pictures = {name: _saved(list(family(view)), folder) for name, family in _FAMILIES.items()}
    # It shows single patients, so it is on the page only for as long as their pictures are.
    return view, pictures | {"positions": list(tumour_positions(view, album.positions))}, album


def _saved(pictures: list[Picture], folder: Path) -> list[Picture]:
    for picture in pictures:
        write_whole(folder / f"{picture.name}.svg", picture.svg)
    return pictures
