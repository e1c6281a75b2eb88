"""Times a command where it can reach nothing but its own loopback, since Flower and Ray call out by default.

`measure` starts this file as the first process of new network and process namespaces. So every process in sight
belongs to the command, even one that detaches, and all of them end when this one does.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
SAMPLE_SECONDS = 0.2


def measure(command, folder, setup=(), variables=None):
    """The command's seconds, peak gigabytes and output, run in `folder` after the untimed commands of `setup`."""
    if not shutil.which(UNSHARE[0]):
        sys.exit("Refusing to run: `unshare` is needed to keep the peers off the network.")
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks cloud providers' metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            "PATH": os.pathsep.join([str(Path(command[0]).parent), os.environ["PATH"], "/usr/sbin", "/sbin"]),
            "LANG": "C.UTF-8",
            # More threads only slow a network this small, and the peers' sites already share the cores.
            "OMP_NUM_THREADS": "1",
            **(variables or {}),
            **OFFLINE,
            "HOME": home,
            "TMPDIR": home,
        }
        inside = [*UNSHARE, sys.executable, __file__, json.dumps([*setup, command], default=str)]
        log = Path(home, "log.txt")
        with log.open("w") as stream:
            status = subprocess.call(inside, cwd=folder, env=environment, stdout=stream, stderr=stream)
        output = log.read_text(errors="replace")
        if status:
            sys.exit(f"{output[-4000:]}\nThe command failed, or its namespaces were refused. It is never run without.")
        return json.loads(Path(home, "measured.json").read_text()) | {"output": output}


def _gigabytes():
    """Each process's own resident memory, plus shared libraries once. Proportional set sizes would be slow to read,
    and would fall whenever a process outside had torch loaded."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess):
            if process.pid != os.getpid():
                found.append(process.memory_info())
    return (sum(each.rss - each.shared for each in found) + max((each.shared for each in found), default=0)) / 1e9


def _inside(*commands):
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Refusing to run: this is not a new namespace with only a loopback interface.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for command in commands[:-1]:
        subprocess.run(command, check=True)

    samples, ended = [], threading.Event()

    def sample():
        while not ended.wait(SAMPLE_SECONDS):
            samples.append(_gigabytes())

    threading.Thread(target=sample, daemon=True).start()
    began = time.perf_counter()
    subprocess.run(commands[-1], check=True)
    seconds = time.perf_counter() - began
    ended.set()
    measured = {"seconds": seconds, "gigabytes": max(samples, default=0)}
    (Path.home() / "measured.json").write_text(json.dumps(measured))


if __name__ == "__main__":
    _inside(*json.loads(sys.argv[1]))
