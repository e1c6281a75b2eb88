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
    from fedstudy.transport import Hub, HubStatus

app = typer.Typer(
    help="Set up and run the hub that real hospitals connect to.", no_args_is_help=True, rich_markup_mode=None
)

# What is online has renewed itself long before. This is time enough for the others to install a new certificate.
_SOON = timedelta(days=30)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The hub's folder.")]
Sites = Annotated[
    list[str] | None,
    typer.Option("--site", metavar="NAME...", help="Make a kit with a private key for each, as the study names it."),
]


class _SeveralSites(TyperCommand):
    """Reads `--site a b` as `--site a --site b`. Typer has no option that takes any number of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt: list[str] = []
        several = "--site", "--request"
        for word in (part for arg in args for part in (arg.split("=", 1) if arg.split("=")[0] in several else [arg])):
            follows_one = len(spelt) > 1 and spelt[-2] in several and not word.startswith("-")
            spelt += [spelt[-2], word] if follows_one else [word]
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
    sites: Sites = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="The hub's one port.  [default: 8002]")] = None,
) -> None:
    """Make a hub and its certificates."""
    from fedstudy import transport

    with deployed():
        hub = transport.init(folder, host, transport.DEFAULT_PORT if port is None else port, sites or [])
    typer.echo(f"Made the hub {transport.HubName.of(hub)} in {folder}.")
    if sites:
        _show_parcels(folder, hub, sites)
        typer.echo("A kit holds a private key. Give each hospital its own, by a safe route.")
    else:
        typer.echo("Ask each hospital for the file that this writes: fedstudy site request KIT --site NAME")
        typer.echo(f"Sign those with: {_command('add', folder)} --request FILE...")
    typer.echo(f"Then run: {_command('start', folder)}")


@app.command(cls=_SeveralSites)
def add(
    folder: Folder,
    requests: Annotated[
        list[Path] | None,
        typer.Option("--request", metavar="FILE...", help="Sign each hospital's file from `fedstudy site request`."),
    ] = None,
    sites: Sites = None,
    yes: Annotated[bool, typer.Option("--yes", help="Sign without asking for confirmation.")] = False,
) -> None:
    """Enrol hospitals: sign their requests, or make kits for them."""
    from fedstudy import transport

    if not (requests or sites):
        raise typer.BadParameter("Give a hospital's request, or --site for a kit.", param_hint="--request")
    with deployed():
        for request in [transport.SiteRequest.read(path) for path in requests or []]:
            from fedstudy.consortium.contacts import enrol

            transport.require_free(transport.read_hub(folder), request.site)
            typer.echo(f'Site "{request.site}" asks to join with the key {request.fingerprint}.')
            if not yes and not typer.confirm("Did its staff read you the same fingerprint?"):
                typer.echo("That request was not signed.")
                raise typer.Exit(1)
            enrol(folder, request)
            _show_parcels(folder, transport.read_hub(folder), [request.site])
        for site in sites or []:
            transport.add(folder, site)
            _show_parcels(folder, transport.read_hub(folder), [site])
    if requests:
        typer.echo("A certificate holds no secret. Its hospital takes it with: fedstudy site install KIT FILE")
        typer.echo(f"They will see this hub as {transport.HubName.of(transport.read_hub(folder))}.")
    if sites:
        typer.echo("A kit holds a private key. Give it to its hospital by a safe route.")
    typer.echo("The hub needs no restart.")


@app.command(cls=_SeveralSites)
def remove(
    folder: Folder, sites: Annotated[list[str], typer.Option("--site", metavar="NAME...", help="Each to shut out.")]
) -> None:
    """Shut a hospital's certificates out at once, and drop its connection."""
    from fedstudy import transport
    from fedstudy.consortium.contacts import remove_site

    with deployed():
        for site in dict.fromkeys([transport.read_hub(folder).named(one) for one in sites]):
            typer.echo(f"Removed {remove_site(folder, site)}. Every certificate that it has had is shut out.")
    typer.echo(f"To enrol it again with a new key, run: {_command('add', folder)} --request FILE")


@app.command(cls=_SeveralSites)
def renew(
    folder: Folder,
    sites: Annotated[
        list[str] | None, typer.Option("--site", metavar="NAME...", help="Only these hospitals.  [default: all]")
    ] = None,
) -> None:
    """Make fresh certificates to send, for sites that have been offline too long or a hub that moves."""
    from fedstudy import transport

    with deployed():
        hub = transport.renew(folder, sites or [])
        typer.echo(f"Renewed until {transport.status(folder).expires:%Y-%m-%d}. The old ones work until they expire.")
    _show_parcels(folder, hub, names := [hub.named(site) for site in sites or hub.sites])
    if set(names) & set(hub.own_keys):
        typer.echo("A hospital takes its certificate with `fedstudy site install KIT FILE`, and restarts its site.")
    if set(names) - set(hub.own_keys):
        typer.echo("A hospital copies its new kit over the old one, and restarts its site.")
    typer.echo("A running hub needs a restart only if it has moved.")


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

    def tell(text: str) -> None:
        typer.echo(printable(text))

    with deployed(), rounds(folder, tell):
        transport.serve_hub(folder, announce, tell)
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
    rows = [("Site", "State", "Valid until", "TLS key")]
    for site in found.sites:
        state = "hung" if site.hung else "online" if site.online else "offline"
        rows.append((site.name, state, f"{site.expires:%Y-%m-%d}", site.fingerprint or "not seen yet"))
    width = max(cell_len(row[0]) for row in rows)
    lines = (f"{set_cell_size(site, width)}  {state:7}  {until:11}  {key}" for site, state, until, key in rows)
    typer.echo("\n".join(["", *lines, ""]))
    _warn_of_expiry(folder, found)
    if not found.running:
        typer.echo(f"To start it, run: {_command('start', folder)}")
    elif not found.sites:
        typer.echo(f"To enrol a hospital, run: {_command('add', folder)} --request FILE")
    elif all(site.online for site in found.sites):
        typer.echo(f"To send them a study, run: {_command('propose', folder)} STUDY")
    else:
        typer.echo("Ask each hospital that is offline to run: fedstudy site start KIT")


def _show_parcels(folder: Path, hub: "Hub", sites: list[str]) -> None:
    for site in sites:
        kind = "Certificate" if site in hub.own_keys else "Kit"
        typer.echo(f"{kind} for {site}: {folder / hub.parcel(site).relative_to(hub.folder)}")


def _warn_of_expiry(folder: Path, found: "HubStatus") -> None:
    # No certificate outlasts its root, so renewing would not help.
    if when := _soon(found.root_expires):
        remedy = "Make a new hub with `fedstudy hub init`, and enrol its sites again."
        typer.echo(f"Warning: the root certificate {when}. {remedy}", err=True)
        return
    ends = [
        ("the hub's certificate", found.expires),
        *((f"the certificate of {s.name}", s.expires) for s in found.sites),
    ]
    if warnings := [f"Warning: {what} {when}." for what, end in ends if (when := _soon(end))]:
        typer.echo("\n".join([*warnings, f"To renew, run: {_command('renew', folder)}"]), err=True)


def _soon(end: datetime) -> str | None:
    left = end - datetime.now(UTC)
    if left < timedelta(0):
        return "has expired"
    return f"expires within {counted(left.days + 1, 'day')}" if left < _SOON else None


def _command(name: str, folder: Path) -> str:
    return f"fedstudy hub {name} {shlex.quote(str(folder))}"
