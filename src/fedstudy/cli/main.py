"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import atexit
import gc
import os
import shlex
import subprocess
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from fedstudy.cli import console_commands, study_commands
from fedstudy.cli import hub_commands as hub
from fedstudy.cli import site_commands as site
from fedstudy.cli.errors import explained, printable, tolerate_any_encoding
from fedstudy.cli.options import Changes, Device, Jobs, StudyFile
from fedstudy.problems import StudyError, counted, listing
from fedstudy.version import VERSION

app = typer.Typer(
    help="Runs a multi-hospital study from one TOML file. Start with `fedstudy demo`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # Its tracebacks can show local variables, which here are patients' values.
    pretty_exceptions_enable=False,
)
hub.app.add_typer(study_commands.app)
hub.app.add_typer(console_commands.at_hub)
site.app.add_typer(console_commands.at_site)
app.add_typer(hub.app, name="hub")
app.add_typer(site.app, name="site")

ModelFolder = Annotated[Path, Argument(metavar="MODEL", help="A saved model, such as results/models/main/fedavg.")]
SourceFile = Annotated[Path | None, Option(metavar="FILE", help="A source file that recodes DATA for the study.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The file's encoding, if not UTF-8, such as cp1252.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet to read, if a workbook has several.")]
Explanation = Literal["shap", "gradcam", "hirescam", "lime"]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedstudy {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    kind: Annotated[Literal["table", "image", "volume"], Argument(help="The kind of data.")] = "table",
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")] = Path("fedstudy-demo"),
) -> None:
    """Run a whole study with no download."""
    from fedstudy.draft.demo.table_demo import STUDY, write_demo

    beside = write_demo(out, kind)
    _run(out / STUDY, out, [], beside=beside)
    typer.echo(f"To go on, edit {out / STUDY} and run it with another --out.")


@app.command()
def init(
    data: Annotated[
        list[Path],
        Argument(
            metavar="DATA...",
            help="A table, manifest, folder of classes or query, or one for each hospital.",
        ),
    ],
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The column to predict. Class folders need none.")
    ] = None,
    outcome: Annotated[
        Literal["class", "survival", "number", "count", "ordinal"] | None,
        Option(help="The kind of outcome, if it is not the one that is recognised."),
    ] = None,
    time: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="The follow-up of a status. Give it twice for the dates of its start and end."),
    ] = None,
    exposure: Annotated[
        str | None, Option(metavar="COLUMN", help="How long or how much each count was observed.")
    ] = None,
    site_column: Annotated[str | None, Option(metavar="COLUMN", help="The column of hospitals.")] = None,
    patient: Annotated[str | None, Option(metavar="COLUMN", help="The column of patients' ids.")] = None,
    patient_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="A pattern that finds the patient's id in an image's name.")
    ] = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    dictionary: Annotated[Path | None, Option(metavar="FILE", help="A REDCap export's data dictionary.")] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The study file to write.")] = Path("study.toml"),
) -> None:
    """Draft a study file from your data."""
    from fedstudy.draft.init.outcome_guess import Asked
    from fedstudy.draft.init.table_study import draft_study

    asked = Asked(outcome, tuple(time or ()), exposure)
    draft = draft_study(data, label, out, site_column, patient, encoding, sheet, patient_pattern, dictionary, asked)
    _write_draft(out, draft.text, draft.remarks)
    # The Windows command prompt takes single quotes for part of the name.
    quoted = subprocess.list2cmdline([out]) if os.name == "nt" else shlex.quote(str(out))
    typer.echo(f"Wrote {out}. Read it through, then run: fedstudy check {quoted}")


@app.command()
def harmonise(
    study: StudyFile,
    data: Annotated[Path, Argument(metavar="DATA", help="The hospital's table, or a source file with its query.")],
    out: Annotated[Path, Option(metavar="FILE", help="The source file to write.")] = Path("source.toml"),
    encoding: Encoding = None,
    sheet: Sheet = None,
    changes: Changes = None,
) -> None:
    """Draft a hospital's source file against the study's columns."""
    from fedstudy.draft.harmonise.source_draft import draft_source
    from fedstudy.study.loading.document import parse_changes
    from fedstudy.study.loading.load import load_study

    draft = draft_source(load_study(study, parse_changes(changes or [])), data, out, encoding, sheet)
    _write_draft(out, draft.text, draft.remarks)
    typer.echo(f"Wrote {out}. Read it through, and settle every entry that is marked DECIDE.")


