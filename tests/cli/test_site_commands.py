"""What a hospital's staff type, with no hub running."""

import subprocess
import sys

import pytest
from hospitals import write_sites
from studies import fedstudy

from fedstudy import transport


@pytest.fixture
def kit(tmp_path):
    return transport.init(tmp_path / "hub", "localhost", 8002, ["North"]).kit("North").folder


@pytest.mark.slow
def test_nothing_is_approved_without_a_yes_and_a_studys_text_cannot_hide_lines(kit, tmp_path):
    study = write_sites(tmp_path, about={"aim": "Harmless\x1b[2J\rtext"})
    command = [sys.executable, "-m", "fedstudy", "site", "approve", kit, study, "--source", study]
    declined = subprocess.run(command, input="n\n", capture_output=True, text=True, check=False)
    assert declined.returncode == 1 and "What will leave this site" in declined.stdout
    assert "Aim: Harmless [2J text" in declined.stdout and "north.csv" in declined.stdout
    assert not (kit / "studies").exists() and "# min_rows = 10" in (kit / "policy.toml").read_text()

    subprocess.run([*command, "--by", "Dr Okafor"], input="y\n", capture_output=True, text=True, check=True)
    listed = fedstudy("site", "studies", kit).stdout
    assert "by Dr Okafor" in listed and "Hub: localhost:8002" in listed and "Aim: Harmless [2J text" in listed
    assert fedstudy("site", "withdraw", kit, "A generated study").returncode == 0
    assert '"A generated study": withdrawn on' in fedstudy("site", "log", kit).stdout
    (kit / "audit.log").write_bytes((kit / "audit.log").read_bytes().splitlines(keepends=True)[0])
    verified = fedstudy("site", "log", kit, "--verify")
    assert verified.returncode == 2 and "its end was cut off" in verified.stderr
