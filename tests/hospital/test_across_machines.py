"""Real commands, processes and mutual TLS on loopback. One hub and four sites serve all of these tests."""

import shutil
import signal
import time
import tomllib
from contextlib import closing
from functools import partial

import pytest
import tomlkit
from frozen import network_file
from hospitals import assert_same_numbers, assert_same_selection, write_sites
from images import scan_study, tile_study
from pandas.testing import assert_frame_equal
from studies import NO_RULES, one, patients, train
from transport.processes import PATIENCE, Network, eventually

import fedstudy
from fedstudy.cli.main import app
from fedstudy.data.cohort.splits import Trial
from fedstudy.draft.demo.generated import write_phantoms, write_tiles
from fedstudy.evaluation.cohort.describe import Describe
from fedstudy.federation.failure import SiteError
from fedstudy.hospital import ledger
from fedstudy.hospital.log import audit
from fedstudy.problems import StudyError
from fedstudy.results.results_folder import load_results
from fedstudy.results.run_record import read_record
from fedstudy.runner.planning.deployment import deployed
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.study.loading.load import load_study

pytestmark = pytest.mark.slow

SITES = ["cleveland", "hungary", "switzerland", "long_beach"]
MARKER = "ZQXMARKER"


class Consortium(Network):
    def __init__(self, folder):
        super().__init__(folder, SITES)
        self.kits = {site: shutil.move(self.kit(site), folder / MARKER / site) for site in SITES}
        self.server = self.command("hub", "start", self.folder)
        self.sites = {site: self.command("site", "start", kit) for site, kit in self.kits.items()}
        for site in self.sites.values():
            site.says("Connected")

    def approve(self, study, *more, sites=SITES):
        for site in sites:
            staff("approve", self.kits[site], study, "--source", study.with_name(f"{site}.toml"), "--yes", *more)

    def answered(self, task, site=SITES[0]):
        return sum(bool(entry and entry.task == task) for entry in audit.entries(self.kits[site]))


def staff(*arguments):
    """A site's command, without the time that Python takes to start."""
    app(["site", *map(str, arguments)], standalone_mode=False)


def ended(process):
    return process.popen.wait(4 * PATIENCE), process.output()


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consortium")
    (folder / MARKER).mkdir()
    with closing(Consortium(folder)) as running:
        yield running


@pytest.fixture(autouse=True)
def _new_patients(consortium):
    """The same kits serve every test, and would hold back patients whom they remember."""
    for kit in consortium.kits.values():
        shutil.rmtree(kit / "cohorts", ignore_errors=True)


def generated(folder, name, table=None, size=60, **changes):
    table = patients(dict.fromkeys(SITES, size)) if table is None else table
    return write_sites(folder, table, name=name, **{"methods": {"fedavg": {}}, "evaluation": {"repeats": 1}} | changes)


def test_the_heart_study_with_trees_and_odds_ratios_gives_the_simulations_numbers(consortium, real_data, tmp_path):
    original = real_data.parent / "studies" / "heart.toml"
    document = tomllib.loads(original.read_text(encoding="utf-8"))
    document["methods"] |= {
        "trees": {"type": "incremental", "model": {"type": "boosting", "trees": 5, "dropout": 0.3}},
        "odds": {"type": "exact", "model": {"type": "logistic"}},
    }
    for site, keys in document["sites"].items():
        keys |= {"path": str(original.parent / keys["path"]), "salt": f"known only at {site}"}
        (tmp_path / f"{site}.toml").write_text(tomlkit.dumps(document["source"] | keys), encoding="utf-8")
    whole, bare = tmp_path / "whole.toml", tmp_path / "bare.toml"
    whole.write_text(tomlkit.dumps(document), encoding="utf-8")
    bare.write_text(tomlkit.dumps(document | {"source": {}, "sites": {site: {} for site in SITES}}), encoding="utf-8")

    consortium.approve(whole)
    run = consortium.run(bare, tmp_path / "deployed")
    simulated = train(whole)
    status, output = ended(run)
    assert status == 0 and "unavailable" in output, output
    deployed = load_results(tmp_path / "deployed")
    # Switzerland has 8 controls, so it withholds what would show their risks, and its loss curves.
    assert_same_numbers(simulated, deployed, withheld=True)
    assert deployed.metrics.query("method == 'fedavg' and metric == 'auroc'")["value"].notna().all()
    assert_frame_equal(deployed.coefficients, simulated.coefficients, check_exact=True)
    assert (deployed.folder / "report.html").exists()
    staff("log", consortium.kits["hungary"], "--verify", "--results", deployed.folder)