@app.command()
def check(
    study: StudyFile,
    changes: Changes = None,
    hub: Annotated[Path | None, Option(metavar="DIR", help="Ask the hospitals of this hub instead.")] = None,
    wait: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="How long to wait for sites and for the hub. [default: 0]")
    ] = None,
) -> None:
    """Read all data and list every problem, without training."""
    from fedstudy import api
    from fedstudy.cli.terminal import show_check, show_feasibility
    from fedstudy.study.loading.document import parse_changes

    if hub is not None:
        show_feasibility(api.check_hub(study, hub, parse_changes(changes or []), wait=wait or 0))
    elif wait is not None:
        raise typer.BadParameter("Simulated sites are never waited for. Add --hub.", param_hint="--wait")
    else:
        show_check(api.check(study, parse_changes(changes or [])))


@app.command()
def run(
    study: StudyFile,
    out: Annotated[Path, Option(metavar="DIR", help="The results folder.")] = Path("results"),
    changes: Changes = None,
    hub: Annotated[Path | None, Option(metavar="DIR", help="Run across the hospitals of this hub.")] = None,
    wait: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="How long a site may be offline or hang. [default: 600]")
    ] = None,
    await_approvals: Annotated[
        bool, Option("--await-approvals", help="Propose the study, and start once every hospital has approved it.")
    ] = False,
    predictions: Annotated[
        Path | None, Option(metavar="DIR", help="In a simulation, write each patient's test predictions here.")
    ] = None,
    device: Device = "auto",
    jobs: Jobs = None,
) -> None:
    """Run a study, or resume the one that DIR holds."""
    if wait is not None and hub is None:
        raise typer.BadParameter("Simulated sites are never waited for. Add --hub.", param_hint="--wait")
    across = {"hub": hub, "wait": wait, "await_approvals": await_approvals}
    _run(study, out, changes or [], **across, predictions=predictions, device=device, jobs=jobs)
    if predictions:
        typer.echo(f"Test predictions, which are patient data: {predictions}")


@app.command()
def report(folder: Annotated[Path, Argument(metavar="DIR", help="A results folder.")]) -> None:
    """Rebuild the report of a finished run."""
    from fedstudy.cli.shared_drawing import draw_ahead
    from fedstudy.cores import job_count
    from fedstudy.report.page import write_report
    from fedstudy.results.results_folder import load_results

    write_report(load_results(folder), lambda sections: draw_ahead(sections, job_count()))
    typer.echo(f"Report: {folder / 'report.html'}")


@app.command()
def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A results folder, or the folder of one model.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")] = Path("export"),
) -> None:
    """Write the paper for Word, its figures, and the models for other programs."""
    from fedstudy.export import export_folder

    for remark in dict.fromkeys(export_folder.export(folder, out)):
        typer.echo(printable(f"- {remark}"))
    typer.echo(printable(f"Wrote {listing(sorted(path.name for path in out.iterdir()))} in {out}."))


def _notice(text: str) -> None:
    typer.echo(text, err=True)


