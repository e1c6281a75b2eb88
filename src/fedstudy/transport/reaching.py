"""Finds out whether a site can reach its hub, and why not. FLARE would retry for ever without saying."""

import ssl
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse

from fedstudy.problems import Problem, StudyError
from fedstudy.transport.enrolment.site_keys import NEW_CERTIFICATE, site_credentials
from fedstudy.transport.folders import Kit
from fedstudy.transport.proxy import NoWayError, Proxy, dial

# OpenSSL's reasons for rejecting a certificate.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAME, _WRONG_ADDRESS = 9, 10, 62, 64


def knock(kit: Kit, proxy: Proxy | None) -> None:
    """Tries the TLS handshake that FLARE will make. Raises NoWayError, or StudyError if waiting would not help."""
    context, hub = site_credentials(kit), f"{kit.host}:{kit.port}"
    with dial(kit.host, kit.port, proxy) as plain:
        try:
            with context.wrap_socket(plain, server_hostname=kit.host) as end, HTTPResponse(end) as answer:
                end.sendall(f"GET /f3 HTTP/1.1\r\nHost: {hub}\r\nConnection: close\r\n\r\n".encode())
                answer.begin()
            if answer.status != HTTPStatus.GONE:
                return
            cause = f"The hub's team has removed site {kit.site}, so this kit's certificate is shut out."
            remedy = "To join again, send them a new request from `fedstudy site request`."
        except ssl.SSLCertVerificationError as error:
            cause, remedy = _explain(error.verify_code)
        except (OSError, HTTPException) as error:
            cut = isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
            if cut or not isinstance(error, ssl.SSLError):
                raise NoWayError(f"The hub at {hub} does not answer.") from None
            cause, remedy = "What answers here is not a hub.", "Check the port with the hub's team, and any firewall."
    raise StudyError(Problem(hub, cause, remedy))


def _explain(reason: int) -> tuple[str, str]:
    if reason == _EXPIRED:
        return "The hub's certificate has expired.", "Ask its team to run `fedstudy hub renew`."
    if reason == _NOT_YET_VALID:
        return "The hub's certificate is not valid yet.", "Check this machine's clock."
    if reason in (_WRONG_NAME, _WRONG_ADDRESS):
        return "The hub's certificate is for another host name.", NEW_CERTIFICATE
    remedy = f"Exempt the hub from TLS inspection. If the hub is new: {NEW_CERTIFICATE}"
    return "This kit is from another hub, or a firewall is intercepting TLS.", remedy
