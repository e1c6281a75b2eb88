"""The peer benchmark's sandbox keeps a command off the network, or does not run it."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

SANDBOX = Path(__file__).parents[1] / "benchmarks" / "peers" / "sandbox.py"
sandbox = runpy.run_path(str(SANDBOX))
MARK = [sys.executable, "-c", "open('ran', 'w')"]

# Leaves a process behind that holds a lock and 200 MB, as `flwr run` leaves its SuperLink.
DETACHES = """
import json, os, socket, subprocess, sys, time
child = "import filelock, time; held = filelock.FileLock('lock'); held.acquire(); block = b'x' * 200_000_000;"
child += "print(flush=True); time.sleep(60)"
subprocess.Popen([sys.executable, "-c", child], start_new_session=True, stdout=subprocess.PIPE).stdout.readline()
time.sleep(1)
interfaces = [name for _, name in socket.if_nameindex()]
print(json.dumps([interfaces, dict(os.environ), os.listdir(os.path.expanduser("~"))]))
"""


def test_it_refuses_outside_a_namespace(tmp_path):
    done = subprocess.run([sys.executable, SANDBOX, json.dumps([MARK])], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Refusing to run" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_it_refuses_without_unshare(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="`unshare` is needed"):
        sandbox["measure"](MARK, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_command_sees_only_loopback_and_its_detached_process_is_counted_and_ended(tmp_path, monkeypatch):
    """Where the machine refuses namespaces, the command must not run at all."""
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*sandbox["UNSHARE"], "true"]):
        with pytest.raises(SystemExit):
            sandbox["measure"](MARK, tmp_path)
        assert not (tmp_path / "ran").exists()
        return
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    measured = sandbox["measure"]([sys.executable, "-c", DETACHES], tmp_path)
    interfaces, environment, home = json.loads(measured["output"])
    assert interfaces == ["lo"]
    assert environment["FLWR_TELEMETRY_ENABLED"] == environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert "HTTPS_PROXY" not in environment
    assert "ray_bootstrap_config.yaml" in home
    assert 0.2 < measured["gigabytes"] < 0.35
    with FileLock(tmp_path / "lock", timeout=0) as lock:
        assert lock.is_locked