@app.command()
def predict(
    model: ModelFolder,
    data: Annotated[
        Path | None,
        Argument(
            metavar="[DATA]", help="A table, or a folder, manifest or file of images, unless --source names them."
        ),
    ] = None,
    out: Annotated[Path, Option(metavar="CSV", help="The file to write.")] = Path("predictions.csv"),
    source: SourceFile = None,
    time: Annotated[
        list[float] | None,
        Option(metavar="TIME", help="For survival, give risks by this time, in the study's unit. It can be repeated."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Score new rows or images with a saved model."""
    from fedstudy.models.imaging.device import using_device
    from fedstudy.predict.saved_model import load_model

    with using_device(device, _notice):
        saved = load_model(model)
        predictions = saved.predictions(data, source, time or ())
    predictions.write(out)
    for notice in predictions.notices:
        typer.echo(notice, err=True)
    typer.echo(f"Wrote {counted(len(predictions.table) - predictions.refused, 'prediction')} to {out}.")
    if predictions.refused:
        rows = counted(predictions.refused, "more row")
        typer.echo(f"It has {rows} with no {saved.noun}. The column `reason` says why.")


@app.command()
def explain(
    model: ModelFolder,
    data: Annotated[Path, Argument(metavar="DATA", help="The records to explain, as for predict.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write to.")] = Path("explanations"),
    method: Annotated[Explanation | None, Option(help="How to explain. [default: shap, or gradcam for images]")] = None,
    source: SourceFile = None,
    device: Device = "auto",
) -> None:
    """Show why a saved model gives each record its prediction."""
    from fedstudy.models.imaging.device import using_device
    from fedstudy.predict.explanation import PAGE, TABLE, chosen_method, explain_images, explanations, write_beside
    from fedstudy.predict.saved_model import load_model
    from fedstudy.report.explanations import write_explanations
    from fedstudy.report.galleries import write_gallery

    saved, title = load_model(model), f"{data.absolute().name}, explained by {model.absolute().name}"
    if (chosen := chosen_method(saved, method)) == "shap":
        found = explanations(saved, data, source)
        write_explanations(found.table, saved.outcome, title, write_beside(found, out))
        what, notices = counted(found.table["row"][found.table["reason"] == ""].nunique(), "record"), found.notices
    else:
        with using_device(device, _notice):
            gallery, notices = explain_images(saved, data, source, chosen, out)
        write_gallery(gallery, title, out / PAGE)
        what = "them"
    for notice in notices:
        typer.echo(notice, err=True)
    typer.echo(f"Explained {what} in {out / PAGE} and {out / TABLE}.")


@app.command()
def scrub(
    path: Annotated[Path, Argument(metavar="PATH", help="A model's folder, or a results folder or kit.")],
) -> None:
    """Rewrite models that an earlier version saved, without patients' values."""
    from fedstudy.predict import scrubbing

    done = scrubbing.scrub(path)
    for folder, lost in done.rewritten.items():
        typer.echo(printable(f"{folder}: removed its {lost}."))
    typer.echo(f"Rewrote {counted(len(done.rewritten), 'model')}, and {len(done.current):,} needed nothing.")
    for warning in done.warnings:
        typer.echo(f"- {warning}")
    if done.problems:
        raise StudyError(*done.problems)


def _write_draft(out: Path, text: str, remarks: Iterable[str]) -> None:
    from fedstudy.files import write_new

    write_new(out, text)
    for remark in remarks:
        typer.echo(f"- {remark}")


def _run(study: Path, out: Path, changes: list[str], **options: Any) -> None:
    from fedstudy.cli.report_process import report_process
    from fedstudy.cores import job_count

    # A run across hospitals may wait for days, and gains nothing.
    jobs = 1 if options.get("hub") else options.get("jobs") or job_count()
    with report_process(jobs) if jobs > 1 else nullcontext() as reporter:
        from fedstudy import api
        from fedstudy.cli.progress import progress_display
        from fedstudy.cli.terminal import show_results
        from fedstudy.study.loading.document import parse_changes

        # What was imported stays for good, so the garbage collector need not look through it again and again.
        gc.freeze()
        with progress_display() as display:
            options |= {"changes": parse_changes(changes), "on_event": display.show, "reporter": reporter}
            results = api.run(study, out, **options)
    show_results(results)


def main() -> None:
    # Imports make half a million objects that all stay, and by default Python would search them for garbage many times.
    gc.set_threshold(10_000, 30)
    # Python's last sweep for garbage would take a second, for memory that is about to be given back.
    atexit.register(gc.freeze)
    tolerate_any_encoding()
    with explained():
        app(prog_name="fedstudy")
