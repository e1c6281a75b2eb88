"""Real hubs and sites on loopback, as processes that a test can watch, kill and restart."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fedstudy import transport

PATIENCE = 90


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{explain()}"
        time.sleep(0.05)
    return found


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Process:
    """Python with these arguments. Its output goes to `log`, which each start empties."""

    def __init__(self, log, *arguments, prefix=(), env=None):
        self.log, self.env, self.arguments = log, env, [*prefix, sys.executable, *map(str, arguments)]
        self.start()

    def start(self):
        with self.log.open("wb") as output:
            self.popen = subprocess.Popen(self.arguments, stdout=output, stderr=output, env=self.env)

    def output(self):
        return self.log.read_text(encoding="utf-8")

    def says(self, words, times=1):
        def said():
            ended = self.popen.poll() is not None
            found = self.output().count(words) >= times
            assert found or not ended, f"it ended without saying {words!r}\n{self.output()}"
            return found

        eventually(said, self.output)

    def family(self):
        parent = psutil.Process(self.popen.pid)
        return [parent, *parent.children(recursive=True)]

    def end(self, how=signal.SIGTERM):
        """Signals this process alone, and returns its exit code."""
        self.popen.send_signal(how)
        return self.popen.wait(PATIENCE)


class Network:
    """A provisioned hub. Closing it kills whatever was started through it."""

    def __init__(self, folder, sites, host="localhost"):
        self.scratch, self.folder, self.started = folder, folder / "hub", []
        self.hub = transport.init(self.folder, host, free_port(), sites)

    def python(self, *arguments, **more):
        self.started.append(Process(self.scratch / f"{len(self.started)}.out", *arguments, **more))
        return self.started[-1]

    def command(self, *arguments):
        return self.python("-m", "fedstudy", *arguments)

    def run(self, study, out, *more):
        return self.command("run", study, "--hub", self.folder, "--out", out, *more)

    def role(self, *arguments):
        return self.python(Path(__file__).with_name("roles.py"), *arguments)

    def kit(self, site):
        return self.hub.kit(site).folder

    def start(self):
        """The hub's process and each site's, once all are connected."""
        hub = self.role("hub", self.folder)
        sites = {site: self.role("site", self.kit(site)) for site in self.hub.sites}
        hub.says("ready")
        for site in sites.values():
            site.says("connected")
        return hub, sites

    def close(self):
        for process in self.started:
            # A frozen child, or a stock FLARE job, would outlive its parent.
            with suppress(psutil.NoSuchProcess):
                for child in process.family()[1:] if process.popen.poll() is None else []:
                    child.kill()
            process.end(signal.SIGKILL)
