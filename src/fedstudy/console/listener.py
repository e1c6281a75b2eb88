"""Puts a console on a port."""

import ipaddress
import socket
import ssl
from contextlib import suppress
from pathlib import Path

import uvicorn

from fedstudy.console.gate import Gate, Keys
from fedstudy.console.web import Side, application
from fedstudy.problems import Problem, StudyError

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


class Listener:
    """Listens at once, and answers while `serve` runs."""

    def __init__(
        self,
        side: Side,
        host: str = "127.0.0.1",
        port: int = 0,
        certificate: Path | None = None,
        key: Path | None = None,
    ) -> None:
        host, keys = host.lower().strip("[]"), Keys()
        name, local = f"[{host}]" if ":" in host else host, _is_loopback(host)
        if not (local or certificate):
            cause = "Other machines could read the link and the pages on their way, so plain HTTP is refused."
            raise StudyError(Problem("--host", cause, "Add --certificate and --key, or use an SSH tunnel."))
        config = uvicorn.Config(
            Gate(application(side, keys.base), keys, {name, *(_LOOPBACK if local else ())}),
            ssl_certfile=certificate,
            ssl_keyfile=key,
            access_log=False,  # it would hold the token
            log_level="error",
            proxy_headers=False,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError, AssertionError):
            cause = "This and --key are not a certificate and its private key."
            raise StudyError(Problem("--certificate", cause, "Give both, as PEM files that you may read.")) from None
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            cause = f"The console cannot listen here: {error.strerror}."
            raise StudyError(Problem(f"{name}:{port}", cause, "Choose another --port or --host.")) from None
        # Each answer would otherwise wait 40 ms between its head and its body.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server, scheme = uvicorn.Server(config), "https" if certificate else "http"
        self.link = f"{scheme}://{name}:{self._socket.getsockname()[1]}/login?token={keys.token}"

    def serve(self) -> None:
        """Answers until Ctrl-C, SIGTERM or `stop`."""
        with self._socket, suppress(KeyboardInterrupt):
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host or "0.0.0.0")
    except ValueError:
        return host == "localhost"
    if address.is_unspecified:
        cause = "The console answers to one name only, so that no other site can pose as it."
        raise StudyError(Problem("--host", cause, "Give the name by which browsers reach this machine."))
    return address.is_loopback
