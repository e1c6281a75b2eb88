"""Files that fedstudy 0.1.0 wrote, as record_release.py packed them, in today's hands."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hospitals import Hospitals
from studies import train

import fedstudy
from fedstudy import transport
from fedstudy.cli.main import app
from fedstudy.federation.failure import Failure, SiteError
from fedstudy.federation.remote import Address, Begin, Ready, Remote
from fedstudy.federation.store import Checkpoints, Store
from fedstudy.federation.wire import decode, other_version
from fedstudy.hospital import ledger, peers
from fedstudy.hospital.consent.approval import approvals, withdraw
from fedstudy.hospital.consent.approval_status import studies
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.log import audit
from fedstudy.hospital.log.logbook import verification
from fedstudy.hospital.log.runs import account, listed_runs
from fedstudy.hospital.policy import read_policy
from fedstudy.problems import RunError, StudyError
from fedstudy.results.run_record import read_record
from fedstudy.study.differences import differences
from fedstudy.study.study_upgrades import as_read_by, variant_1_to_2
from fedstudy.version import VERSION

ARCHIVE = Path(__file__).with_name("0.1.0.zip")
SITES = ("north", "south", "west")


@pytest.fixture
def old(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path / "old")
    for path in (tmp_path / "old").rglob("approval.json"):
        path.write_text(path.read_text().replace("{folder}", str(tmp_path / "old")))
    return tmp_path / "old"


@pytest.fixture
def sites(old, tmp_path):
    """The old kits, behind today's handlers."""
    sites = Hospitals(tmp_path / "new")
    sites.folder, sites.study = old, old / "study.toml"
    sites.kits = {site: old / "hub" / "kits" / site for site in SITES}
    for site in SITES:
        sites.restart(site)
    return sites


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_the_archive_holds_no_private_key():
    with zipfile.ZipFile(ARCHIVE) as archive:
        names = archive.namelist()
        assert "hub/kits/north/flare/client.crt" in names
        assert [name for name in names if name.endswith(".key") or b"PRIVATE KEY" in archive.read(name)] == []


@pytest.mark.parametrize("name", ["study", "cells", "cohorts", "own_files", "registry", "scans", "scenarios", "tissue"])
def test_every_key_and_default_that_has_changed_has_its_upgrade(old, name):
    """If this fails, add the key to study/upgrades.py."""
    stored = json.loads((old / "settings" / f"{name}.json").read_text())
    stored["variants"] = {key: variant_1_to_2(variant) for key, variant in stored["variants"].items()}
    today = as_read_by("0.1.0", fedstudy.load_study(old / "settings" / f"{name}.toml")).resolved()
    assert differences(stored, today) == []
    for key, variant in stored["variants"].items():
        assert keys(variant) == keys(today["variants"][key])


def keys(table):
    return {name: keys(inner) if isinstance(inner, dict) and name != "base" else None for name, inner in table.items()}


@pytest.mark.parametrize("name", ["simulated", "real", "selected"])
def test_results_open_whole_and_keep_the_settings_that_they_were_run_with(old, name):
    results, record = fedstudy.load_results(old / name), read_record(old / name)
    assert isinstance(results, fedstudy.Results) and record.version == "0.1.0"
    for path in (old / name).glob("*.csv"):
        assert len(getattr(results, path.stem)) == len(pd.read_csv(path))
    privacy = record.study["variants"]["main"]["privacy"]
    assert (privacy["secure_sum"], privacy["min_rows"], privacy["min_count"]) == (False, 1, 1)


@pytest.mark.parametrize("name", ["real", pytest.param("selected", marks=pytest.mark.slow)])
def test_the_report_is_rebuilt_and_says_which_release_made_the_results(old, name):
    app(["report", str(old / name)], standalone_mode=False)
    page = (old / name / "report.html").read_text(encoding="utf-8")
    assert "fedstudy 0.1.0 made these results" in page and "The analysis used fedstudy 0.1.0" in page


