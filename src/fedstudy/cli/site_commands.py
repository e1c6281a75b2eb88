"""`fedstudy site`: the commands of a hospital's own staff."""

import shlex
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from fedstudy.cli.errors import printable
from fedstudy.cli.hub_commands import deployed
from fedstudy.cli.options import Changes, Device, Jobs
from fedstudy.problems import Problem, StudyError

app = typer.Typer(help="Take part in studies as a hospital.", no_args_is_help=True, rich_markup_mode=None)

KitFolder = Annotated[Path, typer.Argument(metavar="KIT", help="The site's folder.")]
By = Annotated[
    str, typer.Option(metavar="NAME", show_default=False, help="The name of who decides, to log beside your login.")
]


def _say(text: str, err: bool = False) -> None:
    typer.echo(printable(text), err=err)


def _news(text: str) -> None:
    _say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {text}", err=True)


def _show(sections: dict[str, list[str]]) -> None:
    for heading, points in sections.items():
        typer.echo(f"\n{heading}")
        for point in points:
            _say(f"  - {point}")


@app.command()
def request(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="A new or empty folder, or the site's present one.")],
    site: Annotated[str | None, typer.Option(metavar="NAME", help="This hospital, as the study names it.")] = None,
) -> None:
    """Make this site's own key, and a request to send to the hub's team."""
    from fedstudy import transport
    from fedstudy.hospital.peers import own_fingerprint

    with deployed():
        path, made = transport.request(kit, site, own_fingerprint)
    _say(f"Send this file to the hub's team. It holds no secret: {path}")
    _say(f"Read them its fingerprint by phone: {made.fingerprint}")
    _say(f"Take the file that they send back with: fedstudy site install {shlex.quote(str(kit))} FILE")


@app.command()
def install(
    kit: KitFolder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The certificate that the hub's team sent.")],
    yes: Annotated[bool, typer.Option("--yes", help="Install without asking for confirmation.")] = False,
) -> None:
    """Install the certificate for this site's own key."""
    from fedstudy import transport

    with deployed():
        paper = transport.SiteCertificate.read(file)
        transport.key_for(kit, paper)
        _say(f'This lets site "{paper.site}" connect to the hub {paper.hub}.')
        if not yes and not typer.confirm("Did the hub's team read you the same root certificate?"):
            typer.echo("Nothing was installed.")
            raise typer.Exit(1)
        transport.install(kit, paper)
    _say(f"Installed. Start the site, or restart it: fedstudy site start {shlex.quote(str(kit))}")


@app.command()
def inbox(
    kit: KitFolder,
    study: Annotated[str | None, typer.Argument(metavar="[STUDY]", help="The name or hash of one to read.")] = None,
) -> None:
    """List the studies that the hub proposes, or read one."""
    from fedstudy.hospital.post import inbox
    from fedstudy.hospital.post.reading import outline
    from fedstudy.transport import read_kit

    own = read_kit(kit)
    if study is not None:
        _show(outline(own.folder, own.site, proposal := inbox.proposal_named(own.folder, study)))
        typer.echo()
        _say(f"Its file, which `fedstudy harmonise` takes too, is {proposal.file(own.folder)}")
        _say("Answer with `fedstudy site approve`, which first shows what would leave, or `fedstudy site decline`.")
        return
    found = [one for one in inbox.proposals(own.folder) if one.is_open]
    for one in found:
        state = inbox.standing(own.folder, one.study).state
        _say(f'{one.received.astimezone():%Y-%m-%d}  {one.study[:16]}  "{one.title}": {state}')
    _say("To read one, add its name." if found else "The inbox is empty. Proposals arrive while the site is running.")


@app.command()
def decline(
    kit: KitFolder,
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A proposal's name or hash.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="This is sent to the hub, so name no patient.")],
    by: By = "",
) -> None:
    """Say no to a proposal, and why."""
    from fedstudy.hospital.post import inbox
    from fedstudy.transport import read_kit

    folder = read_kit(kit).folder
    inbox.decline(folder, proposal := inbox.proposal_named(folder, study), reason, by)
    _say(f'Declined "{proposal.title}". The hub is told why while the site is running.')


@app.command()
def results(kit: KitFolder) -> None:
    """List the results that have come back."""
    from fedstudy.hospital.post.returns import OWN_PAGE, returned
    from fedstudy.results.run_record import REPORT
    from fedstudy.transport import read_kit

    found = returned(read_kit(kit).folder)
    for one in found:
        _say(f'"{one.title}", run {one.run}, received on {one.received:%Y-%m-%d}')
        _say(f"  This hospital's page: {one.folder / OWN_PAGE}")
        _say(f"  The report: {one.folder / REPORT}")
        for model in one.models:
            _say(f"  A model for `fedstudy predict`: {model}")
    if not found:
        _say("No results have come back yet.")


