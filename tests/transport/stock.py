"""FLARE as it comes, under a fedstudy hub's root: a hub that has jobs and an admin, and sites that obey it."""

import json
import os
import runpy
import sys
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from fedstudy.transport.certificates import HUB_ID, ROOT, ROOT_KEY
from fedstudy.transport.folders import site_id

ADMIN = "admin@example.org"


def provision(network, allowed=()):
    """The folder that holds each party's workspace. Only paths, addresses and the allowed classes are changed."""
    from nvflare.lighter.constants import CtxKey
    from nvflare.lighter.entity import Project
    from nvflare.lighter.impl.cert import CertBuilder
    from nvflare.lighter.impl.static_file import StaticFileBuilder
    from nvflare.lighter.impl.workspace import WorkspaceBuilder
    from nvflare.lighter.provisioner import Provisioner
    from nvflare.lighter.utils import load_private_key_file

    hub = network.hub
    root, key = (hub.flare / ROOT).read_bytes(), load_private_key_file(str(hub.flare / ROOT_KEY))
    project = Project("fedstudy", "stock", serialized_root_cert=root, root_private_key=key)
    project.set_server(HUB_ID, "fedstudy", {"fed_learn_port": hub.port, "default_host": "localhost"})
    project.add_admin(ADMIN, "fedstudy", {"role": "project_admin"})
    for site in hub.sites:
        project.add_client(site_id(site), "fedstudy", {})
    builders = [WorkspaceBuilder(), StaticFileBuilder(), CertBuilder()]
    with redirect_stdout(StringIO()):
        folder = Path(Provisioner(str(network.scratch / "stock"), builders).provision(project)[CtxKey.CURRENT_PROD_DIR])
    server = folder / HUB_ID / "startup" / "fed_server.json"
    server.write_text(server.read_text().replace(f"{HUB_ID}:{hub.port}", f"localhost:{hub.port}"))
    for default in folder.glob("*/local/resources.json.default"):
        resources = json.loads(default.read_text().replace("/tmp/nvflare", str(folder / "store")))
        resources.get("class_allow_list", []).extend(allowed)
        default.write_text(json.dumps(resources))
    return folder


def write_job(folder, workflow, executor, code=None):
    files = {
        "meta.json": {"name": folder.name, "min_clients": 1, "deploy_map": {"app": ["@ALL"]}},
        "app/config/config_fed_server.json": {"format_version": 2, "workflows": [{"id": "only", **workflow}]},
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": ["*"], "executor": executor}],
        },
    }
    texts = {name: json.dumps(content) for name, content in files.items()}
    for name, text in (texts | ({"app/custom/brought.py": code} if code else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


def admin(folder, timeout=60):
    """An admin's session. Closing one is slow and leaving one hangs Python, so end the process with `os._exit`."""
    from nvflare.fuel.flare_api.flare_api import Session

    from fedstudy.transport.flare import hide_own_address

    hide_own_address()
    session = Session(ADMIN, str(Path(folder) / ADMIN))
    session.try_connect(timeout)
    return session


def start(folder, party):
    from fedstudy.transport.flare import hide_own_address

    hide_own_address()
    side = "server" if party == HUB_ID else "client"
    settings = ["secure_train=true", "org=fedstudy", "config_folder=", f"uid={party}"]
    sys.argv = [side, "-m", str(Path(folder) / party), "-s", f"fed_{side}.json", "--set", *settings]
    runpy.run_module(f"nvflare.private.fed.app.{side}.{side}_train", run_name="__main__")


def command(folder, timeout, *commands):
    """Prints what comes back from each of an admin's commands."""
    session = admin(folder, float(timeout))
    for line in commands:
        print("answer", session.api.do_command(line), flush=True)


def submit(folder, job, sites):
    """Submits the job once so many sites are online."""
    session = admin(folder)
    while len(session.get_system_info().client_info) < int(sites):
        time.sleep(0.2)
    print("submitted", session.submit_job(job), flush=True)


if __name__ == "__main__":
    try:
        {"start": start, "command": command, "submit": submit}[sys.argv[1]](*sys.argv[2:])
    except Exception as error:
        print("failed", type(error).__name__, error, flush=True)
    # FLARE's threads can hang Python at exit.
    os._exit(0)