@pytest.mark.parametrize(("study", "name"), [("study.toml", "simulated"), ("selecting.toml", "selected")])
def test_a_finished_simulation_is_run_again_without_training_and_takes_new_prose(old, study, name):
    before = contents(old / name)
    train(old / study, old / name)
    assert contents(old / name) == before
    train(old / study, old / name, {"about.aim": "In other words."})
    record = read_record(old / name)
    assert record.study["about"] == {"aim": "In other words."} and record.version == "0.1.0"
    assert sum("0.1.0 made these" in notice.text for notice in record.variants["main"].notices) == 1
    assert {path.name for path, content in contents(old / name).items() if content != before[path]} == {"run.json"}
    for key, value in {"privacy.secure_sum": True, "privacy.min_count": 5, "evaluation.subgroups": "sex"}.items():
        with pytest.raises(StudyError, match=f"another study, which differs in {key}"):
            train(old / study, old / name, {key: value})


@pytest.mark.slow
def test_a_finished_run_across_hospitals_takes_new_prose_without_them(old):
    command = ["run", old / "study.toml", "--hub", old / "hub", "--out", old / "real", "--wait", 0]
    app([*map(str, command), "--set", "about.aim=In other words."], standalone_mode=False)
    assert "In other words." in (old / "real" / "report.html").read_text(encoding="utf-8")
    assert len(fedstudy.run(old / "study.toml", old / "real", hub=old / "hub", wait=0).summary)
    assert "is whole" in verification(old / "hub" / "kits" / "north", "north", old / "real")


def test_an_unfinished_run_is_not_resumed_and_loses_nothing(old):
    before = contents(old / "unfinished")
    assert any(path.suffix == ".safetensors" and "coordinator" in path.parts for path in before)
    with pytest.raises(StudyError, match=f"fedstudy 0.1.0 began this run, and {VERSION} cannot finish it"):
        train(old / "study.toml", old / "unfinished")
    assert contents(old / "unfinished") == before


@pytest.mark.parametrize("kind", [Store, Checkpoints])
def test_no_store_or_checkpoint_of_another_release_is_read(old, kind):
    Checkpoints(old / "work").save("name", Failure(code="error"))
    (path,) = (old / "work").iterdir()
    assert kind(old / "work").find("name", Failure) == Failure(code="error")
    shutil.copy(old / "reply.safetensors", path)
    with pytest.raises(RunError, match=r"fedstudy 0\.1\.0 began the work"):
        kind(old / "work").find("name", Failure)


def test_the_hub_and_a_kits_own_files_open(old):
    hub, kit = transport.read_hub(old / "hub"), old / "hub" / "kits" / "north"
    assert tuple(hub.sites) == SITES and transport.hub_of(kit) == transport.HubName.of(hub)
    assert (ledger.spent(kit)[0], set(peers.pinned(kit)), read_policy(kit).max_trials) == (2, {"south", "west"}, 50)


def test_a_hub_names_each_site_of_the_earlier_release(old, sites):
    reply = (old / "reply.safetensors").read_bytes()
    sites.exchange = lambda requests: ((site, reply) for site in requests)
    with pytest.raises(StudyError) as caught:
        sites.plan()
    assert [problem.cause for problem in caught.value.problems] == [
        f"Site {site} runs fedstudy 0.1.0, and the hub runs {VERSION}." for site in SITES
    ]


def test_a_site_names_a_hub_of_the_earlier_release_in_words_that_it_knows(old, sites):
    reply = sites.handlers["north"].handle((old / "request.safetensors").read_bytes())
    assert decode(reply, [Failure]) == decode((old / "reply.safetensors").read_bytes(), [Failure])
    mismatch = f"The hub runs fedstudy 0.1.0, and this site runs {VERSION}."
    assert other_version(reply) is None and mismatch in sites.told[-1]
    *_, last = audit.entries(sites.kits["north"])
    assert (last.event, last.note) == ("refused", mismatch)


@pytest.mark.parametrize("study", ["study.toml", "private.toml"])
def test_an_old_approval_covers_nothing(old, sites, study):
    sites.study, before = old / study, len(list(audit.entries(sites.kits["north"])))
    former = ["privacy.min_rows=1", "privacy.min_count=1", f"privacy.secure_sum={str(study != 'study.toml').lower()}"]
    for changes in ([], former):
        with pytest.raises(StudyError, match="Site north refused: it approved this study under an earlier version"):
            sites.plan(*changes)
    assert "privacy.min_count was 1, and is now 5. Approve it again." in "".join(sites.told)
    assert {entry.event for entry in list(audit.entries(sites.kits["north"]))[before:]} == {"refused"}