@app.command()
def approve(
    kit: KitFolder,
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A proposal's name or hash, or a study file.")],
    source: Annotated[Path, typer.Option(metavar="FILE", help="Your source file, which says where your data is.")],
    changes: Changes = None,
    expires: Annotated[
        datetime | None,
        typer.Option(metavar="DATE", formats=["%Y-%m-%d"], help="The approval's last day, such as 2030-12-31."),
    ] = None,
    predictions: Annotated[
        bool, typer.Option("--predictions", help="Write your patients' test predictions in the kit. They stay here.")
    ] = False,
    by: By = "",
    yes: Annotated[bool, typer.Option("--yes", help="Approve without asking for confirmation.")] = False,
) -> None:
    """Check your data, see what a study reads and releases, and consent to it."""
    from fedstudy.hospital.consent.approval_text import disclosure
    from fedstudy.hospital.consent.review import review
    from fedstudy.hospital.policy import offer_policy
    from fedstudy.hospital.post.inbox import earlier, proposal_named
    from fedstudy.transport import read_kit

    own = read_kit(kit)
    offer_policy(own.folder)
    given = Path(study) if Path(study).is_file() or study.endswith(".toml") else proposal_named(own.folder, study)
    if yes and not isinstance(given, Path) and not given.study.startswith(study) and earlier(own.folder, given):
        cause = "The hub has revised this study, so its name may no longer mean the version that you read."
        raise StudyError(Problem(study, cause, "Give the hash that `fedstudy site inbox` shows, or leave out --yes."))
    found = review(own.folder, own.site, given, changes or [], source, expires.date() if expires else None, predictions)
    _show(disclosure(found))
    typer.echo()
    if not yes and not typer.confirm("Approve this study?"):
        typer.echo("Nothing was approved.")
        raise typer.Exit(1)
    found.draft.give(own.folder, by)
    _say(f'"{found.study.name}" is {found.draft.approval.state}.')
    _say(f"Unless the site is running already, start it: fedstudy site start {shlex.quote(str(kit))}")


@app.command()
def withdraw(
    kit: KitFolder,
    study: Annotated[str, typer.Argument(metavar="STUDY", help="The study's file, name or hash.")],
    changes: Annotated[list[str] | None, typer.Option("--set", hidden=True)] = None,
    by: By = "",
) -> None:
    """End consent to every version of a study, also one that is under way."""
    from fedstudy.hospital.consent import approval
    from fedstudy.transport import read_kit

    for one in approval.withdraw(read_kit(kit).folder, study, changes or [], by):
        _say(f'Withdrawn: "{one.title}", hash {one.study[:16]}. Nothing more leaves for it.')


@app.command()
def studies(kit: KitFolder) -> None:
    """List the approvals, and say which still hold."""
    from fedstudy.hospital.consent import approval_status
    from fedstudy.transport import read_kit

    for line in approval_status.studies(read_kit(kit).folder):
        _say(line)


@app.command()
def start(kit: KitFolder, device: Device = "auto", jobs: Jobs = None) -> None:
    """Connect to the hub and answer approved studies, until Ctrl-C."""
    from fedstudy.cores import using_jobs
    from fedstudy.hospital.service import serve
    from fedstudy.models.imaging.device import using_device

    with deployed(), using_device(device, _news), using_jobs(jobs):
        serve(kit, _news)


@app.command()
def log(
    kit: KitFolder,
    runs: Annotated[bool, typer.Option("--runs", help="List the runs that this site took part in.")] = False,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Say in plain words what left in one run.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Check that the log is whole and unchanged.")] = False,
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also check the log against a run's results folder.")
    ] = None,
) -> None:
    """Show what was asked, released and refused."""
    from fedstudy.hospital.log.logbook import logbook, verification
    from fedstudy.hospital.log.runs import account, listed_runs
    from fedstudy.transport import read_kit

    own = read_kit(kit)
    lines = [verification(own.folder, own.site, results)] if verify or results else []
    if runs:
        lines += listed_runs(own.folder)
    if run is not None:
        lines += account(own.folder, run)
    for line in lines or logbook(own.folder):
        _say(line)


@app.command()
def peers(
    kit: KitFolder,
    forget: Annotated[
        str | None, typer.Option(metavar="SITE", help="Forget that site's key, and accept its next.")
    ] = None,
) -> None:
    """Show the keys for secure sums, to compare by phone."""
    from fedstudy.hospital import peers
    from fedstudy.hospital.log import audit
    from fedstudy.transport import read_kit

    own = read_kit(kit)
    if forget:
        peers.forget(own.folder, forget)
        audit.append(own.folder, audit.Entry(event="unpinned", note=forget))
    _say(f"{peers.own_fingerprint(own.folder)}  {own.site} (this site)")
    for name, key in peers.pinned(own.folder).items():
        _say(f"{peers.fingerprint(key)}  {name}")
