import re
from fractions import Fraction
from typing import ClassVar

import numpy as np
import pytest
from consortium import Consortium, flat
from hospitals import Hospitals
from studies import NO_RULES, every_method, patients, train, write_study

from fedstudy.federation.coordinator import Coordinator
from fedstudy.federation.failure import Failure, RefusedError, SiteError
from fedstudy.federation.in_process import InProcess
from fedstudy.federation.secure_sum import FULL, Greet, Greeting, Mask, Masked, Masker, from_limbs
from fedstudy.federation.task import Sums, Task
from fedstudy.federation.wire import as_array, decode, encode
from fedstudy.hospital import peers
from fedstudy.preprocess.fit_pipeline import CountPatients
from fedstudy.problems import RunError, StudyError


class Give(Task[Sums]):
    release: ClassVar = "sum"

    def run(self, site):
        raise NotImplementedError


class Party:
    """Masks fixed numbers, as a site would."""

    def __init__(self, name, values, names, limbs):
        self.name, self.values, self.names, self.limbs, self.masker, self.sent = (
            name,
            values,
            names,
            limbs,
            Masker(),
            [],
        )

    def __call__(self, content):
        request = decode(content, [Greet, Mask])
        if isinstance(request, Greet):
            return encode(self.masker.greet())
        try:
            self.masker.admit(self.name, request, self.names, 3)
            self.sent.append(self.masker.mask(self.name, request, {"x": self.values}, self.limbs))
        except RefusedError as error:
            return encode(Failure(code=error.code))
        return encode(self.sent[-1])


class Wired(Coordinator):
    def __init__(self, sites):
        super().__init__(secure_sum=True)
        self.sites = sites

    def _exchange(self, requests):
        return ((site, self.sites[site](encode(request))) for site, request in requests.items())


def parties(values, limbs=4):
    names = [f"site{at}" for at in range(len(values))]
    each = {name: Party(name, own, names, limbs) for name, own in zip(names, values, strict=True)}
    federation = Wired(each)
    return list(each.values()), lambda: federation.total(dict.fromkeys(names, Give()))["x"]


@pytest.mark.parametrize(("limbs", "error"), [(4, 0), (2, 20 * 2.0**-49)])
def test_twenty_sites_with_values_from_a_millionth_to_a_million_give_the_exact_sum(limbs, error):
    rng = np.random.default_rng(0)
    values = rng.choice([-1, 1], (20, 3, 50)) * 10.0 ** (np.linspace(-6, 5.9, 50) + rng.uniform(0, 0.1, (20, 3, 50)))
    exact = np.array([float(sum(map(Fraction, column))) for column in values.reshape(20, -1).T]).reshape(3, 50)
    np.testing.assert_allclose(parties(values, limbs)[1](), exact, rtol=5e-16, atol=error)


@pytest.mark.parametrize("limbs", [2, 4])
def test_a_simulation_gets_the_very_same_total_without_masks(limbs):
    values = np.random.default_rng(1).normal(size=(5, 2_000)) * 10.0 ** np.linspace(-12, 6, 2_000)
    sites = {f"site{at}": lambda request, own=own: encode(Sums(arrays={"x": own})) for at, own in enumerate(values)}
    task = type("Give", (Give,), {"limbs": limbs, "__module__": __name__})()
    simulated = InProcess(sites, secure_sum=True).total(dict.fromkeys(sites, task))["x"]
    np.testing.assert_array_equal(simulated, parties(values, limbs)[1]())
    assert (simulated != values.sum(axis=0)).any()


def test_counts_come_back_whole_and_a_lone_number_keeps_its_shape():
    counts = np.array([[2**51 + 1, -7, 0], [2**51, 3, 0], [-1, 4, 0]])
    assert parties(counts)[1]().tolist() == [2**52, 0, 0]
    assert parties([np.array(0.5)] * 3)[1]().tolist() == 1.5


@pytest.mark.parametrize(("limbs", "largest"), [(4, 2.0**95 / 3), (2, 2.0**47 / 3)])
def test_a_number_too_large_is_refused_and_one_just_below_is_not(limbs, largest):
    below = np.full((3, 1), -0.999 * largest)
    assert parties(below, limbs)[1]() == pytest.approx(below.sum())
    with pytest.raises(SiteError, match="Site site1 failed: a number is too large"):
        parties(np.array([[0], [largest], [0]]), limbs)[1]()


def test_a_masked_reply_is_like_noise_and_new_each_time():
    values = np.tile(np.linspace(0, 1, 20_000), (3, 1))
    sites, total = parties(values)
    np.testing.assert_array_equal(total(), total())
    for site in sites:
        first, second = (reply.limbs["x"] for reply in site.sent)
        assert not (first == second).any()
        for seen in (from_limbs(first.copy()), from_limbs(first - second), *first):
            assert abs(np.corrcoef(seen, values[0])[0, 1]) < 0.05
        assert np.histogram(first, bins=10, range=(0, FULL))[0] == pytest.approx(np.full(10, 8_000), rel=0.08)
    two = from_limbs(sites[0].sent[0].limbs["x"] + sites[1].sent[0].limbs["x"])
    assert np.median(np.abs(two)) > 1e27


