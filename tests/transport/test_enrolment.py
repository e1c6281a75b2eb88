"""A site's own key, its renewal and its removal, with what neither side can make the other do."""

import json
import shutil
import ssl
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from typer.testing import CliRunner

from fedstudy import transport
from fedstudy.cli.main import app
from fedstudy.consortium.contacts import contact_of
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.problems import StudyError
from fedstudy.transport import certificates
from fedstudy.transport.certificates import HUB_ID, ROOT, certify, issue, pem, read_certificate, requested_key
from fedstudy.transport.enrolment import site_keys
from fedstudy.transport.enrolment.renewal import renew_own, renew_site
from fedstudy.transport.enrolment.roll import Roll
from fedstudy.transport.enrolment.site_keys import RENEWAL, Renewer, site_credentials
from fedstudy.transport.folders import site_id

NORTH = site_id("north")


def command(*arguments, typed=None, status=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def is_shut_out(hub, certificate):
    return Roll(hub).shuts_out(ssl._ssl._test_decode_cert(str(certificate)))


def test_a_site_joins_with_a_key_that_never_leaves_it(tmp_path):
    hub, kit = tmp_path / "hub", tmp_path / "kit"
    made = command("hub", "init", hub, "--host", "hub.fedstudy.test")
    asked = command("site", "request", kit, "--site", "St. Olav")
    request, fingerprint = kit / "St. Olav.request", asked.split("by phone: ")[1][:39]
    with pytest.raises(StudyError, match=r"not a kit yet.*site install"):
        transport.read_kit(kit)
    assert fingerprint in command("hub", "add", hub, "--request", request, typed="n\n", status=1)
    assert transport.read_hub(hub).sites == {}
    command("hub", "add", hub, "--request", request, typed="y\n")
    assert contact_of(transport.read_hub(hub), "St. Olav").key == own_fingerprint(kit)

    # A second request spoils no answer to the first, and a mail program may change a file's form.
    command("site", "request", kit, "--site", "St. Olav")
    mailed = tmp_path / "mailed.txt"
    mailed.write_text((hub / "certificates" / "St. Olav.certificate").read_text(), "utf-8-sig", newline="\r\n")
    assert b"PRIVATE" not in request.read_bytes() + mailed.read_bytes()
    root = made.split("root certificate ")[1][:39]
    assert root in command("site", "install", kit, mailed, typed="n\n", status=1) and not (kit / "kit.json").exists()
    command("site", "install", kit, mailed, typed="y\n")
    site_credentials(transport.read_kit(kit))
    assert transport.hub_of(kit).root == root and fingerprint in command("hub", "status", hub)
    assert transport.kit_certificate(transport.read_kit(kit)).fingerprint == fingerprint
    assert {path.name: path.stat().st_mode & 0o777 for path in kit.glob("flare/*.key")} == {"client.key": 0o600}

    # Renewing by hand makes no key at the hub either.
    command("hub", "renew", hub, "--site", "st.olav")
    command("site", "install", kit, hub / "certificates" / "St. Olav.certificate", "--yes")
    assert sorted(path.name for path, text in contents(hub).items() if b"PRIVATE" in text) == [
        "rootCA.key",
        "server.key",
    ]


def test_a_wrong_file_or_folder_is_explained_and_changes_nothing(network, tmp_path):
    path, request = transport.request(tmp_path / "south", "south", own_fingerprint)
    signed = transport.sign(network.folder, request)
    paper, before = transport.SiteCertificate.read(signed), contents(tmp_path)
    for attempt, message in [
        (lambda: transport.SiteRequest.read(signed), "not a request"),
        (lambda: transport.SiteCertificate.read(path), "not a certificate"),
        (lambda: transport.SiteRequest.read(tmp_path / "none"), "cannot be read"),
        (lambda: transport.install(network.kit("north"), paper), "a key that this kit does not hold"),
        (lambda: transport.install(tmp_path / "south", paper.model_copy(update={"site": "west"})), "does not hold"),
        (lambda: transport.request(network.folder, "west", own_fingerprint), "neither a kit nor empty"),
        (lambda: transport.request(network.kit("north"), "west", own_fingerprint), 'kit is for site "north"'),
        (lambda: transport.request(tmp_path / "new", None, own_fingerprint), "name is blank"),
        (
            lambda: transport.sign(network.folder, request.model_copy(update={"site": "NORTH"})),
            "first run .*hub remove",
        ),
        (lambda: transport.sign(network.folder, request.model_copy(update={"site": "\x1b[2J"})), "control character"),
        (lambda: transport.remove(network.folder, "nort"), 'Did you mean "north"'),
    ]:
        with pytest.raises(StudyError, match=message):
            attempt()
    assert contents(tmp_path) == before


def test_a_request_gets_only_its_key_signed_and_must_hold_that_key(network):
    def asking(key, name):
        made = x509.CertificateSigningRequestBuilder(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]))
        made = made.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        return made.sign(key, hashes.SHA256())

    greedy = asking(certificates.new_key(), HUB_ID)
    text = greedy.public_bytes(serialization.Encoding.PEM).decode()
    path = transport.sign(network.folder, transport.SiteRequest(site="../south", request=text, key="0" * 39))
    made = certificates.parsed(transport.SiteCertificate.read(path).certificate)
    assert path.parent == network.folder / "certificates" and certificates.holder(made) == site_id("../south")
    assert x509.BasicConstraints not in [type(one.value) for one in made.extensions]
    signed = greedy.public_bytes(serialization.Encoding.DER)
    forged = x509.load_der_x509_csr(signed[:-1] + bytes([signed[-1] ^ 1]))
    for unsound in (forged, asking(ec.generate_private_key(ec.SECP256R1()), "x")):
        with pytest.raises(ValueError, match="sound RSA key"):
            requested_key(unsound.public_bytes(serialization.Encoding.PEM).decode())


