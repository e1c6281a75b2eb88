"""Opens a site's connection to its hub, through the hospital's proxy if the environment names one.

The proxy only passes bytes on, so TLS runs from end to end. Its password stays in this module.
"""

import ipaddress
import socket
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies_environment

from fedstudy.problems import Problem, StudyError

_VARIABLE = "HTTPS_PROXY"
_FORM = "Write it like http://proxy.example.org:3128, or http://USER:PASSWORD@proxy.example.org:3128."
_PATIENCE = 10.0  # seconds


class NoWayError(ConnectionError):
    """The hub cannot be reached now. `remedy` is given if, at a first attempt, waiting is unlikely to help."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    login: bytes = field(repr=False)  # USER:PASSWORD, or nothing

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def proxy_for(host: str, port: int) -> Proxy | None:
    """Returns the proxy that the environment names for this hub. No error quotes the setting."""
    settings = getproxies_environment()
    exempt = ["localhost", "127.0.0.0/8", *settings.get("no", "").replace(",", " ").split()]
    if not (written := settings.get("https", "").strip()) or any(_covers(one, host, port) for one in exempt):
        return None
    # The login is cut off first, since people type / # ? and @ in a password without escaping them.
    scheme, _, rest = written.partition("://") if "://" in written else ("http", "", written)
    login, _, address = rest.rpartition("@")
    if scheme.lower() != "http":
        raise StudyError(Problem(_VARIABLE, "A site can use only a proxy whose address starts with http://.", _FORM))
    with suppress(ValueError):
        if (parts := urlsplit(f"//{address}")).hostname and parts.hostname.encode("idna"):
            return Proxy(parts.hostname, parts.port or 80, unquote_to_bytes(login.encode(errors="surrogateescape")))
    raise StudyError(Problem(_VARIABLE, "This is not the address of a proxy.", _FORM))


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of NO_PROXY is the host, a domain above it or a network around it."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    domain = entry.lower().removesuffix(f":{port}").lstrip("*.")
    return entry == "*" or f".{host.lower()}".endswith(f".{domain}")


def dial(host: str, port: int, proxy: Proxy | None) -> socket.socket:
    """Returns a plain connection to the hub. With a proxy, only the proxy looks up the hub's name."""
    whom, first = (f"The proxy at {proxy}", (proxy.host, proxy.port)) if proxy else ("", (host, port))
    try:
        end = socket.create_connection(first, timeout=_PATIENCE)
    except OSError as error:
        if isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN:
            if proxy:
                raise NoWayError(f"This machine knows no proxy named {proxy.host}.", f"Check {_VARIABLE}.") from None
            remedy = f"Check its DNS, and the name with the hub's team. If the way out is a proxy, set {_VARIABLE}."
            raise NoWayError("This machine knows no host of that name.", remedy) from None
        raise NoWayError(f"{whom or f'The hub at {host}:{port}'} does not answer.") from None
    try:
        if proxy:
            _tunnel(end, f"{host}:{port}", proxy)
    except BaseException:
        end.close()
        raise
    return end


def _tunnel(end: socket.socket, hub: str, proxy: Proxy) -> None:
    lines = [f"CONNECT {hub} HTTP/1.1", f"Host: {hub}"]
    if proxy.login:
        lines.append(f"Proxy-Authorization: Basic {b64encode(proxy.login).decode()}")
    try:
        end.sendall("\r\n".join([*lines, "", ""]).encode())
        with HTTPResponse(end, method="CONNECT") as answer:
            answer.begin()
    except OSError:
        raise NoWayError(f"The proxy at {proxy} does not answer a request for the hub.") from None
    except HTTPException:
        raise NoWayError(f"What answers at {proxy} is not an HTTP proxy.", f"Check {_VARIABLE}.") from None
    # Only the status is repeated, since a proxy's own words can quote the request.
    if (status := answer.status) in (401, 407):
        # This is never tried again, because repeated wrong passwords lock an account.
        raise StudyError(Problem(_VARIABLE, *_login_fault(proxy, answer)))
    if 300 <= status < 500 and status not in (408, 429):
        remedy = f"Ask its staff to allow CONNECT to {hub}. Many proxies allow only port 443."
        raise NoWayError(f"The proxy at {proxy} forbids a connection to {hub} (status {status}).", remedy)
    if not 200 <= status < 300:
        raise NoWayError(f"The proxy at {proxy} cannot reach the hub at {hub} (status {status}).")


def _login_fault(proxy: Proxy, answer: HTTPResponse) -> tuple[str, str]:
    ways, whom = answer.getheader("Proxy-Authenticate", "basic").lower(), f"The proxy at {proxy}"
    if "basic" not in ways:
        remedy = "Ask its staff to allow Basic authentication, or to let this machine reach the hub without a login."
        return f"{whom} wants a kind of login that a site cannot give, such as NTLM or Kerberos.", remedy
    if proxy.login:
        remedy = "Check them. Write a % in either as %25."
        return f"{whom} does not accept the user name and password (status {answer.status}).", remedy
    return f"{whom} wants a user name and password (status {answer.status}).", _FORM
