"""Across real hospitals, time is round trips. Tasks that share one are still checked and logged one by one."""

import hashlib

import pytest
from hospitals import Hospitals, assert_same_numbers
from studies import patients, train

from fedstudy.federation.failure import Failure
from fedstudy.federation.remote import Request
from fedstudy.federation.trips.bundle import bundled, unbundled
from fedstudy.federation.wire import as_array, decode, encode
from fedstudy.hospital.consent.approval import withdraw
from fedstudy.hospital.log import audit
from fedstudy.hospital.log.runs import account_of, logged_runs
from fedstudy.methods.alone import Progress, TrainAlone
from fedstudy.methods.standing import AskStanding, Standing

EXACT = {"model": {"type": "logistic"}}
ROUNDS = 10


class Counted(Hospitals):
    trips = 0

    def exchange(self, requests):
        self.trips += 1
        return super().exchange(requests)


def trips_of(folder, methods, **evaluation):
    table = patients({"north": 150, "south": 130, "west": 120})
    keys = {"training": {"rounds": ROUNDS}, "evaluation": {"repeats": 1} | evaluation}
    sites = Counted(folder, table, methods=methods, **keys).approve()
    sites.run()
    return sites.trips


@pytest.mark.slow
def test_the_main_methods_together_take_no_more_trips_than_the_longest(tmp_path):
    assert trips_of(tmp_path, {"local": {}, "fedavg": {}, "exact": EXACT}) <= 30 + ROUNDS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "evaluation", "most"),
    [
        ("local", {}, 18),
        ("transfer", {}, 21),
        ("incremental", {}, 40),
        ("fedbn", {}, 32 + ROUNDS),
        ("exact", {}, 35),
        ("exact", {"leave_one_site_out": True}, 37),
    ],
)
def test_each_method_keeps_under_its_ceiling(tmp_path, method, evaluation, most):
    assert trips_of(tmp_path, {method: EXACT if method == "exact" else {}}, **evaluation) <= most


@pytest.mark.slow
def test_a_round_that_shares_a_trip_with_a_review_stops_where_the_simulation_does(tmp_path):
    training = {"rounds": 12, "keep_best": "loss", "patience": 5, "learning_rate": 0.1}
    methods = {"fedavg": {}, "local": {}, "ditto": {}}
    sites = Hospitals(tmp_path, methods=methods, training=training, evaluation={"validation": 0.25}).approve()
    simulated = train(sites.study)
    assert 2 < simulated.history.query("method == 'fedavg'")["round"].max() < 12
    assert_same_numbers(simulated, sites.run())


@pytest.mark.slow
def test_a_site_that_restarts_between_shared_trips_changes_no_number(tmp_path):
    sites = Hospitals(tmp_path, methods={"fedavg": {}, "fedprox": {}, "exact": EXACT}).approve()
    unbroken, seen = sites.run(out="unbroken"), []

    def restart(site, request, reply):
        seen.extend([site] * (site == "south" and b"TrainRound" in request))
        if site == "south" and len(seen) == 3:
            sites.restart(site)

    sites.listen = restart
    assert sites.run().metrics.equals(unbroken.metrics) and len(seen) > 6


@pytest.fixture
def north(tmp_path):
    """Hospitals, and a function that addresses a task of the arm `local` to the first."""
    sites, sent = Hospitals(tmp_path, methods={"local": {}}, evaluation={"repeats": 1}).approve(), []
    federation, summary = sites.federation()
    trials = summary.variant.evaluation.trials()
    sites.listen = lambda site, request, reply: sent.append(decode(request, [Request]))
    federation.ask({"north": AskStanding(arm="local", trials=trials)})

    def addressed(kind, arm="local", **fields):
        return encode(sent[0].model_copy(update={"message": as_array(kind(arm=arm, trials=trials, **fields))}))

    return sites, addressed


TRAINING = {"round": 1, "rounds": 3, "epochs": 6, "borrowed": None, "screened": False}


def test_each_part_of_a_bundle_is_admitted_and_logged_by_itself(north):
    sites, addressed = north
    parts = {"": addressed(AskStanding), "1": addressed(AskStanding, "other"), "2": addressed(TrainAlone, **TRAINING)}
    replies = list(unbundled(sites.handlers["north"].handle(bundled(parts))).values())
    assert decode(replies[0], [Standing]).alone and decode(replies[2], [Progress]).round == 3
    assert decode(replies[1], [Failure]).code == "outside-study"
    logged = list(audit.entries(sites.kits["north"]))[-3:]
    assert [(one.event, bool(one.leaves)) for one in logged] == [
        ("answered", True),
        ("refused", False),
        ("answered", True),
    ]
    assert [one.digest for one in logged] == [hashlib.sha256(one).hexdigest() for one in replies]
    assert list(unbundled(sites.handlers["north"].handle(bundled(parts))).values()) == replies


def _withdraw(sites):
    withdraw(sites.kits["north"], "A generated study", [])


def _raise_min_count(sites):
    (sites.kits["north"] / "policy.toml").write_text("min_count = 8")


def _remove_a_patient(sites):
    table = sites.folder / "north.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize(
    ("change", "code"), [(_withdraw, "withdrawn"), (_raise_min_count, "stricter"), (_remove_a_patient, "data-changed")]
)
def test_no_part_leaves_if_consent_policy_or_data_change_while_a_later_one_runs(north, change, code):
    sites, addressed = north
    parts = {"": addressed(AskStanding), "1": addressed(TrainAlone, **TRAINING)}
    handler, looks = sites.handlers["north"], []
    handler.handle(bundled({"1": parts[""]}), lambda: looks.append(1))
    first = len(looks)

    def changing():
        looks.append(1)
        if len(looks) == 2 * first + 1:
            change(sites)

    replies = unbundled(handler.handle(bundled({"2": parts[""], "3": parts["1"]}), changing))
    assert [decode(one, [Failure]).code for one in replies.values()] == [code] * 2
    assert [one.event for one in audit.entries(sites.kits["north"])][-2:] == ["refused"] * 2


@pytest.mark.slow
def test_a_harmless_edit_of_the_policy_during_a_masked_round_changes_no_number(tmp_path):
    sites = Hospitals(tmp_path, methods={"fedavg": {}, "fedprox": {}}, evaluation={"repeats": 1}).approve()
    unbroken, handle, policy = (
        sites.run(out="unbroken"),
        sites.handlers["north"].handle,
        sites.kits["north"] / "policy.toml",
    )

    def edit():
        if not policy.read_text():
            policy.write_text("max_trials = 50")

    sites.handlers["north"].handle = lambda request: handle(request, edit if b"TrainRound" in request else bool)
    assert sites.run().metrics.equals(unbroken.metrics)
    said = account_of(sites.kits["north"], logged_runs(sites.kits["north"])[-1])["What left"]
    # The other arm's part of the bundle began after the edit.
    assert said[-1] == "The site gave no reply to 1 request: its masks were out of date, as they are after a restart."
