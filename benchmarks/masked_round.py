"""Times a round of fedavg on ResNet-18 with secure sums and without, at real site processes with TLS on loopback.

    python benchmarks/masked_round.py FOLDER [--sites 8] [--images 500 32] [--rounds 2]

FOLDER has a folder of pictures for each class. Each site gets `--images` of them, and trains for one epoch in a round.
A round is all that lies between two checkpoints: training, the sum, and validation. The first is not timed.
It needs the extra `dev`, and about 2 GB for each site, its share of the hub included.
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import tomlkit

from fedstudy import api
from fedstudy.hospital.consent.review import review

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from transport.processes import Network


class Timed(Exception):
    """Stops a run once its rounds are done."""


def write_sources(folder, pictures, sites, count):
    """Deals `count` pictures to each site, and returns each site's source file."""
    for at, site in enumerate(sites):
        for picture in pictures[at :: len(sites)][:count]:
            (folder / site / picture.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(picture, folder / site / picture.parent.name)
        (folder / f"{site}.toml").write_text(tomlkit.dumps({"path": site}))
    return {site: folder / f"{site}.toml" for site in sites}


def write_study(path, given, classes, sites, masked):
    study = {
        "name": f"{path.parent.name}, {path.stem}",
        "data": {"kind": "image", "classes": classes},
        "sites": {site: {} for site in sites},
        "preprocess": {"size": given.size},
        "model": {"type": "cnn", "name": given.name, "weights": "random"},
        "training": {"rounds": 1 + given.rounds, "local_epochs": 1, "batch_size": 16, "augment": "basic"},
        "methods": {"fedavg": {}},
        "evaluation": {"validation": 0.15, "test": 0},
        "privacy": {"secure_sum": masked},
    }
    path.write_text(tomlkit.dumps(study))
    return path


def clocks():
    """Returns the wall time, and the processor time of this process and all that it has started."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return time.perf_counter(), sum(sum(one.cpu_times()[:2]) for one in family)


def timed_round(network, study, rounds):
    """Returns the median wall time and processor time of a round."""
    ends = {}

    def watch(event):
        if isinstance(event, api.Progress) and event.done > 0:
            ends.setdefault(event.done, clocks())
            if len(ends) > rounds:
                raise Timed

    with suppress(Timed):
        api.run(study, study.with_suffix(""), hub=network.folder, on_event=watch)
    assert len(ends) > rounds
    each = zip(*ends.values(), strict=True)
    return [statistics.median(after - before for before, after in pairwise(one)) for one in each]


def main(given, folder):
    # The sites share this machine's cores, so threads of their own would only spin.
    os.environ["OMP_NUM_THREADS"] = "1"
    classes = sorted(path.name for path in given.data.iterdir() if path.is_dir())
    pictures, sites = sorted(given.data.glob("*/*")), [f"site{number}" for number in range(1, given.sites + 1)]
    random.Random(0).shuffle(pictures)
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} at the start")
    with closing(Network(folder, sites)) as network:
        network.command("hub", "start", network.folder).says("The hub is ready")
        for site in sites:
            (network.kit(site) / "policy.toml").write_text("require_secure_sum = false")
        for process in [network.command("site", "start", network.kit(site)) for site in sites]:
            process.says("Connected")
        for count in given.images:
            sources, seconds = write_sources(folder / f"{count} images", pictures, sites, count), {}
            for side in ("unmasked", "masked"):
                study = write_study(folder / f"{count} images/{side}.toml", given, classes, sites, side == "masked")
                for site in sites:
                    review(network.kit(site), site, study, [], sources[site], None).draft.give(network.kit(site))
                seconds[side] = wall, used = timed_round(network, study, given.rounds)
                print(
                    f"{count} images a site, {side}: {wall:.2f} s a round, {used:.2f} s of processor time", flush=True
                )
            wall, used = (ours / plain for ours, plain in zip(seconds["masked"], seconds["unmasked"], strict=True))
            print(f"{count} images a site: masked takes {wall:.2f} times as long, {used:.2f} times the processor time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sites", type=int, default=8)
    parser.add_argument("--images", type=int, nargs="+", default=[500, 32])
    parser.add_argument("--rounds", type=int, default=2, help="that are timed")
    parser.add_argument("--name", default="resnet18")
    parser.add_argument("--size", type=int, default=64)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
