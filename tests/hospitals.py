"""Real sites without the network: each has a kit on disk, and all bytes go through its handler."""

import tomlkit
from studies import patients, write_study

from fedstudy.hospital.consent.review import review
from fedstudy.hospital.handler import Handler
from fedstudy.results.results_folder import read_results
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.loading.document import parse_changes
from fedstudy.study.loading.load import load_study


def write_sites(folder, table=None, **changes):
    """A study whose sites have a file each, and beside each file a source file with the same salt."""
    table = patients() if table is None else table
    folder.mkdir(parents=True, exist_ok=True)
    sites = {}
    for name, own in table.groupby("hospital", sort=False):
        own.to_csv(folder / f"{name}.csv", index=False)
        sites[name] = {"path": f"{name}.csv", "salt": f"the salt of {name}"}
        (folder / f"{name}.toml").write_text(tomlkit.dumps(sites[name]), encoding="utf-8")
    return write_study(folder, table, source=None, simulate=None, sites=sites, **changes)


class Hospitals:
    def __init__(self, folder, table=None, policy="", **changes):
        self.folder, self.study = folder, write_sites(folder, table, **changes)
        self.kits = {name: folder / "kits" / name for name in load_study(self.study).variants[0].origin.sites}
        for kit in self.kits.values():
            kit.mkdir(parents=True)
            (kit / "policy.toml").write_text(policy)
        self.told, self.listen = [], lambda site, request, reply: None
        self.handlers = {name: Handler(kit, self.told.append) for name, kit in self.kits.items()}

    def review(self, site, *changes, expires=None):
        return review(self.kits[site], site, self.study, list(changes), self.folder / f"{site}.toml", expires)

    def approve(self, *changes, sites=None, expires=None):
        for site in sites or self.kits:
            self.review(site, *changes, expires=expires).draft.give(self.kits[site])
        return self

    def restart(self, site):
        self.handlers[site] = Handler(self.kits[site], self.told.append)

    def exchange(self, requests):
        # Last first, since replies may come in any order.
        for site, request in reversed(requests.items()):
            reply = self.handlers[site].handle(request)
            self.listen(site, request, reply)
            yield site, reply

    def plan(self, *changes):
        return plan_deployed(Deployment(load_study(self.study, parse_changes(list(changes))), self))

    def federation(self, run="a" * 32):
        """With the survey."""
        plan = self.plan()
        return plan.deployment.open(plan.summaries[0], run), plan.summaries[0]

    def run(self, *changes, out="deployed"):
        run_plan(self.plan(*changes), self.folder / out)
        return read_results(self.folder / out)


def approximate_metrics(deployed):
    return deployed.metrics.query("site == 'mean' and note.str.startswith('approximate')")["metric"].unique()


def assert_same_numbers(simulated, deployed, without=("pooled",), withheld=False):
    """Exactly, bar overall figures from cells of scores. If some are `withheld`, then the metrics that are shown."""
    from pandas.testing import assert_frame_equal

    def shared(table):
        kept = table[(table["site"] != "all") & ~table["method"].isin(without)]
        if "metric" in kept:
            kept = kept[(kept["site"] != "mean") | ~kept["metric"].isin(merged)]
        return kept.reset_index(drop=True)

    merged = approximate_metrics(deployed)

    assert shared(deployed.metrics)["value"].notna().sum() > 50
    if withheld:
        real, same = shared(deployed.metrics), shared(simulated.metrics)
        shown = real["value"].notna()
        assert_frame_equal(real[shown], same[shown], check_exact=True)
        assert 0.85 < shown.mean() < 1 and real["note"][~shown].ne("").all()
        return
    for name in ("metrics", "summary", "history", "thresholds"):
        assert_frame_equal(shared(getattr(deployed, name)), shared(getattr(simulated, name)), check_exact=True)


def assert_same_selection(simulated, deployed):
    """Real sites give the figures over all records from cells of scores."""
    from pandas.testing import assert_frame_equal

    rough = [f"test_{metric}" for metric in approximate_metrics(deployed)]
    assert "test_auroc" not in rough
    assert_frame_equal(simulated.selection.drop(columns=rough), deployed.selection.drop(columns=rough))
    assert_frame_equal(simulated.selection[["test_auprc"]], deployed.selection[["test_auprc"]], atol=0.03)