def test_a_site_that_restarts_aborts_the_attempt_and_the_next_has_new_masks():
    sites, total = parties(np.array([[1.0], [2.0], [4.0]]))
    assert total() == 7
    sites[2].masker = Masker()
    assert total() == 7
    assert [len(site.sent) for site in sites] == [3, 3, 2]
    assert len({reply.limbs["x"].tobytes() for reply in sites[0].sent}) == 3


def test_a_site_masks_an_attempt_once_among_three_real_peers_and_sends_no_sum_unmasked(tmp_path):
    federation, summary = Hospitals(tmp_path).approve().federation()
    task = CountPatients(arm="fedavg", trials=summary.variant.evaluation.trials())
    greetings = dict(federation.replies(dict.fromkeys(summary.sites, Greet()), Greeting))

    def ask(request):
        try:
            dict(federation.replies({"north": request}, Masked))
        except SiteError as error:
            return error.code
        return "masked"

    def masked(attempt, **others):
        return Mask(task=as_array(task), attempt=attempt, peers={"north": greetings["north"], **others})

    south, west = greetings["south"], greetings["west"]
    assert [ask(masked(1, south=south, west=west)) for _ in range(2)] == ["masked", "stale-keys"]
    unsafe = [task, masked(2, south=south), masked(3, south=south, west=south), masked(4, south=south, made_up=west)]
    assert list(map(ask, unsafe)) == ["unmasked"] * 4


@pytest.mark.slow
def test_every_method_gives_the_same_model_with_masks_off(tmp_path):
    study = write_study(tmp_path, methods=every_method(), evaluation={"repeats": 1}, privacy=NO_RULES)
    plain, secure = Consortium(study, work="plain", privacy__secure_sum=False), Consortium(study)
    for arm in plain.variant.arms:
        for site, predictor in plain.predictors(arm).items():
            masked = secure.predictors(arm)[site]
            np.testing.assert_allclose(flat(masked.preprocessing), flat(predictor.preprocessing), rtol=1e-9, atol=1e-12)
            np.testing.assert_allclose(flat(masked.weights), flat(predictor.weights), rtol=1e-6, atol=1e-9)


def sums_heard(sites):
    """The kinds of reply that hold sums for training, over a whole run."""
    kinds = set()

    def listen(site, request, reply):
        if not re.search(b'"kind": "(CountScores|WeighColumns)"', request):
            kinds.update(kind for kind in (b"Sums", b"Masked") if b'"%s"' % kind in reply)

    sites.listen = listen
    sites.approve().run()
    return kinds


def test_with_nothing_set_no_method_sends_a_sum_in_clear(tmp_path):
    assert sums_heard(Hospitals(tmp_path, methods=every_method(), evaluation={"repeats": 2})) == {b"Masked"}


def test_two_test_sites_are_scored_though_their_histograms_cannot_be_masked(tmp_path):
    evaluation = {"test": 0, "test_sites": ["d", "e"], "repeats": 1}
    changes = {"methods": {"fedavg": {}}, "evaluation": evaluation, "explain": {"methods": ["importance"]}}
    study = write_study(tmp_path, patients(dict.fromkeys("abcde", 40)), privacy=NO_RULES, **changes)
    plain, secure = train(study, changes={"privacy.secure_sum": False}), train(study, tmp_path / "secure")
    for table in ("metrics", "importance"):
        np.testing.assert_allclose(getattr(secure, table)["value"], getattr(plain, table)["value"], atol=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {"evaluation": {"repeats": 2, "test_sites": ["west"]}},
        {"evaluation": {"repeats": 1, "leave_one_site_out": True}},
        {"methods": {"fedavg": {"participation": 0.67}}},
    ],
    ids=["two sites", "one left out", "two drawn"],
)
@pytest.mark.slow
def test_two_sites_mask_their_sums_unless_a_policy_wants_three(tmp_path, changes):
    changes = {"methods": {"fedavg": {}}} | changes
    assert sums_heard(Hospitals(tmp_path / "usual", **changes)) == {b"Masked"}
    with pytest.raises(StudyError, match="under fedavg this site's sums would not be masked among 3 sites"):
        Hospitals(tmp_path / "strict", policy="require_secure_sum = true", **changes).approve()


def test_a_study_may_switch_masks_off_only_where_the_policy_says_so(tmp_path):
    changes = {"methods": {"fedavg": {}}, "privacy": {"secure_sum": False}}
    with pytest.raises(StudyError, match=r"privacy\.secure_sum is false"):
        Hospitals(tmp_path / "usual", **changes).approve()
    assert sums_heard(Hospitals(tmp_path / "lax", policy="require_secure_sum = false", **changes)) == {b"Sums"}


def test_a_peers_key_is_pinned_until_the_site_forgets_it(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}}).approve()
    sites.run(out="first")
    north, south = sites.kits["north"], sites.kits["south"]
    assert peers.fingerprint(peers.pinned(north)["south"]) == peers.own_fingerprint(south)
    (south / "identity.key").unlink()
    sites.restart("south")
    with pytest.raises(RunError, match="refused: another site's key for secure sums is not the one that it pinned"):
        sites.run()
    for name in ("north", "west"):
        peers.forget(sites.kits[name], "South")
    assert sites.run().metrics["value"].notna().any()
    assert (south / "identity.key").stat().st_mode & 0o777 == 0o600
