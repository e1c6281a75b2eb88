import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from fedstudy import transport
from fedstudy.files import write_whole
from fedstudy.problems import StudyError
from fedstudy.transport.certificates import ROOT, ROOT_KEY, credentials
from fedstudy.transport.folders import site_id


def test_any_name_gets_a_kit_of_its_own_that_names_no_other_site(tmp_path):
    names = ["St. Olav's", "Zürich-Süd", "東京", "../up", "server", "a/b"]
    hub = transport.init(tmp_path, "hub.example.org", 8002, names)
    assert transport.read_hub(tmp_path) == hub
    assert len(list((tmp_path / "kits").iterdir())) == len(names)
    for name in names:
        folder = hub.kit(name).folder
        assert json.loads((folder / "kit.json").read_bytes()) == {
            "format": 1,
            "host": "hub.example.org",
            "port": 8002,
            "site": name,
        }
        assert sorted(path.name for path in folder.rglob("*")) == [
            "client.crt",
            "client.key",
            "flare",
            "kit.json",
            ROOT,
        ]
        credentials(folder / "flare" / "client", site_id(name), "")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.key")} == {0o600}
    assert list(tmp_path.rglob(ROOT_KEY)) == [hub.flare / ROOT_KEY]


def test_init_reports_every_mistake_and_writes_nothing(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    with pytest.raises(StudyError) as raised:
        transport.init(tmp_path, "https://hub:1", 70000, ["St Olav", "stolav", " ", "x" * 300, "a\x1b[2J", "\udcff"])
    assert [problem.where for problem in raised.value.problems] == [str(tmp_path), "--host", "--port", *["--site"] * 5]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_add_leaves_other_kits_alone_and_refuses_a_second_spelling(network):
    before = (network.kit("north") / "flare" / "client.key").read_bytes()
    kit = transport.add(network.folder, "south")
    assert transport.read_kit(kit.folder).site == "south"
    assert list(transport.read_hub(network.folder).sites) == ["north", "south"]
    assert (network.kit("north") / "flare" / "client.key").read_bytes() == before
    with pytest.raises(StudyError, match='same site as "north"'):
        transport.add(network.folder, "NORTH")


def test_renewal_changes_keys_but_neither_the_root_nor_a_hospitals_own_files(network, tmp_path):
    kit, copy = network.kit("north"), tmp_path / "at the hospital"
    shutil.copytree(kit, copy)
    own = ["policy.toml", "identity.key", "peers.json", "audit.log", "errors.log", "studies/salt"]
    for name in own:
        write_whole(copy / name, "the hospital's")
    write_whole(kit / "studies" / "in place", "kept")
    before = {path: path.read_bytes() for path in network.folder.rglob("*") if path.is_file()}

    transport.renew(network.folder)
    changed = {path.name for path, content in before.items() if path.read_bytes() != content}
    assert changed - {"hub.json"} == {"client.crt", "client.key", "server.crt", network.hub.certificate("north").name}
    shutil.copytree(kit, copy, dirs_exist_ok=True)
    assert {(copy / name).read_text() for name in own} == {"the hospital's"}


def test_status_of_a_stopped_hub_gives_expiries_even_if_a_kit_was_moved_away(network):
    shutil.rmtree(network.kit("north"))
    status, now = transport.status(network.folder), datetime.now(UTC)
    assert not status.running
    assert [(site.name, site.online) for site in status.sites] == [("north", False)]
    for expires in (status.expires, status.sites[0].expires):
        assert timedelta(days=359) < expires - now <= timedelta(days=360)
    assert status.root_expires - now > timedelta(days=3600)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "not a kit"),
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format": 1}', "damaged"),
        ('{"format": 2}', "version"),
    ],
)
def test_a_bad_kit_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "kit.json").write_text(content)
    with pytest.raises(StudyError, match=message):
        transport.read_kit(tmp_path)


def test_importing_the_engine_imports_nothing_slow():
    script = "import sys, fedstudy.transport; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "fedstudy.transport.link" in loaded
    assert not {"nvflare", "cryptography", "numpy", "pandas", "torch"} & set(loaded)


def test_a_hub_moves_by_a_change_of_address_and_a_renewal(network):
    file = network.folder / "hub.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"host": "new.example.org", "port": 443}))
    transport.renew(network.folder)
    kit = transport.read_kit(network.kit("north"))
    assert (kit.host, kit.port) == ("new.example.org", 443)
    certificate = x509.load_pem_x509_certificate((network.hub.flare / "server.crt").read_bytes())
    assert x509.DNSName(kit.host) in certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
