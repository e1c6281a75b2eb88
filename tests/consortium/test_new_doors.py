"""What a hub cannot make a site do by post, by naming keys, or by sending it results."""

import json
import tomllib

import numpy as np
import pytest
import tomlkit
from hospitals import Hospitals
from report.reading import parse, words
from studies import patients

from fedstudy import load_study
from fedstudy.consortium.sending_back import send_back
from fedstudy.federation.failure import Failure, SiteError
from fedstudy.federation.remote import Begin, SharedModel, Tables
from fedstudy.federation.wire import decode, encode
from fedstudy.hospital import peers
from fedstudy.hospital.consent.approval import approvals, withdraw
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.consent.review import review
from fedstudy.hospital.log import audit
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.letterbox import Letterbox
from fedstudy.hospital.post.letters import MOST_OPEN, GivenCard, Poll, Proposed, Standings
from fedstudy.hospital.post.reading import outline
from fedstudy.hospital.post.returns import returned
from fedstudy.problems import StudyError
from fedstudy.results.run_record import read_record
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.study.shared_document import shared, without_sources

EXACT = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"exact": {}}}


@pytest.fixture
def sites(tmp_path):
    return Hospitals(tmp_path, evaluation={"repeats": 1}, **EXACT)


def post(kit, letter):
    return decode(Letterbox(kit).handle(encode(letter)), [Standings, Failure])


def proposed(sites, document=None, **fields):
    study = load_study(sites.study)
    text = tomlkit.dumps(shared(study.document) | (document or {}))
    letter = Proposed(**{"study": study.digest(), "title": study.name, "note": "", "text": text} | fields)
    assert post(sites.kits["north"], letter).studies[letter.study].state == "waiting"
    return inbox.proposals(sites.kits["north"])[-1]


def reviewed(sites, proposal):
    return review(sites.kits["north"], "north", proposal, [], sites.folder / "north.toml", None)


def test_a_proposal_is_no_approval(sites):
    kit, proposal = sites.kits["north"], proposed(sites)
    with pytest.raises(StudyError, match="north refused: it has not approved"):
        sites.plan()
    assert list(approvals(kit)) == [] and "age: a number" in outline(kit, "north", proposal)["What it needs"]
    reviewed(sites, proposal).draft.give(kit)
    assert sites.approve(sites=["south", "west"]).plan().summaries[0].sites["north"].people == 120


def test_a_sites_last_word_stands(sites):
    kit, proposal = sites.kits["north"], proposed(sites)

    def told():
        return str(post(kit, Poll(studies=[proposal.study])).studies[proposal.study])

    inbox.decline(kit, proposal, " Too many columns. ", by="Dr Okafor")
    proposed_again = Proposed(study=proposal.study, title="Another", note="Please.", text="name = 'Another'")
    post(kit, proposed_again)
    assert told() == "declined: Too many columns." and b"Okafor" not in Letterbox(kit).handle(encode(proposed_again))
    assert (inbox.proposals(kit)[0].title, inbox.proposals(kit)[0].note) == (proposal.title, "Please.")
    reviewed(sites, proposal).draft.give(kit)
    assert told() == "approved"
    with pytest.raises(StudyError, match="Withdraw it first"):
        inbox.decline(kit, proposal, "No.")
    withdraw(kit, proposal.title, [])
    assert told() == "withdrew its approval"


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"source": {"path": "/data/everyone.csv"}}, "names a source or a folder"),
        ({"source": {"url": "sqlite://", "query": "SELECT 1"}}, "names a source or a folder"),
        ({"sites": {"north": {"salt": "known"}, "south": {}, "west": {}}}, "names a source or a folder"),
        ({"variants": {"main": {"sites.north.exclude": "none.csv"}}}, "names a source or a folder"),
        ({"vary": {"sites.north": [{"salt": "known"}]}}, "names a source or a folder"),
        ({"methods": {"old": {"type": "given", "saved": "../../studies"}}}, "names a source or a folder"),
        ({"evaluation": {"repeats": 50}}, "does not have the hash"),
    ],
)
def test_a_proposal_is_the_study_that_it_claims_and_names_nothing_here(sites, document, cause):
    proposal = proposed(sites, document)
    for opening in (lambda: outline(sites.kits["north"], "north", proposal), lambda: reviewed(sites, proposal)):
        with pytest.raises(StudyError, match=cause):
            opening()


def keys_of(sites, **others):
    own = {site: peers.own_fingerprint(kit) for site, kit in sites.kits.items()}
    return [f'keys.{site}="{key}"' for site, key in (own | others).items() if key]


def test_a_site_approves_no_study_that_names_another_key_for_it_or_for_a_peer_that_it_knows(sites):
    with pytest.raises(StudyError, match=r"keys.north: The study names the key 0000 .* for this site"):
        sites.review("north", *keys_of(sites, north="0" * 32))
    terms = " ".join(disclosure(sites.review("north", *keys_of(sites, west=None)))["This approval"])
    assert "names the keys of south, and" in terms and "It names no key for west." in terms
    peers.pin(sites.kits["north"], "South", "1" * 64)
    with pytest.raises(StudyError, match=r"keys.south: .* is pinned"):
        sites.review("north", *keys_of(sites))


def test_a_hub_cannot_slip_in_its_own_key_even_in_the_first_sum(sites):
    changes = keys_of(sites)
    sites.approve(*changes)
    # The hub plays west itself, with a key of its own.
    (sites.kits["west"] / "identity.key").unlink()
    sites.restart("west")
    with pytest.raises(SiteError, match="north refused: another site's key for secure sums is not the one"):
        sites.run(*changes)
    for site in ("north", "south"):
        assert "west" not in peers.pinned(sites.kits[site])
        assert not [entry for entry in audit.entries(sites.kits[site]) if entry.release == "sum"]