def imaging(consortium, folder, write, generate, source, size, policy, **changes):
    """Three sites with images of their own, under names that hold the marker. Gives both runs' results."""
    sites = {}
    for seed, site in enumerate(SITES[:3]):
        generate(folder / MARKER / site, size, seed=seed)
        sites[site] = source | {"path": f"{MARKER}/{site}/{source['path']}", "salt": f"known only at {site}"}
        (folder / f"{site}.toml").write_text(tomlkit.dumps(sites[site]), encoding="utf-8")
        (consortium.kits[site] / "policy.toml").write_text(policy)
    evaluation = {"test": 0.4, "validation": 0.2}
    study = write(folder, 0, source=None, simulate=None, sites=sites, evaluation=evaluation, **changes)
    try:
        consortium.approve(study, sites=sites)
        run = consortium.run(study, folder / "deployed")
        simulated = train(study)
        assert run.popen.wait(12 * PATIENCE) == 0, run.output()
    finally:
        for site in sites:
            (consortium.kits[site] / "policy.toml").unlink()
    deployed = load_results(folder / "deployed")
    assert_same_numbers(simulated, deployed)
    at_hub = [path for home in (deployed.folder, consortium.folder) for path in home.rglob("*") if path.is_file()]
    telling = (MARKER.encode(), b"P007_", b"P007.nii", b"\x89PNG\r\n", b"image/png")
    assert [path for path in at_hub if any(text in path.read_bytes() for text in telling)] == []
    pages = consortium.kits["hungary"].glob(
        f"studies/{fedstudy.load_study(study).digest()[:16]}/pictures/pictures.html"
    )
    return simulated, deployed, next(pages).read_text(encoding="utf-8")


def test_an_image_study_gives_the_simulations_numbers_and_its_pictures_stay_at_the_sites(consortium, tmp_path):
    simulated, deployed, page = imaging(
        consortium,
        tmp_path,
        tile_study,
        partial(write_tiles, each=1),
        {"path": ".", "patient_pattern": r"^P\d+"},
        size=60,
        policy="",
        model={"head": [8], "dropout": 0.2},
        training={"rounds": 2, "keep_best": "loss", "augment": "histology"},
        methods={"local": {}, "fedavg": {}},
        select={"method": "fedavg", "over": {"preprocess.size": [24, 32]}, "set": {"training.rounds": 1}},
        explain={"methods": ["gradcam", "lime"], "samples": 50},
        privacy=None,
    )
    assert_same_selection(simulated, deployed)
    assert "LIME: kept" in page and "test rows at hungary" in page and "cleveland" not in page


def test_a_scan_study_with_an_ensemble_gives_the_simulations_numbers(consortium, tmp_path):
    simulated, deployed, page = imaging(
        consortium,
        tmp_path,
        scan_study,
        write_phantoms,
        {"path": "manifest.csv"},
        size=30,
        policy=tomlkit.dumps(NO_RULES),
        preprocess={"spacing": 3.0, "size": 16},
        training={"batch_size": 12, "augment": "basic"},
        methods={"fedavg": {}, "ensemble": {"epochs": 1, "freeze": 4, "weights": "local"}},
        explain={"methods": ["hirescam"]},
    )
    assert_frame_equal(simulated.ensemble, deployed.ensemble, check_exact=True)
    assert "Central slices" in page and "HiResCAM of a scan" in page


