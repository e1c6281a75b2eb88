import hashlib
import json
import shutil

import pytest
from hospitals import Hospitals

from fedstudy.hospital.log import audit
from fedstudy.hospital.log.logbook import logbook, verification
from fedstudy.problems import StudyError


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    sites, sent = Hospitals(tmp_path_factory.mktemp("audit"), methods={"transfer": {}, "fedavg": {}}).approve(), []

    def listen(site, request, reply):
        if site == "north":
            entries = map(json.loads, (sites.kits[site] / "audit.log").read_bytes().splitlines())
            # Replies that leave together are logged one by one, in their order.
            sent.append((reply, [one for one in entries if one["event"] in ("answered", "ended")][len(sent)]))

    sites.listen = listen
    return sites.kits["north"], sites.run().folder, sent


@pytest.fixture
def kit(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "kit")


def test_each_reply_is_in_the_log_before_it_leaves(finished):
    kit, results, sent = finished
    assert len(sent) > 30
    for reply, entry in sent[:-1]:
        assert (entry["size"], entry["digest"]) == (len(reply), hashlib.sha256(reply).hexdigest())
    classes = {entry["task"]: entry.get("release") for _, entry in sent[:-1]}
    assert (classes["Describe"], classes["TrainRound"], classes["ReleasePredictor"]) == ("summary", "sum", "model")
    last = hashlib.sha256((kit / "audit.log").read_bytes().splitlines(keepends=True)[-1]).hexdigest()
    assert json.loads((results / "run.json").read_text())["audit"]["north"] == last
    assert verification(kit, "north", results).endswith(last)
    assert "Released as model: 2 replies" in "\n".join(logbook(kit))


CHANGES = {
    "an edited line": lambda lines: [*lines[:5], lines[5].replace(b'"time":"2', b'"time":"1'), *lines[6:]],
    "an edited last line": lambda lines: [*lines[:-1], lines[-1].replace(b"ended", b"failed")],
    "a removed line": lambda lines: lines[:5] + lines[6:],
    "a removed first line": lambda lines: lines[1:],
    "swapped lines": lambda lines: [lines[0], lines[2], lines[1], *lines[3:]],
    "a cut tail": lambda lines: lines[:-1],
    "a cut line": lambda lines: [*lines[:-1], lines[-1][:40]],
    "an empty file": lambda lines: [],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_log_fails_verification_also_after_more_is_written(kit, change):
    log = kit / "audit.log"
    log.write_bytes(b"".join(CHANGES[change](log.read_bytes().splitlines(keepends=True))))
    for _ in range(2):
        with pytest.raises(StudyError, match="fails verification"):
            audit.verify(kit, {})
        audit.append(kit, audit.Entry(event="refused"))


def test_a_log_that_was_rewritten_whole_fails_against_the_results(kit, finished):
    for name in ("audit.log", "audit.head"):
        (kit / name).unlink()
    with pytest.raises(StudyError, match="lacks the approval"):
        verification(kit, "north", None)
    audit.append(kit, audit.Entry(event="approved"))
    assert audit.verify(kit, {})[0] == 1
    with pytest.raises(StudyError, match="lacks the entry that"):
        verification(kit, "north", finished[1])


def test_a_kill_between_the_line_and_the_head_is_no_damage(kit):
    count, head = audit.verify(kit, {})[0], (kit / "audit.head").read_bytes()
    audit.append(kit, audit.Entry(event="refused"))
    (kit / "audit.head").write_bytes(head)
    assert audit.verify(kit, {})[0] == count + 1
    audit.append(kit, audit.Entry(event="refused"))
    assert audit.verify(kit, {})[0] == count + 2


def test_nothing_leaves_if_the_log_cannot_be_written(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}}).approve()
    (sites.kits["north"] / "audit.log").unlink()
    (sites.kits["north"] / "audit.log").mkdir()
    with pytest.raises(IsADirectoryError):
        sites.plan()
