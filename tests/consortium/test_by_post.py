"""From a proposal to results, with real commands and processes. No file is passed by hand after enrolment."""

import shutil
import signal
import tomllib
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest
from hospitals import write_sites
from pandas.testing import assert_frame_equal
from report.reading import parse, words
from studies import fedstudy, one, patients
from transport.processes import PATIENCE, Network, eventually

from fedstudy import api, load_model, load_results, load_study
from fedstudy.cli.main import app
from fedstudy.consortium.contacts import calling_on
from fedstudy.consortium.courier import visit
from fedstudy.consortium.jobs import job_of
from fedstudy.consortium.proposals import propose
from fedstudy.hospital.log import audit
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.returns import returned
from fedstudy.problems import StudyError
from fedstudy.transport import read_hub

pytestmark = pytest.mark.slow

SIZES = {"north": 150, "south": 120, "St. Olav": 100}
EXACT = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"local": {}, "exact": {}}}


class Consortium(Network):
    def __init__(self, folder):
        super().__init__(folder, list(SIZES))
        self.kits = {site: shutil.move(self.kit(site), folder / site) for site in SIZES}
        self.server = self.command("hub", "start", self.folder)
        self.sites = {site: self.command("site", "start", kit) for site, kit in self.kits.items()}
        for site in self.sites.values():
            site.says("Connected")

    def approve(self, study, name, sites=SIZES):
        for site in sites:
            self.awaits(site, name)
            version = inbox.proposal_named(self.kits[site], name).study
            say("site", "approve", self.kits[site], version, "--source", study.with_name(f"{site}.toml"), "--yes")

    def awaits(self, site, name):
        eventually(lambda: any(one.is_open and one.title == name for one in inbox.proposals(self.kits[site])))


def say(*arguments):
    """A command, without the time that Python takes to start."""
    app(list(map(str, arguments)), standalone_mode=False)


def ended(process):
    return process.popen.wait(4 * PATIENCE), process.output()


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    with closing(Consortium(tmp_path_factory.mktemp("by_post"))) as running:
        yield running


def generated(folder, name, **changes):
    return write_sites(folder, patients(SIZES), name=name, **EXACT | {"evaluation": {"repeats": 1}} | changes)


def test_a_study_is_declined_revised_approved_and_run_and_its_results_come_back(consortium, tmp_path, capsys):
    hub, kits, study = consortium.folder, consortium.kits, generated(tmp_path, "Relapse")
    say("hub", "propose", hub, study, "--note", "As we agreed in May.")
    assert capsys.readouterr().out.count("(online): has not decided") == 3
    sent = inbox.proposal_named(kits["south"], "relapse").file(kits["south"]).read_text()
    assert tomllib.loads(sent)["keys"] == {site: own_fingerprint(kit) for site, kit in kits.items()}
    assert "salt" in study.read_text() and "salt" not in sent and ".csv" not in sent

    consortium.approve(study, "Relapse", ["north"])
    say("site", "decline", kits["south"], "Relapse", "--reason", "We never record the dose.")
    consortium.server.says("south: declined: We never record the dose.")
    capsys.readouterr()
    with pytest.raises(StudyError, match="Site south declined: We never record the dose"):
        say("check", study, "--hub", hub)
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if "online" in line}
    assert rows["north"][1:6] == ["online", "0.2.0", "approved", "150", "about"] and rows["south"][3:] == ["declined"]

    columns = {name: column for name, column in tomllib.loads(sent)["data"]["columns"].items() if name != "dose"}
    study = generated(tmp_path, "Relapse", data={"columns": columns})
    run = consortium.run(study, tmp_path / "out", "--await-approvals")
    run.says("Waiting for north, south and St. Olav to approve")
    eventually(lambda: all(len(inbox.proposals(kit)) == 2 for kit in kits.values()))
    say("site", "inbox", kits["south"], "Relapse")
    read = capsys.readouterr().out
    assert "which this site declined: We never record the dose." in read and "data.columns.dose was" in read
    assert job_of(hub, tmp_path / "out").state == "awaiting approvals"
    with pytest.raises(StudyError, match="may no longer mean the version that you read"):
        say("site", "approve", kits["north"], "Relapse", "--source", study.with_name("north.toml"), "--yes")
    consortium.approve(study, "Relapse")
    assert capsys.readouterr().out.count("data.columns.dose was") == 3
    code, output = ended(run)
    assert code == 0, output

    results, table = load_results(tmp_path / "out"), patients(SIZES, gaps=0)
    assert (job_of(hub, results.folder).state, job_of(hub, results.folder).owed) == ("complete", [])
    for site, kit in kits.items():
        (back,) = returned(kit)
        assert (back.folder / "report.html").read_bytes() == (results.folder / "report.html").read_bytes()
        auroc = one(results.summary, method="exact", site=site, metric="auroc")["mean"]
        assert f"AUROC was {auroc:.3f} for exact" in words(parse(back.folder / "hospital.html"))
        (model,) = back.models
        assert_frame_equal(*(load_model(at).predict(table) for at in (model, results.folder / "models/main/exact")))
        say("site", "log", kit, "--verify", "--results", results.folder)
    events = [entry.event for entry in audit.entries(kits["south"]) if entry.event not in ("answered", "pinned")]
    assert events == ["proposed", "declined", "proposed", "approved", "ended", "received"]

    found = api.check_hub(study, hub)
    cases = (patients(SIZES)["outcome"] == "yes").groupby(patients(SIZES)["hospital"]).sum()
    assert found.problems == []
    assert [(site.patients, site.events) for site in found.sites] == [(str(SIZES[at]), str(cases[at])) for at in SIZES]


