"""`fedstudy hub console` and `fedstudy site console`."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedstudy.cli.errors import printable
from fedstudy.cli.site_commands import KitFolder
from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    from fedstudy.console.web import Side

at_hub, at_site = typer.Typer(rich_markup_mode=None), typer.Typer(rich_markup_mode=None)

Host = Annotated[str, typer.Option(metavar="NAME", help="Where it listens. Any but this machine's own needs TLS.")]
Port = Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="Its port. With 0, it takes a free one.")]
Certificate = Annotated[Path | None, typer.Option(metavar="FILE", help="A TLS certificate for --host, as PEM.")]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's private key.")]


@at_hub.command("console")
def hub_console(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="A hub's folder, or any other.")] = Path(),
    host: Host = "127.0.0.1",
    port: Port = 0,
    certificate: Certificate = None,
    key: Key = None,
) -> None:
    """Draft, simulate, propose and run studies in a web browser."""
    _require_libraries()
    from fedstudy.console.hub.hub_pages import hub_side

    _serve(hub_side(folder), host, port, certificate, key)


@at_site.command("console")
def site_console(
    kit: KitFolder,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder whose tables it offers. [default: KIT/data]")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 0,
    certificate: Certificate = None,
    key: Key = None,
) -> None:
    """Read and answer proposals, and see what left, in a web browser."""
    _require_libraries()
    from fedstudy.console.site.site_pages import site_side

    _serve(site_side(kit, data), host, port, certificate, key)


def _require_libraries() -> None:
    if not all(map(find_spec, ("starlette", "uvicorn", "python_multipart"))):
        remedy = 'Run `pip install ".[console]"` in a checkout of fedstudy.'
        raise StudyError(Problem("console", "Its libraries are not installed.", remedy))


def _serve(side: "Side", host: str, port: int, certificate: Path | None, key: Path | None) -> None:
    from fedstudy.console.listener import Listener

    listener = Listener(side, host, port, certificate, key)
    typer.echo(printable(f"The console of {side.name} is ready. Open this link in a browser:"))
    typer.echo(f"\n  {listener.link}\n")
    typer.echo("Whoever has the link can act as you, until Ctrl-C stops the console.")
    listener.serve()
