"""Writes what `fedstudy export` gives: the paper, its figures and the models."""

import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from fedstudy.files import folder_name, named_folder, writable, write_whole
from fedstudy.predict.model_folder import CARD, read_files
from fedstudy.predict.model_upgrades import is_old
from fedstudy.predict.saved_model import load_model
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.results.results_folder import load_results

PAPER, ONNX, CALCULATOR = "paper.docx", "model.onnx", "calculator.html"


def export(source: Path, out: Path) -> list[str]:
    """Exports a results folder or one model into a new or empty folder. Returns what the user should know.

    Raises StudyError, and leaves nothing behind, if that cannot be done.
    """
    if not (find_spec("docx") and find_spec("onnx")):
        raise StudyError(Problem("export", "Its libraries are not installed.", 'Run: pip install "fedstudy[export]"'))
    with writable(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise StudyError(Problem(str(out), "This is in use already.", "Name a new or empty folder with --out."))
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.absolute().parent) as work:
            is_model = (source / CARD).is_file()
            remarks = [] if is_model else list(_results(source, Path(work)))
            if is_model:
                _model(source, source.absolute().name, Path(work))
            out.mkdir(exist_ok=True)
            for path in Path(work).iterdir():
                path.rename(out / path.name)
    return remarks


def _results(folder: Path, out: Path) -> Iterator[str]:
    from fedstudy.export.disclosure import keeps_rules, shareable_views
    from fedstudy.export.journal_figures import FOR_JOURNALS, journal_files
    from fedstudy.export.manuscript import manuscript
    from fedstudy.export.word_file import word_file
    from fedstudy.report.canvas import Picture, drawing

    views, manuscripts, images, misspelt = shareable_views(load_results(folder)), [], {}, False
    title = views[0].run.study["name"]
    for view in views:
        own = folder_name(view.name) if views[1:] else ""
        with drawing():
            manuscripts.append(paper := manuscript(view))
            for number, picture in enumerate((one for one in paper.exhibits if isinstance(one, Picture)), 1):
                assert picture.figure
                files, lacks_letters = journal_files(picture.figure)
                images[view.name, picture.name], misspelt = files["png"], misspelt or lacks_letters
                for kind in FOR_JOURNALS:
                    write_whole(out / "figures" / own / f"figure-{number}-{picture.name}.{kind}", files[kind])
        if not keeps_rules(view):
            yield (
                f"Variant {view.name} lowered the rules on small numbers, so its models, their coefficients and any "
                "treatment’s effect are left out. To export one model as it is, name its folder."
            )
            continue
        homes = {arm: named_folder(named_folder(folder / "models", view.name), arm) for arm in view.arms}
        shared = [arm for arm, home in homes.items() if (home / CARD).is_file()]
        for arm in shared:
            try:
                _model(homes[arm], f"{title}: {arm}", out / "models" / own / folder_name(arm))
            except StudyError as error:
                yield f"The model of {arm} is left out. {error.problems[0].cause}"
        if others := [arm for arm in view.arms if arm not in shared]:
            yield f"Each site has its own model in {listing(others)}. To export one of those, name its folder."
    write_whole(out / PAPER, word_file(title, manuscripts, images))
    if misspelt:
        yield "The figures’ font lacks some letters of your names. Only the SVG files show them."


def _model(folder: Path, title: str, out: Path) -> None:
    from fedstudy.export.calculator.calculator_page import write_calculator
    from fedstudy.export.onnx_models.onnx_file import write_onnx
    from fedstudy.report.regression.equation import equation_of

    if is_old(read_files(folder)[2]):
        cause = "An earlier release saved this model, and it can hold a patient’s values."
        raise StudyError(Problem(str(folder), cause, "Run fedstudy scrub on it first."))
    model = load_model(folder)
    write_onnx(model, out / ONNX)
    if equation_of(model):
        write_calculator(model, title, out / CALCULATOR)