@pytest.fixture
def ageing(network):
    """A kit whose certificate has 100 days left, and its side of a renewal."""
    kit = transport.read_kit(network.kit("north"))
    issue(network.hub.flare, kit.flare / "client", NORTH, days=100)
    return kit, Renewer(kit, lambda text: None)


def test_a_certificate_is_renewed_once_with_a_new_key_and_removal_shuts_out_both(network, ageing, tmp_path):
    (kit, renewer), hub = ageing, network.folder
    copied, before = shutil.copy(kit.flare / "client.crt", tmp_path), transport.kit_certificate(kit)

    def send(hub, site, letter):
        answer = renewer.answer(letter)
        assert b"PRIVATE" not in answer
        return answer

    assert "now lasts until" in renew_site(hub, "north", send)
    after, (seen,) = transport.kit_certificate(kit), transport.status(hub).sites
    assert after.fingerprint != before.fingerprint and after.expires - datetime.now(UTC) > timedelta(days=359)
    assert (seen.expires, seen.fingerprint) == after
    site_credentials(kit)
    assert renew_site(hub, "north", send) == "" and transport.kit_certificate(kit) == after

    old = copied, shutil.copy(kit.flare / "client.crt", tmp_path / "renewed.crt")
    assert [is_shut_out(hub, one) for one in old] == [False, False]
    transport.remove(hub, "North")
    assert [is_shut_out(hub, one) for one in old] == [True, True] and transport.status(hub).sites == ()
    transport.add(hub, "north")
    assert [is_shut_out(hub, one) for one in (*old, kit.flare / "client.crt")] == [True, True, False]
    transport.remove(hub, "north")
    assert is_shut_out(hub, kit.flare / "client.crt")


