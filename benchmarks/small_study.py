"""Times whole commands on the heart study, where the fixed costs are most of the time.

    python benchmarks/small_study.py heart.toml [--runs 5] [--only-fedavg]

Each command is a new process with the default settings, and writes its report. The commands take turns, so that a busy
machine slows them alike. A first turn is not counted: it fills Python's, Numba's and matplotlib's caches.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

FEDAVG = ["--set", "methods={fedavg={}}", "--set", "evaluation.repeats=5"]
# Differential privacy needs a range for every number, and the study gives this one none.
PRIVATE = ["--set", "data.columns.st_depression.range=[-3, 7]", "--set", "privacy.dp={}"]

IMPORTS = "importing pandas, scikit-learn and pyplot"
# Each command's changes to the study, and the command that it is measured against.
STUDIES = {
    "fedavg, five repeats": (FEDAVG, IMPORTS),
    "fedavg, five repeats, private": (FEDAVG + PRIVATE, "fedavg, five repeats"),
    "the whole study": ([], IMPORTS),
    "the whole study, private": (PRIVATE, "the whole study"),
}


def seconds(arguments):
    """Returns the wall time and the processor time of Python with these arguments, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
        wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only-fedavg", action="store_true", help="leave out the whole study")
    arguments = parser.parse_args()

    studies = {name: study for name, study in STUDIES.items() if "fedavg" in name or not arguments.only_fedavg}
    run = ["-m", "fedstudy", "run", arguments.study.absolute(), "--out", "results"]
    commands = {IMPORTS: ["-c", "import pandas, sklearn, matplotlib.pyplot"]}
    commands |= {name: run + changes for name, (changes, _) in studies.items()}
    _, *turns = ({name: seconds(command) for name, command in commands.items()} for _ in range(arguments.runs + 1))

    wall, processor = ({name: median(turn[name][at] for turn in turns) for name in commands} for at in (0, 1))
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f}; medians of {arguments.runs} runs")
    print(f"{'':<42}{'Wall':>8}{'Processor':>12}")
    for name in commands:
        line = f"{name:<42}{wall[name]:>6.2f} s{processor[name]:>10.2f} s"
        if name in studies:
            _, other = studies[name]
            line += f"   {wall[name] / wall[other]:.2f} times as long as {other}"
        print(line)


if __name__ == "__main__":
    main()