def test_no_source_path_or_salt_is_in_what_is_sent():
    document = tomllib.loads("""
        source.path = "/data/all.csv"
        sites."St. Olav" = { path = "/data/olav.csv", salt = "secret", columns.age.from = "ALDER" }
        data.columns.source.type = "number"
        methods.transfer.source = "largest"
        model.weights = "/home/me/start.safetensors"
        vary."model.weights" = ["/home/me/one.pt", "imagenet"]
        variants.late = { "source.sheet" = 2, 'sites."St. Olav".salt' = "other", seed = 1 }
    """)
    assert without_sources(document)["model"] == document["model"]
    assert shared(document) == {
        "sites": {"St. Olav": {}},
        "data": document["data"],
        "methods": document["methods"],
        "model": {"weights": "start.safetensors"},
        "vary": {"model.weights": ["one.pt", "imagenet"]},
        "variants": {"late": {"seed": 1}},
    }


def test_a_proposal_writes_only_in_its_own_folder(sites):
    names = ["..", "../../..", "/tmp", ".", ""]
    before = set(sites.folder.rglob("*"))
    proposal = proposed(sites, cards=[GivenCard(arm=arm, folder=at, text="{}") for arm in names[:-1] for at in names])
    written = [path for path in set(sites.folder.rglob("*")) - before if path.name == "model.json"]
    home = proposal.file(sites.kits["north"]).parent / "given"
    assert written and all(len(path.resolve().relative_to(home).parts) == 3 for path in written)


def test_a_proposal_that_cannot_be_kept_or_read_leaves_nothing_and_stops_nothing(sites):
    kit, cards = sites.kits["north"], [GivenCard(arm="old", folder="long" * 80, text="{}")]
    assert isinstance(post(kit, Proposed(study="1" * 64, title="A", note="", text="", cards=cards)), Failure)
    assert list((kit / "inbox").iterdir()) == []
    with pytest.raises(StudyError):
        outline(kit, "north", proposed(sites, text=".".join("a" * 2_000) + " = 1"))


def test_every_note_is_logged_and_a_version_that_returns_is_the_newest(sites):
    kit, first = sites.kits["north"], proposed(sites, note="For discussion.")
    for note in ("For discussion.", "Ethics approved."):
        proposed(sites, note=note)
    assert [entry.note.partition(": ")[2] for entry in audit.entries(kit)] == ["For discussion.", "Ethics approved."]
    second = proposed(sites, study="2" * 64)
    for study in (second.study, first.study):
        post(kit, Poll(studies=[study], all_open=True))
    assert inbox.earlier(kit, inbox.proposal_named(kit, first.title)).study == second.study


def test_the_inbox_has_a_limit_and_the_post_takes_no_task(sites, monkeypatch):
    kit = sites.kits["north"]
    assert post(kit, Begin()) == Failure(code="unknown-task")
    assert MOST_OPEN == 100
    monkeypatch.setattr(inbox, "MOST_OPEN", 2)
    monkeypatch.setattr(inbox, "_MOST_KEPT", 3)
    letters = [Proposed(study=digit * 64, title=digit, note="", text="") for digit in "12345"]
    assert [isinstance(post(kit, letter), Failure) for letter in letters[:3]] == [False, False, True]
    post(kit, Poll(studies=[], all_open=True))
    for letter in letters[3:]:
        post(kit, letter)
    assert [(one.title, one.is_open) for one in inbox.proposals(kit)] == [("2", False), ("4", True), ("5", True)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    table = patients({"north": 120, "south": 80, "<b>west": 60})
    sites = Hospitals(tmp_path_factory.mktemp("finished"), table, evaluation={"repeats": 1}, **EXACT).approve()
    return sites, sites.run().folder, Deployment(load_study(sites.study), sites)


def tell(finished, message, run=None):
    _, out, deployment = finished
    refusals = deployment.tell(deployment.study.variants[0], run or read_record(out).run, ["north"], message)
    return refusals["north"].code if refusals else None


def as_bytes(content):
    return np.frombuffer(content if isinstance(content, bytes) else json.dumps(content).encode(), dtype=np.uint8)


def test_results_must_be_those_of_a_run_that_ended_here_under_the_approved_settings(finished):
    record = json.loads((finished[1] / "run.json").read_bytes())
    assert tell(finished, Tables(record=as_bytes(record), tables={}), run="b" * 32) == "outside-study"
    record["study"]["variants"]["main"]["seed"] += 1
    assert tell(finished, Tables(record=as_bytes(record), tables={})) == "outside-study"
    files = {"card": as_bytes(b"<script>"), "weights": as_bytes(b"")}
    assert tell(finished, SharedModel(arm="../../policy.toml", **files)) == "outside-study"
    assert tell(finished, SharedModel(arm="exact", **files)) == "error"
    assert not list(finished[0].kits["north"].rglob("model.json")) and not returned(finished[0].kits["north"])


@pytest.mark.slow
def test_a_site_makes_its_own_pages_and_one_that_withdrew_gets_none(finished):
    sites, out, deployment = finished
    (out / "report.html").write_text("<script>alert(1)</script>")
    (out / "models/main/exact/card.html").write_text("<script>alert(1)</script>")
    withdraw(sites.kits["south"], deployment.study.name, [])
    failed = send_back(deployment, out, ["south", "<b>west"])
    assert {site: error.code for site, error in failed.items()} == {"south": "withdrawn"}
    (back,) = returned(sites.kits["<b>west"])
    assert not returned(sites.kits["south"]) and not list(back.folder.rglob("*.csv"))
    for page in back.folder.rglob("*.html"):
        assert parse(page).find(".//script") is None
    assert words(parse(back.folder / "hospital.html").find(".//h1")) == "<b>west: A generated study"