def test_a_site_that_is_removed_during_a_renewal_gets_nothing(network, ageing, tmp_path):
    kit, sent = transport.read_kit(shutil.copytree(ageing[0].folder, tmp_path / "thief")), []

    def send(hub, site, letter):
        sent.append(letter)
        transport.remove(network.folder, "north")
        new = transport.add(network.folder, "north")
        # A certificate is public, so the thief shows one of the name's new holder.
        issue(network.hub.flare, new.flare / "client", NORTH, days=100, removals=1)
        request = json.loads(Renewer(kit, print).answer(letter))[1]
        return json.dumps([(new.flare / "client.crt").read_text(), request]).encode()

    assert renew_site(network.folder, "north", send) is None and sent == [RENEWAL]


def test_a_site_renews_in_no_other_name_and_its_garbage_changes_nothing(network, ageing):
    south = transport.add(network.folder, "south")
    held, request = json.loads(ageing[1].answer(RENEWAL))
    before, own = contents(network.folder), (south.flare / "client.crt").read_text()
    answers = [[held, request], [held, None], [own, "garbage"], [own, 7], [7, 7], {}, None, [own[:-99], None]]
    for answer in [None, b"", b"\xff", b"[" * 10**5, *(json.dumps(one).encode() for one in answers)]:
        assert renew_site(network.folder, "south", lambda *_, answer=answer: answer) is None
    # Nor does it get a certificate before its time.
    assert renew_site(network.folder, "south", lambda *_: json.dumps([own, request]).encode()) == ""
    assert contents(network.folder) == before


def test_a_hub_cannot_give_a_site_another_key_name_or_root_or_less_time(network, ageing, tmp_path):
    (kit, renewer), flare = ageing, network.hub.flare
    key, before = requested_key(json.loads(renewer.answer(RENEWAL))[1]), contents(kit.folder)
    certificates.make_root(tmp_path / "other")
    for offered in [
        pem(certify(flare, read_certificate(flare / "server.crt").public_key(), NORTH)),
        pem(certify(flare, key, site_id("south"))),
        pem(certify(tmp_path / "other", key, NORTH)) + (tmp_path / "other" / ROOT).read_text(),
        pem(certify(flare, key, NORTH, days=50)),
        "garbage",
    ]:
        renewer.answer(RENEWAL + offered.encode())
        assert contents(kit.folder) == before
    renewer.answer(RENEWAL + pem(certify(flare, key, NORTH)).encode())
    assert read_certificate(kit.flare / "client.crt").public_key() == key


def test_a_crash_between_the_new_key_and_its_certificate_loses_neither(network, ageing, monkeypatch):
    kit, renewer = ageing
    with monkeypatch.context() as crashing, pytest.raises(ZeroDivisionError):
        crashing.setattr(site_keys, "write_whole", lambda *_: 1 / 0)
        renew_site(network.folder, "north", lambda hub, site, letter: renewer.answer(letter))
    site_credentials(kit)
    assert transport.kit_certificate(kit).expires - datetime.now(UTC) > timedelta(days=359)


def test_the_hub_renews_itself_in_time_but_not_for_ever_as_its_root_ends(network, tmp_path, monkeypatch):
    assert renew_own(network.folder) == ""
    issue(network.hub.flare, network.hub.flare / "server", HUB_ID, host="localhost", days=119)
    assert "now lasts until" in renew_own(network.folder)
    certificates.credentials(network.hub.flare / "server", HUB_ID, "")
    assert transport.status(network.folder).expires - datetime.now(UTC) > timedelta(days=359)
    monkeypatch.setattr(certificates, "ROOT_DAYS", 20)
    assert renew_own(transport.init(tmp_path / "ending", "localhost", 8002).folder) == ""


def test_a_site_of_the_first_release_can_be_removed_and_keeps_its_files(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "0.1.0.zip") as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.startswith("hub/")])
    hub = tmp_path / "hub"
    before = contents(hub / "kits")
    assert "Removed north" in command("hub", "remove", hub, "--site", "north")
    assert [is_shut_out(hub, hub / "kits" / site / "flare/client.crt") for site in ("north", "south")] == [True, False]
    assert [(site.name, site.fingerprint) for site in transport.status(hub).sites] == [("south", None), ("west", None)]
    assert contents(hub / "kits") == before