def test_runs_queue_and_proposals_pass_while_one_is_under_way(consortium, tmp_path):
    hub, long = consortium.folder, {"model": {}, "training": {"rounds": 5_000}, "methods": {"fedavg": {}}}
    slow, quick = generated(tmp_path / "slow", "Slow", **long), generated(tmp_path / "quick", "Quick")
    say("hub", "propose", hub, slow)
    consortium.approve(slow, "Slow")
    first = consortium.run(slow, tmp_path / "first")
    eventually(lambda: (job := job_of(hub, tmp_path / "first")) and job.done > 0, first.output)

    second = consortium.run(quick, tmp_path / "second", "--await-approvals")
    consortium.approve(quick, "Quick")
    second.says("behind 1 other run")
    assert "A run is using the hub" in api.check_hub(quick, hub).problems[0].cause
    consortium.sites["south"].popen.send_signal(signal.SIGSTOP)
    try:
        first.says("Waiting for south, which seems to hang.")
        job = job_of(hub, tmp_path / "first")
        assert (job.hung, job.busy, job.detail) == (["south"], [], "Waiting for south, which seems to hang.")
    finally:
        consortium.sites["south"].popen.send_signal(signal.SIGCONT)
    eventually(lambda: job_of(hub, tmp_path / "first").hung == [])
    assert first.popen.poll() is None
    say("hub", "cancel", hub, tmp_path / "first")
    assert ended(first)[0] == 1 and job_of(hub, tmp_path / "first").state == "cancelled"
    assert ended(second)[0] == 0, second.output()

    # A run that is killed frees its place.
    again = consortium.run(job_of(hub, tmp_path / "first").file(hub), tmp_path / "first")
    eventually(
        lambda: job_of(hub, tmp_path / "first").done > 0 and job_of(hub, tmp_path / "first").is_live, again.output
    )
    again.end(signal.SIGKILL)
    assert job_of(hub, tmp_path / "first").state == "interrupted"
    assert api.check_hub(quick, hub, wait=PATIENCE).problems == []


def test_a_call_that_waited_for_its_turn_carries_what_was_proposed_meanwhile(consortium, tmp_path):
    hub, study = read_hub(consortium.folder), load_study(generated(tmp_path, "Meanwhile"))
    with ThreadPoolExecutor(1) as pool:
        with calling_on(hub, "north"):
            visiting = pool.submit(visit, hub, ["north"])
            assert not wait([visiting], timeout=1).done
            propose(hub, study)
        visiting.result()
    assert inbox.proposal_named(consortium.kits["north"], "Meanwhile").is_open
    say("hub", "retract", hub.folder, "Meanwhile")


def test_a_site_that_was_away_finds_the_proposal_when_it_is_back(consortium, tmp_path):
    hub, kit, study = consortium.folder, consortium.kits["south"], generated(tmp_path, "Later")
    consortium.sites["south"].end()
    eventually(lambda: not api.check_hub(study, hub).sites[1].online)
    done = fedstudy("hub", "propose", hub, study)
    assert "south (offline): has not received it" in done.stdout and "north (online): has not decided" in done.stdout
    consortium.sites["south"].start()
    consortium.sites["south"].says('The hub proposes "Later"')
    say("hub", "retract", hub, "later")
    eventually(lambda: "Later" not in [one.title for one in inbox.proposals(kit) if one.is_open])
