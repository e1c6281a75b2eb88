"""Times a whole `fedstudy run`, report included, against a plain PyTorch loop that does the same training.

    python benchmarks/registry_speed.py STUDY.toml [--plain-repeats 2]

STUDY is the registry study: an mlp with focal loss and Adam, and the arms local, pooled, transfer and fedavg.
The plain loop is timed on a few repeats and scaled to the study's number. It is given every advantage: its
imports, data and preprocessing are not timed, it slices tensors instead of using a DataLoader, it trains
transfer's source only once, and it runs on whichever number of threads is faster.
"""

import argparse
import copy
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from fedstudy import load_study
from fedstudy.arrays import pick, stack
from fedstudy.data.cohort.splits import Pool, Splits
from fedstudy.data.records import Part
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.runner.planning.plan import plan


class PlainStudy:
    def __init__(self, path):
        planned = plan(load_study(path))
        self.variant = variant = planned.study.variants[0]
        self.arm = variant.arms["fedavg"]
        self.pipeline = Pipeline(variant.schema, self.arm.preprocess)
        self.sites = {
            name: Splits(name, cohort, variant.evaluation, variant.origin.seed, place=0)
            for name, cohort in planned.simulations[0]._cohorts.items()
        }
        self.largest = max(self.sites, key=lambda name: len(self.sites[name].cohort.records))

    def fitted(self, rows):
        states = stack([self.pipeline.unfitted()])
        for step in self.pipeline.steps():
            states = step.fit(states, lambda states, step=step: stack([step.summarise(pick(states, 0), rows)]))
        return self.pipeline.finished(pick(states, 0))

    def prepare(self, trial):
        """Tensors by (whose preprocessing, site, part), on fedstudy's own splits."""
        tensors = {}
        pool = Pool(list(self.sites.values()), self.variant.evaluation, 0)
        for owner, holder in (self.sites | {"shared": pool}).items():
            state = self.fitted(holder.rows(trial, Part.TRAIN))
            for site, splits in self.sites.items():
                for part in (Part.TRAIN, Part.TEST):
                    rows = splits.rows(trial, part)
                    groups = rows.groups if part == Part.TRAIN and owner in (site, "shared") else None
                    features = self.pipeline.apply(state, rows.features, groups)
                    tensors[owner, site, part] = torch.tensor(features).float(), torch.tensor(rows.labels).float()
        return tensors

    def network(self):
        layers, width = [], self.pipeline.width
        for units in self.arm.model.hidden:
            layers += [nn.Linear(width, units), nn.ReLU()]
            width = units
        return nn.Sequential(*layers, nn.Linear(width, 1))

    def train(self, start, features, labels, epochs):
        network, training = copy.deepcopy(start), self.arm.training
        optimiser = torch.optim.Adam(network.parameters(), lr=training.learning_rate)
        entropy = nn.BCEWithLogitsLoss(reduction="none")
        for _ in range(epochs):
            for batch in torch.randperm(len(labels)).split(training.batch_size):
                optimiser.zero_grad()
                losses = entropy(network(features[batch])[:, 0], labels[batch])
                ((1 - torch.exp(-losses)) ** training.gamma * losses).mean().backward()
                optimiser.step()
        return network

    def repeat(self, tensors):
        """Each arm's AUROC, as the mean over sites."""
        training, start, source = self.arm.training, self.network(), self.largest
        local = {site: self.train(start, *tensors[site, site, Part.TRAIN], training.epochs) for site in self.sites}
        tuned = {
            site: self.train(local[source], *tensors[source, site, Part.TRAIN], training.epochs)
            for site in self.sites
            if site != source
        }
        shards = [tensors["shared", site, Part.TRAIN] for site in self.sites]
        pooled = self.train(start, *map(torch.cat, zip(*shards, strict=True)), training.epochs)
        shared, total = copy.deepcopy(start), sum(len(labels) for _, labels in shards)
        for _ in range(training.rounds):
            states = [
                (len(shard[1]), self.train(shared, *shard, training.local_epochs).state_dict()) for shard in shards
            ]
            shared.load_state_dict({key: sum(n * state[key] for n, state in states) / total for key in states[0][1]})

        arms = {
            "local": {site: (local[site], site) for site in self.sites},
            "pooled": dict.fromkeys(self.sites, (pooled, "shared")),
            "transfer": {site: (tuned.get(site, local[source]), source) for site in self.sites},
            "fedavg": dict.fromkeys(self.sites, (shared, "shared")),
        }
        found = {}
        for arm, models in arms.items():
            tests = [(network, *tensors[owner, site, Part.TEST]) for site, (network, owner) in models.items()]
            aurocs = [roc_auc_score(labels, network(features).detach()) for network, features, labels in tests]
            found[arm] = np.average(aurocs, weights=[len(labels) for *_, labels in tests])
        return found

    def use_faster_threads(self, tensors):
        def seconds(threads):
            torch.set_num_threads(threads)
            began = time.perf_counter()
            self.train(self.network(), *tensors["shared", self.largest, Part.TRAIN], 5)
            return time.perf_counter() - began

        most = torch.get_num_threads()
        seconds(most)  # warms up
        torch.set_num_threads(min({1, most}, key=seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("--plain-repeats", type=int, default=2)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fedstudy", "run", arguments.study, "--out", out], check=True)
        ours = time.perf_counter() - began
        metrics = pd.read_csv(Path(out) / "metrics.csv").query("site == 'mean' and metric == 'auroc'")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6

    torch.manual_seed(0)
    study = PlainStudy(arguments.study)
    trials = study.variant.evaluation.trials()
    prepared = [study.prepare(trial) for trial in trials[: arguments.plain_repeats]]
    study.use_faster_threads(prepared[0])
    began = time.perf_counter()
    aurocs = pd.DataFrame([study.repeat(tensors) for tensors in prepared]).mean()
    each = (time.perf_counter() - began) / len(prepared)

    same_splits = metrics[metrics["repeat"] < len(prepared)]
    table = {
        f"fedstudy, {len(trials)} repeats": metrics.groupby("method")["value"].mean(),
        f"fedstudy, first {len(prepared)}": same_splits.groupby("method")["value"].mean(),
        f"plain, first {len(prepared)}": aurocs,
    }
    print("\nMean AUROC", pd.DataFrame(table).round(3), sep="\n")
    print(f"\nfedstudy: {ours:.0f} s for the whole command, {peak:.2f} GB at most")
    print(
        f"plain loop: {each:.1f} s a repeat over {len(prepared)}, so {each * len(trials):.0f} s scaled to {len(trials)}"
    )
    print(f"fedstudy is {each * len(trials) / ours:.1f} times faster")


if __name__ == "__main__":
    main()
