"""`site log --run` tells an officer what left."""

import re
import shutil

import pytest
from hospitals import Hospitals
from studies import COLUMNS, patients

from fedstudy.federation.remote import Begin
from fedstudy.hospital.log import audit
from fedstudy.hospital.log.runs import account, listed_runs
from fedstudy.problems import StudyError
from fedstudy.results.run_record import read_record
from fedstudy.study.catalogue import TASKS

LEAVES = {task.__name__: task.leaves for task in (*TASKS, Begin)}
ONCE = {"evaluation": {"repeats": 1}, "about": {"aim": "To predict relapse."}}


def told(sites, *changes, out="deployed"):
    run = read_record(sites.approve(*changes).run(*changes, out=out).folder).run
    return run, "\n".join(account(sites.kits["north"], run[:8]))


def test_the_account_of_a_run_holds_all_that_left_and_needs_only_the_log(tmp_path):
    sites = Hospitals(tmp_path, methods={"fedavg": {}, "transfer": {}}, **ONCE)
    run, said = told(sites)
    kit = sites.kits["north"]
    for words in ("Name: A generated study", "Aim: To predict relapse.", "north.csv", "The records of 120 patients."):
        assert words in said
    assert "Columns: outcome, age, dose, sex, stage and patient." in said
    assert re.search(r"\(for fedavg\)\. \d+ replies, masked\. Seen by the hub, only in a total over 3 sites\.", said)
    assert re.search(r"\(for transfer\)\. 2 replies, not masked\. Seen by the hub, the other sites", said)
    # A site says that it takes part once for the planning and once for the run.
    assert "whether a class has under 5 patients here. 2 replies, not masked. Seen by the hub, and readers" in said
    left = [entry for entry in audit.entries(kit) if entry.release]
    assert sum(map(int, re.findall(r"(\d+) repl(?:y|ies), ", said))) == len(left)
    assert any(not entry.run for entry in left)
    assert all(entry.seen and bool(entry.leaves) == bool(LEAVES[entry.task]) for entry in left) and "{" not in said
    shutil.rmtree(kit / "studies")
    assert "\n".join(account(kit, run)) == said


@pytest.mark.parametrize(
    ("sizes", "change", "words"),
    [
        ("north south west", "privacy.secure_sum=false", "not masked. Seen by the hub, as this site's own part"),
        ("north south", "seed=0", "over 2 sites, from which the other site can work out this site's part"),
        ("north a b c", "methods.fedavg.participation=0.75", "totals over different sites can show this site's part"),
    ],
)
@pytest.mark.slow
def test_it_says_who_could_see_this_sites_part(tmp_path, sizes, change, words):
    table = patients(dict.fromkeys(sizes.split(), 80))
    sites = Hospitals(tmp_path, table, "require_secure_sum = false", methods={"fedavg": {}}, **ONCE)
    assert words in told(sites, change)[1]


@pytest.mark.parametrize(("size", "shown"), [(120, True), (4, False)])
@pytest.mark.slow
def test_it_says_what_did_leave_and_not_what_might_have(tmp_path, size, shown):
    sites = Hospitals(tmp_path, patients({"north": size, "south": 80, "west": 60}), **ONCE)
    said = told(sites)[1]
    assert [words in said for words in ("with its metrics", "with its loss", "its patient flow")] == [shown] * 3
    assert [words in said for words in ("but no result", "without its loss", "no Table 1")] == [not shown] * 3


@pytest.mark.slow
def test_it_says_how_many_were_held_back(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}}, **ONCE)
    assert "Held back" not in told(sites)[1]
    patients()[1:120].to_csv(tmp_path / "north.csv", index=False)
    assert "compared with an earlier one: 4 patients." in told(sites, out="again")[1]


def test_summaries_that_no_training_followed_are_listed_too(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}}, **ONCE)
    kit = sites.kits["north"]
    assert list(listed_runs(kit)) == ["This site has taken part in no run."]
    sites.approve().plan()
    run, _ = told(sites)
    asked, trained, _ = listed_runs(kit)
    assert "no training followed" in asked and trained.startswith(f"Run {run[:8]}") and ": complete" in trained
    assert "not masked. Seen by the hub, and readers" in "\n".join(account(kit, asked.split()[1]))
    with pytest.raises(StudyError, match="no such run"):
        list(account(kit, "zz"))


def test_a_kill_after_the_approval_of_a_very_wide_study_is_no_damage(tmp_path):
    terms = audit.Terms(title="", aim="", sites=[], file="", columns=list(COLUMNS) * 10_000, images=False)
    audit.append(tmp_path, audit.Entry(event="refused"))
    head = (tmp_path / "audit.head").read_bytes()
    audit.append(tmp_path, audit.Entry(event="approved", terms=terms))
    (tmp_path / "audit.head").write_bytes(head)
    audit.append(tmp_path, audit.Entry(event="refused"))
    assert audit.verify(tmp_path, {})[0] == 3