def test_adapters_behind_an_exact_head_give_the_simulations_numbers(consortium, tmp_path):
    simulated, deployed, _ = imaging(
        consortium,
        tmp_path,
        tile_study,
        partial(write_tiles, each=1),
        {"path": ".", "patient_pattern": r"^P\d+"},
        size=60,
        policy="allow_wide_fits = true",
        model={"weights": network_file(tmp_path).name, "head_start": "exact", "adapters": 2},
        training={"rounds": 2, "warmup": 0.25, "schedule": "cosine"},
        methods={"local": {}, "fedavg": {}},
        privacy=None,
    )
    real, same = (read_record(one.folder).devices["main"] for one in (deployed, simulated))
    assert real == same and {use.work for use in real["hungary"]} == {"embedding", "training", "scoring"}
    asked = [
        one for one in audit.entries(consortium.kits["hungary"]) if one and one.run == read_record(deployed.folder).run
    ]
    of_head = {(one.task, one.masked) for one in asked if one.arm == "head of fedavg" and one.release == "sum"}
    assert ("SumLosses", True) in of_head and all(masked for _, masked in of_head) and "SumRows" not in dict(of_head)
    assert max(one.size for one in asked if one.task == "TrainRound") < network_file(tmp_path).stat().st_size / 10


def test_a_site_refuses_and_says_why(consortium, tmp_path, capsys):
    study = generated(tmp_path, "Refused")
    consortium.approve(study, "--set", "seed=1", sites=["hungary"])
    consortium.approve(study, "--expires", "2020-01-01", sites=["switzerland"])
    consortium.approve(study, sites=["long_beach"])
    staff("withdraw", consortium.kits["long_beach"], study)
    status, output = ended(consortium.run(study, tmp_path / "out"))
    assert status == 2 and "Traceback" not in output
    for site, why in zip(SITES, ["not approved", "has changed", "expired", "withdrawn"], strict=True):
        assert why in output.split(f"Site {site} refused: ")[1].splitlines()[0]
        assert why in consortium.sites[site].output().split("Refused: ")[-1]
    capsys.readouterr()
    staff("log", consortium.kits["switzerland"])
    assert "refused" in capsys.readouterr().out

    changes = {"methods": {"transfer": {}}, "evaluation": {"repeats": 2}}
    study, policy = generated(tmp_path, "Against policy", **changes), consortium.kits["hungary"] / "policy.toml"
    consortium.approve(study)
    rules = ["allow_models = false", "max_trials = 1", "max_epsilon = 9"]
    try:
        for rule in rules:
            policy.write_text(rule)
            with pytest.raises(StudyError, match=f"Site hungary refused: .*{rule.split()[0]}"):
                fedstudy.run(study, tmp_path / "out", hub=consortium.folder, wait=PATIENCE)
    finally:
        policy.unlink()
    assert not (tmp_path / "out").exists()

    with deployed(load_study(study), consortium.folder, PATIENCE, lambda *_: None) as deployment:
        federation = deployment.open(plan_deployed(deployment).summaries[0], run="0" * 32)
        with pytest.raises(SiteError, match="Site hungary refused: the task is outside the study"):
            federation.ask({"hungary": Describe(trials=[Trial(2, 0, 0)])})
    assert "it names another trial" in consortium.sites["hungary"].output()


def test_a_marker_in_ids_file_names_and_errors_never_reaches_the_hub(consortium, tmp_path):
    table = patients(dict.fromkeys(SITES, 60))
    study = generated(
        tmp_path / MARKER, "Marked", table.assign(patient=MARKER + table["patient"]), methods={"transfer": {}}
    )
    consortium.approve(study)
    at_hub, kit = tmp_path / "hub side", consortium.kits["hungary"]
    at_hub.mkdir()
    shutil.copy(study, at_hub)
    runs = [consortium.run(at_hub / study.name, at_hub / "whole")]
    assert ended(runs[-1])[0] == 0

    # A full disk, say. The error's text names a folder of the site's.
    (stores,) = (path.parent / "runs" for path in kit.glob("studies/*/approval.json") if "Marked" in path.read_text())
    shutil.rmtree(stores)
    stores.symlink_to(tmp_path / MARKER / "hungary.csv")
    data = tmp_path / MARKER / "cleveland.csv"
    runs.append(consortium.run(at_hub / study.name, at_hub / "failed"))
    status, output = ended(runs[-1])
    assert status == 1 and "Site hungary failed: it met an error" in output
    data.unlink()
    runs.append(consortium.run(at_hub / study.name, at_hub / "failed"))
    status, output = ended(runs[-1])
    assert status == 2 and "Site cleveland refused: it cannot read its data" in output
    assert "cleveland.csv" in (consortium.kits["cleveland"] / "errors.log").read_text()
    assert MARKER in (kit / "errors.log").read_text().split("NotADirectoryError")[-1]

    files = [path for folder in (at_hub, consortium.folder) for path in folder.rglob("*") if path.is_file()]
    files = [path for path in files if path.name != study.name] + [one.log for one in (consortium.server, *runs)]
    secrets = [MARKER, "cleveland.csv", "hungary.csv", "NotADirectory", "the salt of", str(kit)]
    assert len(files) > 30
    assert [(path, text) for path in files for text in secrets if text.encode() in path.read_bytes()] == []


