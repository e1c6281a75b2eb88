"""Trains one arm of a picture study without some slides or patients, and scores its saved model on those.

    python benchmarks/unseen_groups.py STUDY.toml MANIFEST COLUMN [--arm fedavg] [--folds 5] [--always GROUP]...
        [--set KEY=VALUE]...

MANIFEST has the columns `path`, `label` and COLUMN. The groups are sorted and dealt into the folds in turn, so nothing
is drawn. Those named by `--always` stay in training, as one that holds all of a class must.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import tomlkit


def fedstudy(folder, *arguments):
    subprocess.run([sys.executable, "-m", "fedstudy", *arguments], cwd=folder, check=True, stdout=sys.stderr)


def predicted(given, trained, unseen):
    """The class of each unseen picture, in order."""
    study = tomlkit.parse(given.study.read_text(encoding="utf-8")).unwrap()
    study |= {"methods": {given.arm: study["methods"][given.arm]}, "explain": {"methods": []}}
    study["source"]["path"] = "trained.csv"
    study.pop("vary", None)
    study.pop("select", None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")
        trained[["path", "label"]].to_csv(folder / "trained.csv", index=False)
        unseen[["path"]].to_csv(folder / "unseen.csv", index=False)
        fedstudy(folder, "run", "study.toml", *(f"--set={change}" for change in given.set))
        fedstudy(folder, "predict", f"results/models/main/{given.arm}", "unseen.csv")
        return pd.read_csv(folder / "predictions.csv", dtype=str)["predicted"].to_numpy()


def main(given):
    table = pd.read_csv(given.manifest, dtype=str)
    table["path"] = [given.manifest.absolute().parent / path for path in table["path"]]
    groups, scored = sorted(set(table[given.column]) - set(given.always)), []
    for fold in range(given.folds):
        out = table[given.column].isin(groups[fold :: given.folds])
        unseen = table[out].assign(right=predicted(given, table[~out], table[out]) == table["label"][out])
        print(f"Fold {fold + 1}: {unseen['right'].mean():.3f} of {len(unseen)} pictures", flush=True)
        scored.append(unseen)
    every = pd.concat(scored)
    for by in ("label", given.column):
        accuracy = every.groupby(by)["right"].agg(pictures="size", right="sum", accuracy="mean")
        print(accuracy.sort_values("accuracy").to_string(float_format="{:.3f}".format))
    print(f"Accuracy: {every['right'].mean():.3f} of {len(every)} pictures")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("column")
    parser.add_argument("--arm", default="fedavg")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--always", action="append", default=[], metavar="GROUP")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    main(parser.parse_args())
