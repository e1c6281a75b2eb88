"""`fedstudy hub propose`, `studies`, `retract`, `runs` and `cancel`: the coordinator's part in a consortium."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedstudy.cli.errors import printable
from fedstudy.cli.hub_commands import Folder, deployed
from fedstudy.cli.options import Changes, StudyFile
from fedstudy.problems import Problem, StudyError, listing

if TYPE_CHECKING:
    from fedstudy.consortium.proposals import Offer
    from fedstudy.transport import Hub

app = typer.Typer(rich_markup_mode=None)


def _say(text: str) -> None:
    typer.echo(printable(text))


@app.command()
def propose(
    folder: Folder,
    study: StudyFile,
    changes: Changes = None,
    note: Annotated[str, typer.Option(metavar="TEXT", show_default=False, help="A few words for the hospitals.")] = "",
) -> None:
    """Send a study to its hospitals' inboxes, in place of any earlier version."""
    from fedstudy.consortium import courier, proposals
    from fedstudy.study.loading.document import parse_changes
    from fedstudy.study.loading.load import load_study
    from fedstudy.transport import read_hub

    with deployed():
        hub, loaded = read_hub(folder), load_study(study, parse_changes(changes or []))
        courier.visit(hub, loaded.sites)  # for the keys of sites that have only just come online
        _show(hub, [offer := proposals.propose(hub, loaded, note)])
    if unknown := [site for site in offer.sites if site not in offer.keys]:
        _say(f"It names no key for {listing(unknown)}, never yet online. Propose it again later to add that.")
    run = shlex.join(["fedstudy", "run", str(offer.file(hub)), "--hub", str(folder), "--await-approvals"])
    _say(f"To run it once all have approved: {run}")


@app.command()
def studies(folder: Folder) -> None:
    """List the open proposals, and how each hospital stands on them."""
    from fedstudy.consortium.proposals import offers
    from fedstudy.transport import read_hub

    with deployed():
        hub = read_hub(folder)
        _show(hub, [one for one in offers(hub) if one.is_open])


def _show(hub: "Hub", offers: list["Offer"]) -> None:
    from fedstudy.codes import code
    from fedstudy.consortium.courier import site_states, visit
    from fedstudy.version import VERSION

    visit(hub)
    if not offers:
        _say("No proposal is open.")
    for offer in offers:
        _say(f'"{offer.title}", version {offer.version}, hash {offer.study[:16]}')
        for site in site_states(hub, offer.sites):
            if code(site.name) not in map(code, hub.sites):
                _say(f"  {site.name}: removed from this hub")
                continue
            other = f", on fedstudy {site.contact.version}" * (site.contact.version not in (None, VERSION))
            _say(f"  {site.name} ({'online' if site.online else 'offline'}{other}): {site.contact.on(offer.study)}")


@app.command()
def retract(folder: Folder, study: Annotated[str, typer.Argument(metavar="STUDY", help="Its name or hash.")]) -> None:
    """Take a proposal out of the hospitals' inboxes."""
    from fedstudy.consortium import courier, proposals
    from fedstudy.transport import read_hub

    with deployed():
        offer = proposals.retract(hub := read_hub(folder), study)
        courier.visit(hub)
    _say(f'Retracted "{offer.title}", version {offer.version}. Only a site can end its approval.')


@app.command()
def runs(folder: Folder) -> None:
    """List the runs, with those that wait."""
    from fedstudy.consortium.jobs import jobs
    from fedstudy.transport import read_hub

    found = jobs(read_hub(folder).folder)
    for job in found:
        share = f", {job.done:.0%}" * (job.state == "running")
        owed = f" The results have not reached {listing(job.owed)}." * (job.state == "complete" and bool(job.owed))
        began = f"{job.started.astimezone():%Y-%m-%d %H:%M}"
        _say(f'{began}  "{job.title}" into {job.out}: {job.state}{share}. {job.detail}{owed}'.rstrip())
    if not found:
        _say("This hub has had no run.")


@app.command()
def cancel(
    folder: Folder, out: Annotated[Path, typer.Argument(metavar="RESULTS", help="The run's results folder.")]
) -> None:
    """Stop a run that is waiting or under way. It can be resumed."""
    from fedstudy.consortium import jobs
    from fedstudy.transport import read_hub

    home = read_hub(folder).folder
    if not ((job := jobs.job_of(home, out)) and job.is_live):
        raise StudyError(Problem(str(out), "No run into this folder is under way.", "See `fedstudy hub runs`."))
    jobs.cancel(home, job)
    _say(f'"{job.title}" will stop within a round.')
