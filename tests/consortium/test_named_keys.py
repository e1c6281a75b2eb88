"""A study names its sites' keys, and the coordinator's own file still finds what was proposed."""

import pytest
import tomlkit
from hospitals import Hospitals, write_sites

from fedstudy import load_study, transport
from fedstudy.consortium.approvals import await_approvals
from fedstudy.consortium.contacts import Contact, contact_file, contact_of, remove_site
from fedstudy.consortium.proposals import as_proposed, offers, propose, retract
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.hospital.post.letters import Standing
from fedstudy.problems import StudyError
from fedstudy.study.differences import differences

EXACT = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"exact": {}}}
KEYS = {site: " ".join([digit * 4] * 8) for site, digit in zip(("north", "south", "west"), "abc", strict=True)}


@pytest.fixture
def study(tmp_path):
    return write_sites(tmp_path / "study", evaluation={"repeats": 1}, **EXACT)


@pytest.fixture
def hub(tmp_path):
    """West has never been online."""
    made = transport.Hub(folder=tmp_path / "hub", host="localhost", port=1, sites=dict.fromkeys(KEYS, "2030-01-01"))
    made.save()
    for site in ("north", "south"):
        Contact(key=KEYS[site]).write(contact_file(made, site))
    return made


def test_keys_are_in_the_hash_however_they_are_typed(study):
    plain, named = load_study(study), load_study(study, {"keys": KEYS})
    typed = {"WEST": "C" * 32, "south": ":".join(["bb"] * 16), "north": f" {KEYS['north']} "}
    assert load_study(study, {"keys": typed}).digest() == named.digest() == plain.with_keys(KEYS).digest()
    assert plain.digest() != named.digest() and "keys" not in plain.resolved()
    assert [one.key for one in differences(plain.approvable(), named.approvable())] == [f"keys.{at}" for at in KEYS]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys.nort": KEYS["north"]}, 'Did you mean "north"'),
        ({"keys.north": KEYS["north"][:-1]}, "not a key's fingerprint"),
        ({"keys.north": 7}, "not a key's fingerprint"),
        ({"keys.north": KEYS["north"], "keys.North": KEYS["south"]}, "same site"),
        ({"keys.north": KEYS["north"], "keys.south": KEYS["north"]}, "north has the same key"),
        ({"vary": {"keys.north": [KEYS["north"], KEYS["south"]]}}, "one key in every variant"),
    ],
)
def test_a_mistake_in_the_keys_is_named(study, changes, message):
    with pytest.raises(StudyError, match=message):
        load_study(study, changes)


def test_a_proposal_names_the_known_keys_and_the_original_file_finds_it(hub, study):
    original = load_study(study)
    assert as_proposed(hub.folder, original) is original
    first = propose(hub, original)
    assert first.keys == tomlkit.loads(first.letter(hub).text)["keys"] == {at: KEYS[at] for at in ("north", "south")}
    Contact(key=KEYS["west"]).write(contact_file(hub, "west"))
    assert as_proposed(hub.folder, original).digest() == load_study(first.file(hub)).digest() == first.study
    assert as_proposed(hub.folder, other := load_study(study, {"seed": 5})) is other

    second = propose(hub, original)
    assert (second.version, second.keys, as_proposed(hub.folder, original).digest()) == (2, KEYS, second.study)
    retract(hub, original.name)
    assert as_proposed(hub.folder, original) is original
    for site, key in KEYS.items():
        Contact(key=key, studies={second.study: Standing(state="approved")}).write(contact_file(hub, site))
    assert as_proposed(hub.folder, original).digest() == second.study


def test_a_run_awaits_the_approvals_of_the_study_with_its_keys(hub, study):
    def approve(lacking):
        approved = {offers(hub)[0].study: Standing(state="approved")}
        for site in lacking:
            Contact(key=KEYS[site], studies=approved).write(contact_file(hub, site))

    assert await_approvals(hub, load_study(study), approve).digest() == offers(hub)[0].study
    assert len(offers(hub)) == 1 and list(offers(hub)[0].keys) == ["north", "south"]


def test_a_key_that_a_site_no_longer_has_is_not_proposed_or_waited_for(hub, study):
    propose(hub, load_study(study))
    Contact(key="0" * 39).write(contact_file(hub, "south"))
    stale = as_proposed(hub.folder, load_study(study))
    for attempt in (lambda: propose(hub, stale), lambda: await_approvals(hub, stale, pytest.fail)):
        with pytest.raises(StudyError, match="for site south, which reports 000"):
            attempt()
    remove_site(hub.folder, "South")
    assert contact_of(hub, "south").key is None


@pytest.mark.slow
def test_a_run_is_resumed_under_the_keys_that_it_began_with(hub, tmp_path):
    sites = Hospitals(tmp_path / "sites", evaluation={"repeats": 1}, **EXACT)
    changes = [f'keys.{site}="{own_fingerprint(kit)}"' for site, kit in sites.kits.items()]
    out = sites.approve(*changes).run(*changes).folder
    propose(hub, original := load_study(sites.study))
    assert as_proposed(hub.folder, original, out).keys == {at: own_fingerprint(kit) for at, kit in sites.kits.items()}
    assert sum("The study names it." in line for line in sites.told) == 6
