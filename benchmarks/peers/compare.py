"""Times the registry study's fedavg arm in fedstudy, in Flower's simulator and in NVIDIA FLARE's.

    python benchmarks/peers/compare.py STUDY.toml --flower-python PYTHON --flare-python PYTHON [--peer-repeats 3]

STUDY has an mlp with focal loss and Adam, and an arm named fedavg. Flower needs an environment of its own, with
`flwr[simulation]` and torch. Every run is confined to a loopback-only network (sandbox.py), which needs Linux.

fedstudy is timed on its whole command: reading, splitting, preprocessing, training, scoring and the report. The
peers only train, and have these advantages:

- They get fedstudy's splits, preprocessed, as tensor files, and their models are scored for them. Neither is timed
  or counted in their lines.
- They slice tensors instead of using a DataLoader, and evaluate nothing between rounds.
- They start once for all repeats. Flower's ServerApp loops over them. FLARE's tutorial has one job to a model, but
  here one job holds them all, and its clients reset the weights.
- Flower has a worker for each core, and its SuperLink is already running. FLARE has a process for each site, and its
  2-second pause between rounds is shortened.

Each peer is run on one repeat and on a few. The rest are added at the pace of those after the first, so start-up is
counted once. The peers share starting weights and the order of rows, but round their averages differently. fedstudy
draws its own.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sandbox import SAMPLE_SECONDS, measure
from sklearn.metrics import roc_auc_score

import fedstudy
from fedstudy.data.records import Part

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from registry_speed import PlainStudy  # noqa: E402

PEERS = {"Flower": ["flwr", "ray", "torch"], "FLARE": ["nvflare", "torch"]}


def sources(peer):
    return [HERE / "task.py", *(path for path in (HERE / peer.lower()).iterdir() if path.suffix in (".py", ".toml"))]


def lines(paths):
    stripped = [line.strip() for path in paths for line in path.read_text().splitlines()]
    return sum(1 for line in stripped if line and not line.startswith("#"))


def versions(python, packages):
    code = (
        "import sys, importlib.metadata as m;"
        "print(*(f'{name} {m.version(name)}' for name in sys.argv[1:]), 'Python ' + sys.version.split()[0], sep=', ')"
    )
    return subprocess.run([python, "-c", code, *packages], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def run_fedstudy(path, repeats):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        changes = ["--set", "methods={fedavg={}}", "--set", f"evaluation.repeats={repeats}"]
        measured = measure(
            [sys.executable, "-m", "fedstudy", "run", path, "--out", "results", *changes],
            folder,
            # The home folder is new, and a user's already holds matplotlib's list of fonts.
            setup=[[sys.executable, "-c", "import torch, matplotlib.font_manager"]],
            variables={"PYTHONPATH": str(Path(fedstudy.__file__).parents[1])},
        )
        metrics = pd.read_csv(folder / "results" / "metrics.csv").query("site == 'mean' and metric == 'auroc'")
    return measured | {"aurocs": metrics.sort_values("repeat")["value"].tolist()}


def hand_over(study, prepared, folder):
    """Writes the settings and training rows that task.py reads."""
    training = study.arm.training
    settings = {key: getattr(training, key) for key in ("rounds", "local_epochs", "batch_size", "learning_rate")}
    settings |= {"gamma": training.gamma, "width": study.pipeline.width, "hidden": study.arm.model.hidden}
    (folder / "study.json").write_text(json.dumps(settings | {"sites": len(study.sites), "repeats": len(prepared)}))
    for repeat, tensors in enumerate(prepared):
        for number, site in enumerate(study.sites):
            torch.save(tensors["shared", site, Part.TRAIN], folder / f"rows-{repeat}-{number}.pt")


def auroc(study, weights, tensors):
    network = study.network()
    network.load_state_dict(weights)
    tests = [tensors["shared", site, Part.TEST] for site in study.sites]
    aurocs = [roc_auc_score(labels, network(features).detach()) for features, labels in tests]
    return np.average(aurocs, weights=[len(labels) for _, labels in tests])


def run_peer(peer, python, study, prepared):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        app = folder / "app"
        app.mkdir()
        for path in sources(peer):
            shutil.copy(path, app)
        hand_over(study, prepared, folder)
        setup = [[python, "-c", "import torch"]]
        if peer == "Flower":
            flwr = python.with_name("flwr")
            resources = ["--num-supernodes", str(len(study.sites)), "--client-resources-num-cpus", "1"]
            setup.append([flwr, "federation", "simulation-config", *resources])
            command = [flwr, "run", ".", "--stream"]
        else:
            command = [python, "job.py"]
        measured = measure(command, app, setup, {"STUDY_FOLDER": name})

        # Either peer can exit with 0 after its app has failed, and Flower averages whichever sites answered.
        saved = [folder / f"weights-{repeat}.pt" for repeat in range(len(prepared))]
        if not all(path.exists() for path in saved) or re.search(r"and [1-9]\d* failures", measured["output"]):
            sys.exit(f"{measured['output'][-4000:]}\n{peer} did not finish every repeat at every site.")
        weights = [torch.load(path) for path in saved]
        return measured | {
            "aurocs": [auroc(study, *pair) for pair in zip(weights, prepared, strict=True)],
            "ends": [path.stat().st_mtime for path in saved],
        }


def scaled(run, repeats):
    """The run's seconds, had it gone on to `repeats` at the pace of its repeats after the first."""
    return run["seconds"] + (repeats - len(run["ends"])) * np.diff(run["ends"]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("--flower-python", type=Path, required=True)
    parser.add_argument("--flare-python", type=Path, required=True)
    parser.add_argument("--peer-repeats", type=int, default=3)
    arguments = parser.parse_args()
    # Not `resolve`, which would follow the link out of a virtual environment.
    pythons = {"Flower": arguments.flower_python.absolute(), "FLARE": arguments.flare_python.absolute()}
    path, few = arguments.study.absolute(), arguments.peer_repeats

    study = PlainStudy(path)
    trials = study.variant.evaluation.trials()
    every = len(trials)
    if not 2 <= few <= every:
        parser.error(f"--peer-repeats must be from 2 to the study's {every}")
    prepared = [study.prepare(trial) for trial in trials[:few]]

    print(f"{len(os.sched_getaffinity(0))} cores, with a load of {os.getloadavg()[0]:.1f}")
    print(versions(sys.executable, ["fedstudy", "torch"]), flush=True)
    for peer, packages in PEERS.items():
        print(versions(pythons[peer], packages), flush=True)

    one, many = {"fedstudy": run_fedstudy(path, 1)}, {"fedstudy": run_fedstudy(path, every)}
    seconds, written = {"fedstudy": many["fedstudy"]["seconds"]}, {"fedstudy": lines([path])}
    for peer, python in pythons.items():
        one[peer], many[peer] = (run_peer(peer, python, study, prepared[:count]) for count in (1, few))
        seconds[peer], written[peer] = scaled(many[peer], every), lines(sources(peer))
        pace = ", ".join(f"{gap:.1f}" for gap in np.diff(many[peer]["ends"]))
        print(f"{peer}: {many[peer]['seconds']:.1f} s for {few} repeats; those after the first took {pace}", flush=True)

    table = {
        name: {
            "Seconds, 1 repeat": f"{one[name]['seconds']:.1f}",
            "Times fedstudy's, 1 repeat": f"{one[name]['seconds'] / one['fedstudy']['seconds']:.1f}",
            f"Seconds, {every} repeats": f"{seconds[name]:.1f}",
            f"Times fedstudy's, {every} repeats": f"{seconds[name] / seconds['fedstudy']:.1f}",
            "Repeats timed": len(many[name]["aurocs"]),
            "Peak GB, 1 repeat": f"{one[name]['gigabytes']:.2f}",
            "Peak GB, repeats timed": f"{many[name]['gigabytes']:.2f}",
            f"AUROC, first {few} repeats": f"{np.mean(many[name]['aurocs'][:few]):.4f}",
            "Lines written": written[name],
        }
        for name in one
    }
    print(f"\n{pd.DataFrame(table).to_string()}\n")
    if few < every:
        print(f"The peers' seconds for {every} repeats are scaled from {few}, with start-up counted once.")
    print(f"Memory is resident in all processes, with shared libraries counted once, read every {SAMPLE_SECONDS} s.")
    print("fedstudy's lines are the whole study file. The peers' leave out settings, preprocessing and scoring.")


if __name__ == "__main__":
    main()
