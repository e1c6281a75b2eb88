"""Lets only the person who has the console's link reach its pages, and only from those pages."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedstudy.console.rendering import STATIC, render

_COOKIE = "fedstudy"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    # With no-referrer, a browser would also hide the Origin of the console's own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Keys:
    """The secrets of one start of a console."""

    token: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    session: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    # A browser sends a host's cookies to all its ports. Tied to a path that no other server knows, this one stays here.
    base: str = field(default_factory=lambda: f"/{secrets.token_urlsafe(12)}")


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


class Gate:
    def __init__(self, app: ASGIApp, keys: Keys, hosts: Collection[str]) -> None:
        self._app, self._keys, self._hosts = app, keys, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._answer(Request(scope)) or self._app)(scope, receive, guarded)

    def _answer(self, request: Request) -> Response | None:
        """Returns the answer to a request that may not reach a page."""
        host, path, scheme = request.headers.get("host", "").lower(), request.scope["path"], request.scope["scheme"]
        # Any port will do, since a tunnel may have another.
        name, _, port = host.rpartition(":")
        if (name if port.isdecimal() else host) not in self._hosts:
            return PlainTextResponse("The console does not answer to this name. Use the link that it printed.", 400)
        if request.method not in ("GET", "HEAD") and request.headers.get("origin") != f"{scheme}://{host}":
            return PlainTextResponse("This did not come from the console's own pages, so nothing was changed.", 403)
        if path in STATIC:
            return Response(STATIC[path].content, media_type=STATIC[path].kind)
        if path == "/login" and _same(request.query_params.get("token", ""), self._keys.token):
            # After a redirect, a browser would withhold the cookie if the link was on another site's page.
            entry = HTMLResponse(render("entering.html", base=self._keys.base), 200, {"Referrer-Policy": "no-referrer"})
            entry.set_cookie(
                _COOKIE,
                self._keys.session,
                path=self._keys.base,
                secure=scheme == "https",
                httponly=True,
                samesite="strict",
            )
            return entry
        if not _same(request.cookies.get(_COOKIE, ""), self._keys.session):
            return HTMLResponse(render("locked.html"), 403, {"Referrer-Policy": "no-referrer"})
        return None