def test_killing_a_site_the_hub_and_the_run_ends_in_the_unbroken_numbers(consortium, tmp_path):
    changes = {"methods": {"scaffold": {}}, "privacy": {"secure_sum": True}}
    study = generated(
        tmp_path, "Killed", size=120, training={"rounds": 120, "local_epochs": 1, "optimizer": "sgd"}, **changes
    )
    consortium.approve(study)
    run = consortium.run(study, tmp_path / "out")

    def further():
        reached = consortium.answered("ScaffoldRound")
        eventually(lambda: consortium.answered("ScaffoldRound") > reached + 3, run.output)

    for victim, shown in ((consortium.sites["hungary"], "hungary, which is offline"), (consortium.server, "the hub")):
        further()
        victim.end(signal.SIGKILL)
        run.says(f"Waiting for {shown}")
        victim.start()
    further()
    assert run.end(signal.SIGKILL) == -signal.SIGKILL
    run.start()
    further()
    assert run.end(signal.SIGINT) == 1 and "The same command resumes" in run.output()
    run.start()
    unbroken = train(study, tmp_path / "unbroken")
    assert ended(run)[0] == 0, run.output()
    assert_same_numbers(unbroken, load_results(tmp_path / "out"))
    assert consortium.answered("ScaffoldRound") < 135
    assert all(
        entry.masked
        for entry in audit.entries(consortium.kits["hungary"])
        if entry.task == "ScaffoldRound" and entry.release
    )
    assert all(audit.verify(kit, {})[0] > 240 for kit in consortium.kits.values())


def test_a_private_run_reports_opacus_epsilon_and_is_charged_once_despite_a_restart(consortium, tmp_path):
    from opacus.accountants import RDPAccountant

    data = {"columns": {"age": {"type": "number", "range": [20, 100]}}}
    study = generated(tmp_path, "Private", data=data, training={"rounds": 10}, privacy={"dp": {"epsilon": 3.0}})
    consortium.approve(study)
    reached, run = consortium.answered("TrainRound"), consortium.run(study, tmp_path / "out")
    eventually(lambda: consortium.answered("TrainRound") > reached + 3, run.output)
    consortium.sites["cleveland"].end(signal.SIGKILL)
    consortium.sites["cleveland"].start()
    assert ended(run)[0] == 0, run.output()
    spent, accountant = one(load_results(tmp_path / "out").privacy, site="cleveland"), RDPAccountant()
    # 48 training rows are three batches of 16, in each of 20 epochs.
    accountant.history = [(spent["noise_multiplier"], 1 / 3, 60)]
    assert spent["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-9) and spent["epsilon"] <= 3
    assert ledger.spent(consortium.kits["cleveland"]) == (3, 1e-5)


def test_a_site_that_stays_dead_is_named_and_the_others_stop_cleanly(consortium, tmp_path):
    study = generated(tmp_path, "Dead", training={"rounds": 5_000})
    consortium.approve(study)
    reached, run = consortium.answered("TrainRound"), consortium.run(study, tmp_path / "out", "--wait", 1)
    eventually(lambda: consortium.answered("TrainRound") > reached, run.output)
    consortium.sites["switzerland"].end(signal.SIGKILL)
    died = time.monotonic()
    status, output = ended(run)
    assert status == 1 and "Site switzerland is offline" in output and time.monotonic() - died < 30
    assert [consortium.sites["hungary"].end(signal.SIGINT), consortium.sites["cleveland"].end()] == [0, 0]
