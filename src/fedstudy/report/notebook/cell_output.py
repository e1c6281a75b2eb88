"""What `Results` shows in a notebook."""

from html import escape

from matplotlib.figure import Figure

from fedstudy.problems import suggest
from fedstudy.report.canvas import drawing
from fedstudy.report.effect.effect_section import TreatmentEffect
from fedstudy.report.page import chapter
from fedstudy.report.sections.findings.answer_section import Answers
from fedstudy.report.templating import render
from fedstudy.report.view import View, views_of
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import read_record


def _view(results: Results, variant: str | None) -> View:
    views = {view.name: view for view in views_of(results, read_record(results.folder))}
    if variant is not None and variant not in views:
        raise KeyError(f"The results have no variant {variant!r}. {suggest(variant, views)}")
    return views[variant or next(iter(views))]


def answer_text(results: Results, variant: str | None) -> str:
    blocks = []
    for section in chapter(view := _view(results, variant)):
        if isinstance(section, Answers):
            shown, lesser = section.doubts()
            blocks += [*section.findings().items(), (section.doubting, [*shown, *lesser])]
        elif isinstance(section, TreatmentEffect):
            blocks.append(("The treatment’s effect", [section.text.headline(), *view.notices("effect caution")]))
    return "\n\n".join("\n  ".join([heading, *lines]) for heading, lines in blocks)


def answer_html(results: Results) -> str:
    """Returns the report's first screen in a frame, so that its styles do not reach the notebook's."""
    view = _view(results, None)
    first = [one for one in chapter(view) if isinstance(one, Answers | TreatmentEffect)]
    page = render("report_page.html", run=view.run, several=False, opening=[], chapters={view: first}, closing=[])
    return f'<iframe sandbox srcdoc="{escape(page)}" style="width: 100%; height: 42rem; border: 0"></iframe>'


def figures_of(results: Results, variant: str | None) -> dict[str, Figure]:
    with drawing():
        pictures = [one for section in chapter(_view(results, variant)) for one in section.draw()]
    return {one.name: one.figure for one in pictures if one.figure}
