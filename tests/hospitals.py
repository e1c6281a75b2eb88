"""Real sites without the network: each has a kit on disk, and all bytes go through its handler."""

import tomlkit
from studies import patients

from fedstudy.data.schema import Schema
from fedstudy.federation.trips.bundle import pairs
from fedstudy.hospital.handler import Handler
from fedstudy.results.results_folder import load_results
from fedstudy.results.run_record import read_record
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.loading.document import parse_changes, read_toml
from fedstudy.study.loading.load import load_study
from fedstudy.testing.local_kits import LocalKits
from fedstudy.testing.sample_study import write_sites

__all__ = ["write_sites"]


class Hospitals(LocalKits):
    def __init__(self, *arguments, **changes):
        super().__init__(*arguments, **changes)
        self.told, self.listen = [], lambda site, request, reply: None
        for site in self.kits:
            self.restart(site)

    @classmethod
    def of_study(cls, study, policy=""):
        """For a study that is written already, with each site's source in it."""
        sources = read_toml(study)["sites"]
        hospitals = cls(study.parent / "hospitals", patients(dict.fromkeys(sources, 30)), policy)
        hospitals.study = study
        for site, source in sources.items():
            source = source | {"path": str(study.parent / source["path"])}
            (hospitals.folder / f"{site}.toml").write_text(tomlkit.dumps(source), encoding="utf-8")
        return hospitals

    def exchange(self, requests):
        for site, reply in super().exchange(requests):
            for _, request, answer in pairs(requests[site], reply):
                self.listen(site, request, answer)
            yield site, reply

    def restart(self, site):
        self.handlers[site] = Handler(self.kits[site], self.told.append)

    def plan(self, *changes):
        return plan_deployed(Deployment(load_study(self.study, parse_changes(list(changes))), self))

    def federation(self, run="a" * 32):
        """With the summary of the sites."""
        plan = self.plan()
        return plan.deployment.open(plan.summaries[0], run), plan.summaries[0]

    def run(self, *changes, out="deployed"):
        run_plan(self.plan(*changes), self.folder / out)
        return load_results(self.folder / out)


def approximate_metrics(deployed):
    return deployed.metrics.query("site == 'mean' and note.str.startswith('approximate')")["metric"].unique()


def of_all_records(results):
    """The metrics whose overall value is not a mean over sites."""
    variants = read_record(results.folder).study["variants"].values()
    metrics = (Schema.model_validate(variant["data"]).outcome.metrics for variant in variants)
    return [name for own in metrics for name, metric in own.items() if metric.overall == "records"]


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
        real, same = shared(getattr(deployed, name)), shared(getattr(simulated, name))
        # Some overall figures are of all records. Real sites add those up in other cells, which changes the rounding.
        summed = (real["site"] == "mean") & real.get("metric", real["site"]).isin(of_all_records(deployed))
        assert_frame_equal(real[~summed], same[~summed], check_exact=True)
        assert_frame_equal(real[summed], same[summed], rtol=1e-9, atol=0)


def assert_same_selection(simulated, deployed):
    """Real sites give the figures over all records from cells of scores."""
    from pandas.testing import assert_frame_equal

    rough = [f"test_{metric}" for metric in approximate_metrics(deployed)]
    assert "test_auroc" not in rough
    assert_frame_equal(simulated.selection.drop(columns=rough), deployed.selection.drop(columns=rough))
    assert_frame_equal(simulated.selection[["test_auprc"]], deployed.selection[["test_auprc"]], atol=0.03)