def test_an_old_approval_is_not_reached_by_its_old_hash(sites):
    approval = next(approvals(sites.kits["north"]))
    federation = Remote(sites, Address(approval.study, approval.title, "main", "", {}), secure_sum=False)
    with pytest.raises(SiteError, match="must approve it again"):
        dict(federation.replies({"north": Begin()}, Ready))


def test_old_approvals_are_listed_and_can_be_withdrawn(sites):
    kit = sites.kits["west"]
    listed = "\n".join(studies(kit))
    assert '"Relapse": no longer covered' in listed and '"Private relapse": withdrawn on' in listed
    assert "Aim: To predict." in listed and "privacy.secure_sum was false, and is now true." in listed
    withdraw(kit, next(approvals(kit)).study[:8], [])
    assert '"Relapse": withdrawn on' in "\n".join(studies(kit))
    with pytest.raises(StudyError, match="Site west refused: it has withdrawn"):
        sites.plan()


@pytest.mark.slow
def test_approving_again_shows_what_changed_keeps_the_salt_and_extends_the_log(old, sites):
    kit = sites.kits["north"]
    salt, log = next(approvals(kit)).source.salt, (kit / "audit.log").read_bytes()
    assert disclosure(sites.review("north"))["What has changed"][1:] == [
        "privacy.secure_sum was false, and is now true.",
        "privacy.min_rows was 1, and is now 10.",
        "privacy.min_count was 1, and is now 5.",
        f"fedstudy was 0.1.0, and is now {VERSION}.",
    ]
    # The archive has no identity.key, so each site has drawn another than its peers pinned.
    for own in sites.kits.values():
        (own / "peers.json").unlink()
    results = sites.approve().run()
    assert [one.source.salt for one in approvals(kit) if one.title == "Relapse"] == [salt, salt]
    assert (kit / "audit.log").read_bytes().startswith(log)
    assert all("is whole" in verification(kit, "north", folder) for folder in (old / "real", results.folder))
    assert len(re.findall('"Relapse": complete', "\n".join(listed_runs(kit)))) == 2


def test_the_log_tells_what_left_in_an_old_run_as_it_was_then(old):
    kit, run = old / "hub" / "kits" / "north", read_record(old / "real").run
    said = "\n".join(account(kit, run[:8]))
    assert "Name: Relapse" in said and "under fedstudy 0.1.0" in said and "Columns: outcome, age, dose" in said
    assert re.search(r"Table 1.* not masked\. Seen by the hub, and readers of the results", said)
    assert re.search(r"rare patient's values.*\(for odds\).* not masked\. Seen by the hub, which saw this site's", said)
    private = next(line.split()[1] for line in listed_runs(kit) if "Private relapse" in line)
    assert re.search(r"An update to the shared model.*replies, masked", "\n".join(account(kit, private)))


def test_the_staffs_commands_work_on_an_old_kit(old, capsys):
    def staff(command, *more):
        app(["site", command, str(old / "hub" / "kits" / "north"), *more], standalone_mode=False)
        return capsys.readouterr().out

    run = read_record(old / "real").run
    assert '"Relapse": no longer covered' in staff("studies") and "Released as sum" in staff("log")
    assert f"Run {run[:8]}" in staff("log", "--runs") and "What left" in staff("log", "--run", run)
    assert "is whole" in staff("log", "--verify", "--results", str(old / "real"))
    staff("withdraw", "Relapse", "--by", "Dr Okafor")
    assert "Withdrawn by Dr Okafor" in staff("studies")


def test_a_file_of_a_later_release_is_named_and_not_called_damaged(old):
    kit = old / "hub" / "kits" / "north"
    for path in (kit / "audit.log", next(kit.glob("studies/*/approval.json"))):
        path.write_text(re.sub(r'"format": ?1', '"format":9', path.read_text()))
    for action in (lambda: audit.verify(kit, {}), lambda: list(approvals(kit))):
        with pytest.raises(StudyError, match="A newer version of fedstudy wrote this"):
            action()
