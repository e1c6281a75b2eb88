"""Has a release write its files, from generated patients, and packs them for the tests of upgrades.

    PYTHONPATH=CHECKOUT/src:CHECKOUT/tests python tests/stored/record_release.py CHECKOUT tests/stored/0.1.0.zip

Private keys and logs are left out, and the folder that it ran in is replaced by {folder}.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import tomlkit
from hospitals import Hospitals, write_sites
from studies import COLUMNS, every_method, patients, write_study
from transport.processes import Network

import fedstudy
from fedstudy.hospital.handler import Handler
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan

SITES = {"north": 70, "south": 60, "west": 50}
ARMS = {"local": {}, "fedavg": {}, "odds": {"type": "exact", "model": {"type": "logistic"}}}
RANGES = {"age": {"type": "number", "range": [20, 100]}, "dose": {"type": "number", "range": [0, 40]}}
LEFT_OUT = ("*.key", "*.lock", ".lock", "*.sock", "flare.log", "errors.log", "*.html", "*.svg", "*.out")


def command(*arguments):
    subprocess.run([sys.executable, "-m", "fedstudy", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def stop(variant, arm, done):
    if arm == "fedavg" and done > 0.3:
        raise KeyboardInterrupt


def record(folder, checkout):
    table, once = patients(SITES), {"repeats": 1, "validation": 0.2}
    study = write_sites(folder, table, name="Relapse", about={"aim": "To predict."}, methods=ARMS, evaluation=once)
    for site in SITES:
        (folder / f"{site}.toml").write_text(f'path = "{site}.csv"\n')
    first = tomlkit.parse(study.read_text()).unwrap()
    private = first | {"name": "Private relapse", "data": first["data"] | {"columns": COLUMNS | RANGES}}
    private |= {"methods": {"fedavg": {}}, "privacy": {"secure_sum": True, "dp": {"epsilon": 2.0}}}
    (folder / "private.toml").write_text(tomlkit.dumps(private))
    selecting = first | {"methods": {"fedavg": {}, "ensemble": {}}, "select": {"over": {"model.hidden": [[2], [3]]}}}
    (folder / "selecting.toml").write_text(tomlkit.dumps(selecting))

    fedstudy.run(study, folder / "simulated")
    fedstudy.run(folder / "selecting.toml", folder / "selected")
    try:
        run_plan(plan_file(study, {}), folder / "unfinished", stop)
    except KeyboardInterrupt:
        record_hospitals(folder)
    record_settings(folder / "settings", checkout)


def record_hospitals(folder):
    with closing(Network(folder, list(SITES))) as network:
        started = [network.python("-m", "fedstudy", "hub", "start", network.folder)]
        for site in SITES:
            for name in ("study.toml", "private.toml"):
                source = folder / f"{site}.toml"
                command("site", "approve", network.kit(site), folder / name, "--source", source, "--yes")
            started.append(network.python("-m", "fedstudy", "site", "start", network.kit(site)))
        with (network.kit("north") / "policy.toml").open("a") as policy:
            policy.write("max_trials = 50\n")
        command("run", folder / "study.toml", "--hub", network.folder, "--out", folder / "real")
        command("run", folder / "private.toml", "--hub", network.folder, "--out", folder.with_name("private"))
        command("site", "withdraw", network.kit("west"), "Private relapse")
        for process in reversed(started):
            process.end()

    # A hub's first request, and a site's reply to a request that it cannot read.
    sites, sent = Hospitals(folder.with_name("messages")).approve(), []
    sites.listen = lambda site, request, reply: sent.append(request)
    sites.plan()
    (folder / "request.safetensors").write_bytes(sent[0])
    (folder / "reply.safetensors").write_bytes(Handler(sites.kits["north"]).handle(b""))


def record_settings(folder, checkout):
    """What the examples, and a study of every method and of every model for tables, resolve to."""
    shutil.copytree(checkout / "examples", folder, ignore=shutil.ignore_patterns("data", "hospitals", "*.py"))
    arms = {name: {"type": "local", "model": {"type": name}} for name in ("svm", "naive_bayes", "boosting")}
    write_study(folder, methods=every_method(validating=True) | arms, evaluation={"validation": 0.2})
    (folder / "data.csv").unlink()
    for study in folder.glob("*.toml"):
        study.with_suffix(".json").write_text(json.dumps(fedstudy.load_study(study).resolved()))


def pack(folder, archive):
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_LZMA) as packed:
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            if path.is_file() and "work" not in name.parts and not any(map(name.match, LEFT_OUT)):
                content = path.read_bytes()
                if path.name == "approval.json":
                    content = content.replace(bytes(folder), b"{folder}")
                assert bytes(folder.parent) not in content, name
                packed.writestr(str(name), content)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch) / "files", Path(sys.argv[1]))
        pack(Path(scratch) / "files", Path(sys.argv[2]))
