"""A site's way out through a proxy. The proxies here are scripts on loopback, which connect to nothing."""

import base64
import socket
import threading
import traceback
from contextlib import contextmanager

import pytest
from transport.processes import free_port

from fedstudy import transport
from fedstudy.problems import StudyError
from fedstudy.transport.proxy import NoWayError, Proxy, dial, proxy_for

HUB, PASSWORD = "hub.fedstudy.test", "s3cret/#?@word"


@contextmanager
def scripted(answer):
    """Yields a proxy's port, and the list that the one request which it takes is put in."""

    def serve():
        with listener.accept()[0] as visitor:
            asked.append(visitor.recv(4096).decode())
            visitor.sendall(answer.encode())
            visitor.sendall(visitor.recv(4096).upper())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asked = []
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1], asked


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("http://proxy.test:3128", ("proxy.test", 3128, b"")),
        (" HTTP://Proxy.test:3128/ ", ("proxy.test", 3128, b"")),
        ("proxy.test:8080", ("proxy.test", 8080, b"")),
        ("http://[::1]", ("::1", 80, b"")),
        (f"http://ward\\anna:{PASSWORD}@proxy.test:1", ("proxy.test", 1, f"ward\\anna:{PASSWORD}".encode())),
        ("http://anna:100%25%40ü@proxy.test:1", ("proxy.test", 1, "anna:100%@ü".encode())),
    ],
)
@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
def test_a_proxy_is_read_as_people_write_it(monkeypatch, variable, written, expected):
    monkeypatch.setenv(variable, written)
    assert (found := proxy_for(HUB, 8002)) == Proxy(*expected)
    assert "anna" not in f"{found} {found!r}"


@pytest.mark.parametrize(
    ("exempt", "host", "direct"),
    [
        *((entry, HUB, True) for entry in ("*", HUB, ".fedstudy.test", "*.FEDSTUDY.test", f"a, {HUB}:8002")),
        *((entry, HUB, False) for entry in ("", "study.test", f"{HUB}:443", "10.0.0.0/8", ",", ".")),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.1.2.30,2.3.0.0/16", "10.1.2.3", False),
        ("", "localhost", True),
        ("", "127.0.0.1", True),
    ],
)
def test_no_proxy_and_loopback_go_direct(monkeypatch, exempt, host, direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", exempt)
    assert (proxy_for(host, 8002) is None) == direct


@pytest.mark.parametrize(
    "written", ["socks5://anna:{}@p:1", "https://anna:{}@p", "http://anna:{}@", "anna:{}@p:x", "a:{}"]
)
def test_a_mistaken_setting_is_explained_and_never_quoted(monkeypatch, written):
    monkeypatch.setenv("HTTPS_PROXY", written.format("s3cret"))
    with pytest.raises(StudyError, match=r"HTTPS_PROXY: .* Write it like") as raised:
        proxy_for(HUB, 8002)
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_the_proxy_is_given_the_hubs_name_and_the_login_and_then_only_carries_bytes():
    with scripted("HTTP/1.0 200 Connection established\r\nVia: it\r\n\r\n") as (port, asked):
        with dial(HUB, 8002, Proxy("127.0.0.1", port, b"Aladdin:open sesame")) as line:
            line.sendall(b"hello")
            assert line.recv(9) == b"HELLO"
        # The login and its encoding are the example of RFC 7617.
        login = "Proxy-Authorization: Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="
        assert asked == [f"CONNECT {HUB}:8002 HTTP/1.1\r\nHost: {HUB}:8002\r\n{login}\r\n\r\n"]


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return transport.init(tmp_path_factory.mktemp("hub"), HUB, 8002, ["north"]).kit("north").folder


@pytest.mark.parametrize(
    ("login", "answer", "message"),
    [
        ("", "HTTP/1.1 407 No", "wants a user name and password"),
        (f"anna:{PASSWORD}@", f"HTTP/1.1 407 {PASSWORD}", "does not accept the user name and password"),
        (f"anna:{PASSWORD}@", "HTTP/1.1 407 No\r\nProxy-Authenticate: NTLM", "such as NTLM or Kerberos"),
        (f"anna:{PASSWORD}@", "HTTP/1.1 403 No", f"forbids a connection to {HUB}:8002 .* only port 443"),
        (f"anna:{PASSWORD}@", f"SSH-2.0 {PASSWORD}", "is not an HTTP proxy"),
    ],
)
def test_a_proxy_that_refuses_stops_the_site_with_its_own_message(kit, monkeypatch, login, answer, message):
    with scripted(f"{answer}\r\n\r\n") as (port, _):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{login}127.0.0.1:{port}")
        with pytest.raises(StudyError, match=message) as raised:
            transport.serve_site(kit, lambda request, cancelled: request)
    shown = "".join(traceback.format_exception(raised.value))
    assert PASSWORD not in shown and base64.b64encode(f"anna:{PASSWORD}".encode()).decode() not in shown


def test_a_proxy_that_is_down_is_told_from_a_hub_that_is_and_both_are_waited_for():
    with pytest.raises(NoWayError, match=r"The proxy at 127.0.0.1:\d+ does not answer") as down:
        dial(HUB, 8002, Proxy("127.0.0.1", free_port(), b""))
    with (
        scripted("HTTP/1.1 503 No\r\n\r\n") as (port, _),
        pytest.raises(NoWayError, match="cannot reach the hub") as far,
    ):
        dial(HUB, 8002, Proxy("127.0.0.1", port, b""))
    assert down.value.remedy == far.value.remedy == ""
