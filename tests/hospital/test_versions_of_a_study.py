"""What an approval names, how a revised study is shown, and how consent to all its versions ends."""

import getpass
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hospitals import Hospitals

import fedstudy
from fedstudy import transport
from fedstudy.hospital.consent.approval import approvals, withdraw
from fedstudy.hospital.consent.approval_status import studies
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.log import audit
from fedstudy.problems import StudyError
from fedstudy.results.run_record import read_record
from fedstudy.runner.claim import reopen
from fedstudy.version import VERSION


def changes(review):
    return disclosure(review).get("What has changed", [])[1:]


def interrupted(sites):
    def interrupt(site, request, reply):
        if b'"round": 2' in request:
            raise KeyboardInterrupt

    sites.listen = interrupt
    with pytest.raises(KeyboardInterrupt):
        sites.run()
    sites.listen = lambda site, request, reply: None
    return sites


def test_a_revised_study_shows_what_changed_and_keeps_the_salt(tmp_path):
    sites = Hospitals(tmp_path, methods={"fedavg": {}}, about={"aim": "One"})
    (tmp_path / "north.toml").write_text('path = "north.csv"')
    assert "What has changed" not in disclosure(sites.review("north"))
    sites.approve(sites=["north"])
    assert changes(sites.review("north", 'about.funding="None"')) == ["Nothing has changed."]
    (tmp_path / "north.toml").write_text('path = "north.csv"\nmissing = ["?"]')
    revised = sites.review("north", 'about.aim="Two"', "training.rounds=4", 'data.columns.dose.unit="mg"')
    assert changes(revised) == [
        'about.aim was "One", and is now "Two".',
        'data.columns.dose.unit was not set, and is now "mg".',
        "methods.fedavg.training.rounds was 3, and is now 4.",
        'source.missing was [], and is now ["?"].',
    ]
    (first,) = approvals(sites.kits["north"])
    assert revised.draft.approval.source.salt == first.source.salt
    assert f"Other versions stay approved: {first.study[:16]}" in str(disclosure(revised)["This approval"])
    assert first.source.salt not in str(disclosure(revised))
    assert sites.review("north", 'name="Another"').draft.approval.source.salt != first.source.salt


@pytest.mark.slow
@pytest.mark.parametrize("how", ["name", "file", "hash"])
def test_withdrawal_ends_every_version_and_no_other_study(tmp_path, how):
    sites = Hospitals(tmp_path, methods={"majority": {}})
    versions = [[], ["seed=1"], ['name="a generated  Study"']]
    for each in (*versions, ['name="Another"']):
        sites.approve(*each)
    kit = sites.kits["north"]
    named = {"name": "A generated study", "file": str(sites.study), "hash": next(approvals(kit)).study[:8]}[how]
    assert len(withdraw(kit, named, [])) == 3
    for each in (*versions, ["seed=2"]):
        with pytest.raises(StudyError, match="north refused: it has withdrawn"):
            sites.plan(*each)
    assert sites.plan('name="Another"').summaries
    assert "and withdrawn on" in disclosure(sites.review("north", "seed=2"))["What has changed"][0]


def test_the_log_records_who_approved_and_who_withdrew(tmp_path, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    sites, login = Hospitals(tmp_path, methods={"majority": {}}), getpass.getuser()
    kit = sites.kits["north"]
    sites.review("north").draft.give(kit, "Dr Okafor")
    withdraw(kit, "A generated study", [])
    monkeypatch.setenv("SUDO_USER", "mlee")
    sites.approve("seed=1")
    assert [entry.by for entry in audit.entries(kit)] == [f"Dr Okafor (login {login})", login, "mlee"]
    listed = "\n".join(studies(kit))
    assert "by Dr Okafor" in listed and f"Withdrawn by {login}." in listed and "With: --set seed=1" in listed


def test_an_approval_is_for_one_hub_which_may_renew_its_kits(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}})
    first, other = (transport.init(tmp_path / name, "localhost", 8002, ["north"]) for name in ("first", "other"))

    def install(hub):
        shutil.copytree(hub.kit("north").folder, sites.kits["north"], dirs_exist_ok=True)

    install(first)
    assert f"Hub: {transport.HubName.of(first)}" in str(disclosure(sites.review("north"))["The study"])
    sites.approve()
    install(transport.renew(first.folder))
    assert sites.plan().summaries
    install(other)
    with pytest.raises(StudyError, match="north refused: it approved this study for another hub"):
        sites.plan()
    assert "no longer covered" in next(studies(sites.kits["north"]))
    assert changes(sites.review("north"))[0].startswith(f"The hub was {transport.HubName.of(first)}, and is now")
    assert sites.approve().plan().summaries


