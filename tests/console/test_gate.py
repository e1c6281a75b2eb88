"""Who can reach a console, and from where."""

import http.client
import sys
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import pytest
import requests
from console.visiting import Visitor, serving
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedstudy.cli.main import app
from fedstudy.console.hub.hub_pages import hub_side
from fedstudy.console.listener import Listener
from fedstudy.console.site.site_pages import site_side
from fedstudy.console.web import LARGEST_FORM, LARGEST_UPLOAD
from fedstudy.problems import StudyError
from fedstudy.transport import Kit

STUDY = {"study": ("study.toml", "name = 'A'")}


@pytest.fixture(scope="module", params=["hub", "site"])
def console(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    Kit(folder=folder, host="localhost", port=8002, site="north").save()
    with serving(side := {"hub": hub_side, "site": site_side}[request.param](folder)) as link:
        yield side, Visitor(link)


def stranger():
    """Has no cookie."""
    session = requests.Session()
    session.trust_env = False
    return session


def test_every_page_needs_the_cookie_and_every_change_the_consoles_own_origin(console):
    side, visitor = console
    assert len(side.pages) > 15 and {page.method for page in side.pages} == {"GET", "POST"}
    port = urlsplit(visitor.origin).port
    for page in side.pages:
        address = visitor.home + page.path[1:]
        for cookies in ({}, {"fedstudy": "wröng"}, {"fedstudy": visitor.link.partition("=")[2]}):
            answer = stranger().request(page.method, address, headers={"Origin": visitor.origin}, cookies=cookies)
            assert answer.status_code == 403 and "Sign in" in answer.text
        for origin in (None, "null", f"http://127.0.0.1:{port + 1}", "http://example.org") * (page.method == "POST"):
            answer = visitor.session.post(address, headers={"Origin": origin})
            assert answer.status_code == 403 and "nothing was changed" in answer.text


def test_the_link_is_exchanged_for_a_cookie_that_no_other_port_is_sent(console, capfd):
    _, visitor = console
    token, base = visitor.link.partition("=")[2], urlsplit(visitor.home).path.rstrip("/")
    cookie, *flags = visitor.entry.headers["set-cookie"].split("; ")
    assert set(flags) == {"HttpOnly", f"Path={base}", "SameSite=strict"} and token not in cookie
    assert urlsplit(visitor.link).hostname == "127.0.0.1" and len(token) > 40 and len(base) > 16
    assert visitor.entry.headers["referrer-policy"] == "no-referrer" and token not in visitor.entry.text
    for address in (visitor.link[:-1], visitor.link + "é", f"{visitor.origin}/login", visitor.origin):
        answer = stranger().get(address)
        assert answer.status_code == 403 and not answer.cookies and base not in answer.text
    Visitor(visitor.link)
    assert token not in "".join(capfd.readouterr())


def test_another_name_for_this_machine_is_refused(console):
    _, visitor = console
    for host, status in (("example.org", 400), ("127.0.0.1.example.org:80", 400), ("", 400), ("localhost:9000", 200)):
        assert stranger().get(visitor.link, headers={"Host": host}).status_code == status


def test_every_answer_forbids_frames_and_foreign_or_inline_script(console):
    _, visitor = console
    for path in ("", "nothing", "/static/console.js", "/"):
        headers = visitor.get(path).answer.headers
        policy = headers["content-security-policy"]
        assert all(part in policy for part in ("default-src 'none'", "script-src 'self';", "frame-ancestors 'none'"))
        assert "unsafe" not in policy and headers["cache-control"] == "no-store"
        assert headers["x-content-type-options"] == "nosniff"


def test_a_request_past_its_limit_is_refused_before_it_is_read(console):
    side, visitor = console
    assert {page.largest for page in side.pages if page.method == "POST"} == {LARGEST_FORM, LARGEST_UPLOAD}
    for page in (page for page in side.pages if page.method == "POST"):
        for size, status in (({"Content-Length": page.largest + 1}, 413), ({"Transfer-Encoding": "chunked"}, 411)):
            connection = http.client.HTTPConnection(urlsplit(visitor.origin).netloc, timeout=60)
            headers = {"Origin": visitor.origin, "Cookie": f"fedstudy={visitor.session.cookies['fedstudy']}"}
            connection.request("POST", urlsplit(visitor.home).path + page.path[1:], headers=headers | size)
            assert connection.getresponse().status == status
            connection.close()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"host": "hub.invalid"}, "plain HTTP is refused"),
        ({"host": "0.0.0.0"}, "one name only"),
        ({"host": ""}, "one name only"),
        ({"certificate": __file__, "key": __file__}, "not a certificate"),
        ({"key": __file__}, "not a certificate"),
    ],
)
def test_it_leaves_loopback_only_with_tls(tmp_path, options, words):
    with pytest.raises(StudyError, match=words):
        Listener(hub_side(tmp_path), **options)


@pytest.mark.slow
def test_with_a_certificate_it_speaks_tls_and_its_cookie_needs_that(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=localhost")
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    made = made.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem, files = serialization.Encoding.PEM, {"certificate": tmp_path / "own.crt", "key": tmp_path / "own.key"}
    files["certificate"].write_bytes(made.sign(key, hashes.SHA256()).public_bytes(pem))
    files["key"].write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    with serving(hub_side(tmp_path), host="localhost", **files) as link:
        visitor = Visitor(link, verify=str(files["certificate"]))
        assert link.startswith("https://localhost:") and "Secure" in visitor.entry.headers["set-cookie"]
        assert visitor.post("drafts", files=STUDY).status == 200


def test_a_port_that_is_taken_and_a_missing_extra_are_explained(console, tmp_path, monkeypatch):
    with pytest.raises(StudyError, match="cannot listen here"):
        Listener(hub_side(tmp_path), port=urlsplit(console[1].origin).port)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(StudyError, match=r"\[console\]"):
        app(["hub", "console", str(tmp_path)], standalone_mode=False)
