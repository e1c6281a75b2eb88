"""The commands of the team that runs the hub."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from fedstudy.cli.errors import RUN_FAILED, WRONG_INPUT, printable
from fedstudy.problems import RunError, StudyError, counted
from fedstudy.version import VERSION

if TYPE_CHECKING:
    from fedstudy.transport import HubStatus, Kit

app = typer.Typer(
    help="Set up and run the hub that real hospitals connect to.", no_args_is_help=True, rich_markup_mode=None
)

# This is time enough for every hospital to install a new kit.
_SOON = timedelta(days=30)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The hub's folder.")]
Sites = Annotated[list[str], typer.Option("--site", metavar="NAME...", help="Each hospital, as the study names it.")]


class _SeveralSites(TyperCommand):
    """Reads `--site a b` as `--site a --site b`. Typer has no option that takes any number of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt: list[str] = []
        for word in (part for arg in args for part in (arg.split("=", 1) if arg.startswith("--site=") else [arg])):
            follows_a_site = spelt[-2:-1] == ["--site"] and not word.startswith("-")
            spelt += ["--site", word] if follows_a_site else [word]
        return super().parse_args(ctx, spelt)


@contextmanager
def deployed() -> Iterator[None]:
    """Wraps a command that needs the extra `deploy`. Its errors do not speak of resuming, since it is no run."""
    from fedstudy.transport import require_flare

    try:
        require_flare()
    except StudyError as error:
        typer.echo(error, err=True)
        raise typer.Exit(WRONG_INPUT) from None
    try:
        yield
    except RunError as error:
        typer.echo(error, err=True)
        raise typer.Exit(RUN_FAILED) from None


@app.command(cls=_SeveralSites)
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The name or IPv4 address that hospitals reach.")],
    sites: Sites,
    port: Annotated[int | None, typer.Option(metavar="N", help="The hub's one port.  [default: 8002]")] = None,
) -> None:
    """Make a hub's certificates, and a kit for each hospital."""
    from fedstudy import transport

    with deployed():
        hub = transport.init(folder, host, transport.DEFAULT_PORT if port is None else port, sites)
    typer.echo(f"Made a hub for {hub.host}:{hub.port} in {folder}.")
    _show_kits(folder, [hub.kit(site) for site in hub.sites])
    typer.echo("A kit holds a private key. Give each hospital its own, by a safe route.")
    typer.echo(f"Then run: {_command('start', folder)}")


@app.command(cls=_SeveralSites)
def add(folder: Folder, sites: Sites) -> None:
    """Make a kit for another hospital."""
    from fedstudy import transport

    with deployed():
        for site in sites:
            _show_kits(folder, [transport.add(folder, site)])
    typer.echo("A kit holds a private key. Give it to its hospital by a safe route. The hub needs no restart.")


@app.command()
def renew(folder: Folder) -> None:
    """Make fresh certificates for the hub and for every kit."""
    from fedstudy import transport

    with deployed():
        hub = transport.renew(folder)
    typer.echo(f"Renewed until {min(hub.sites.values()):%Y-%m-%d}. The old certificates work until they expire.")
    _show_kits(folder, [hub.kit(site) for site in hub.sites])
    typer.echo("Each hospital copies its new kit over the old one, and restarts its site.")
    typer.echo(f"Stop the hub if it is running, then run: {_command('start', folder)}")


@app.command()
def start(folder: Folder) -> None:
    """Run the hub in the foreground, until Ctrl-C or SIGTERM."""
    from fedstudy import transport
    from fedstudy.consortium.courier import rounds

    def announce() -> None:
        found = transport.status(folder)
        _warn_of_expiry(folder, found)
        typer.echo(f"The hub is ready at {found.host}:{found.port}. Ctrl-C stops it.")
        typer.echo(f"Hospitals can now start their sites. To see who is online, run: {_command('status', folder)}")

    with deployed(), rounds(folder, lambda text: typer.echo(printable(text))):
        transport.serve_hub(folder, announce)
    typer.echo("The hub has stopped. Sites will wait for it to start again.")


@app.command()
def status(folder: Folder) -> None:
    """Show who is online, and when certificates expire."""
    from rich.cells import cell_len, set_cell_size

    from fedstudy import transport

    with deployed():
        found, name = transport.status(folder), transport.HubName.of(transport.read_hub(folder))
    typer.echo(f"The hub at {found.host}:{found.port} is {'running' if found.running else 'not running'}.")
    typer.echo(f"Runs from here use fedstudy {VERSION}. Approvals name it as {name}.")
    typer.echo(f"Its certificate is valid until {found.expires.date()}, its root until {found.root_expires.date()}.")
    rows = [(site.name, "online" if site.online else "offline", f"{site.expires:%Y-%m-%d}") for site in found.sites]
    rows.insert(0, ("Site", "State", "Newest kit valid until"))
    width = max(cell_len(name) for name, _, _ in rows)
    typer.echo("".join(f"\n{set_cell_size(name, width)}  {state:7}  {until}" for name, state, until in rows) + "\n")
    _warn_of_expiry(folder, found)
    if not found.running:
        typer.echo(f"To start it, run: {_command('start', folder)}")
    elif all(site.online for site in found.sites):
        typer.echo(f"To send them a study, run: {_command('propose', folder)} STUDY")
    else:
        typer.echo("Ask each hospital that is offline to run: fedstudy site start KIT")


def _show_kits(folder: Path, kits: list["Kit"]) -> None:
    for kit in kits:
        typer.echo(f"Kit for {kit.site}: {folder / kit.folder.relative_to(folder.resolve())}")


def _warn_of_expiry(folder: Path, found: "HubStatus") -> None:
    # No certificate outlasts its root, so renewing would not help.
    if when := _soon(found.root_expires):
        remedy = "Make a new hub with `fedstudy hub init`, and hand out its kits."
        typer.echo(f"Warning: the root certificate {when}. {remedy}", err=True)
        return
    ends = [("the hub's certificate", found.expires), *((f"the kit for {s.name}", s.expires) for s in found.sites)]
    if warnings := [f"Warning: {what} {when}." for what, end in ends if (when := _soon(end))]:
        typer.echo("\n".join([*warnings, f"To renew, run: {_command('renew', folder)}"]), err=True)


def _soon(end: datetime) -> str | None:
    left = end - datetime.now(UTC)
    if left < timedelta(0):
        return "has expired"
    return f"expires within {counted(left.days + 1, 'day')}" if left < _SOON else None


def _command(name: str, folder: Path) -> str:
    return f"fedstudy hub {name} {shlex.quote(str(folder))}"