@pytest.mark.slow
def test_a_run_keeps_its_aim_until_it_is_complete(tmp_path):
    sites = interrupted(Hospitals(tmp_path, methods={"fedavg": {}}, about={"aim": "One"}).approve())
    with pytest.raises(StudyError, match=r"began this run under another about\.aim"):
        sites.approve('about.aim="Two"').run('about.aim="Two"')
    assert not reopen(tmp_path / "deployed", fedstudy.load_study(sites.study))
    folder = sites.run('about.funding="None"').folder
    assert reopen(folder, fedstudy.load_study(sites.study, {"about.aim": "Three"}))
    record = read_record(folder)
    assert (record.study["about"], record.study_hash) == ({"aim": "Three"}, fedstudy.load_study(sites.study).digest())


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("", "min_rows = 12"), ("min_rows = 12", "")])
def test_a_run_is_not_resumed_under_other_limits(tmp_path, before, after):
    sites = interrupted(Hospitals(tmp_path, methods={"fedavg": {}}, policy=before).approve())
    for kit in sites.kits.values():
        (kit / "policy.toml").write_text(after)
    with pytest.raises(StudyError, match=r"began under the hospitals' min_rows = 1[02] .* now need 1[02] and 5"):
        sites.run()


@pytest.mark.parametrize(("stages", "state"), [(1, "approved"), (2, "no longer covered")])
def test_an_approval_outlasts_an_upgrade_unless_its_candidates_combine(tmp_path, stages, state):
    select = [{"over": {"model.hidden": [[2], [3]]}}, {"over": {"training.rounds": [1, 2]}}][:stages]
    sites = Hospitals(tmp_path, methods={"fedavg": {}}, evaluation={"repeats": 1, "validation": 0.2}, select=select)
    kit = sites.approve(sites=["north"]).kits["north"]
    (record,) = kit.glob("studies/*/approval.json")
    record.write_text(record.read_text().replace(f'"{VERSION}"', '"0.1.9"'))
    assert next(studies(kit)) == f'"A generated study": {state}'


@pytest.mark.slow
def test_a_later_default_of_a_candidate_is_not_covered(tmp_path):
    """A copy of the package with another default stands for a later release."""
    kit = transport.init(tmp_path / "hub", "localhost", 8002, ["north"]).kit("north").folder
    select = {"over": {"model": [{"type": "logistic"}, {"type": "boosting"}]}}
    design = {"methods": {"exact": {}}, "evaluation": {"repeats": 1, "validation": 0.2}, "select": select}
    sites = Hospitals(tmp_path, model={"type": "logistic", "hidden": None}, **design)
    sites.kits["north"] = kit
    sites.approve(sites=["north"])
    later = shutil.copytree(Path(fedstudy.__file__).parent, tmp_path / "later" / "fedstudy")

    def listed():
        command, path = [sys.executable, "-m", "fedstudy", "site", "studies", kit], {"PYTHONPATH": str(later.parent)}
        return subprocess.run(command, env=os.environ | path, capture_output=True, text=True, check=True).stdout

    with (later / "version.py").open("a") as file:
        file.write('VERSION = "9.0.0"\n')
    assert '"A generated study": approved' in listed()
    with (later / "models" / "trees" / "boosting.py").open("a") as file:
        file.write('Boosting.model_fields["depth"].default = 11\nBoosting.model_rebuild(force=True)\n')
    said = listed()
    assert "no longer covered" in said and "chosen.exact.model.depth was" in said and "is now 11" in said
