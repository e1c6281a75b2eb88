import re
from fractions import Fraction

import numpy as np
import pytest
from consortium import Consortium, flat
from hospitals import Hospitals
from masked_sites import Give, Wired, integers
from studies import NO_RULES, every_method, patients, train, write_study

from fedstudy.federation.failure import SiteError
from fedstudy.federation.in_process import InProcess
from fedstudy.federation.secure_sum import Greet, Greeting, Mask, Masked, Masker
from fedstudy.federation.task import Sums
from fedstudy.federation.wire import as_array, encode
from fedstudy.hospital import peers
from fedstudy.preprocess.fit_pipeline import CountPatients
from fedstudy.problems import RunError, StudyError


def parties(values, limbs=4):
    federation = Wired(values, limbs)
    return list(federation.sites.values()), lambda: federation.of()["x"]


def simulated(parts, limbs):
    sites = {f"site{at}": lambda request, own=own: encode(Sums(arrays=own)) for at, own in enumerate(parts)}
    task = type("Give", (Give,), {"limbs": limbs, "__module__": __name__})()
    return InProcess(sites, secure_sum=True).total(dict.fromkeys(sites, task))


@pytest.mark.parametrize(("limbs", "error"), [(4, 0), (2, 20 * 2.0**-49)])
def test_twenty_sites_with_values_from_a_millionth_to_a_million_give_the_exact_sum(limbs, error):
    rng = np.random.default_rng(0)
    values = rng.choice([-1, 1], (20, 3, 50)) * 10.0 ** (np.linspace(-6, 5.9, 50) + rng.uniform(0, 0.1, (20, 3, 50)))
    exact = np.array([float(sum(map(Fraction, column))) for column in values.reshape(20, -1).T]).reshape(3, 50)
    np.testing.assert_allclose(parties(values, limbs)[1](), exact, rtol=5e-16, atol=error)


@pytest.mark.parametrize("limbs", [2, 4])
def test_a_simulation_gets_the_very_same_total_without_masks(limbs):
    values = np.random.default_rng(1).normal(size=(5, 2_000)) * 10.0 ** np.linspace(-12, 6, 2_000)
    total = simulated([{"x": own} for own in values], limbs)["x"]
    np.testing.assert_array_equal(total, parties(values, limbs)[1]())
    assert (total != values.sum(axis=0)).any()


@pytest.mark.parametrize("limbs", [2, 4])
def test_numbers_of_any_size_are_rounded_once_to_the_step_with_ties_to_even(limbs):
    rng, point = np.random.default_rng(2), 24 * limbs
    for power in range(-point - 2, point - 2):
        # All parts have one sign and are near the largest, which leaves a limb the least room.
        values = np.hstack([rng.uniform(0.9, 1, (3, 2)), [[0.5, 0.625, 0.875]] * 3]) * 2.0**power * (-1) ** power
        steps = [sum(round(Fraction(one) * 2**point) for one in column) for column in values.T]
        total = simulated([{"x": own} for own in values], limbs)["x"]
        np.testing.assert_allclose(total, [one / 2**point for one in steps], rtol=0 if limbs == 2 else 3e-16)


def test_arrays_longer_than_a_block_keep_their_names_shapes_and_order():
    rng, shapes = np.random.default_rng(3), {"z": (2, 10_001), "empty": (0, 3), "one": (), "a": (7,)}
    parts = [{name: rng.integers(-99, 99, shape) / 8 for name, shape in shapes.items()} for _ in range(3)]
    parts[1] = {name: np.asarray(array, np.float32, order="F") for name, array in reversed(parts[1].items())}
    parts = [{name: np.asarray(array) for name, array in part.items()} for part in parts]
    for total in (Wired(parts, 2).of(), simulated(parts, 2)):
        assert [(name, array.shape) for name, array in total.items()] == list(shapes.items())
        assert all((total[name] == sum(part[name] for part in parts)).all() for name in shapes)


def test_parts_of_other_shapes_are_refused():
    parts = [{"x": np.zeros(shape)} for shape in [(2, 3), (3, 2), (2, 3)]]
    for total in (Wired(parts).of, lambda: simulated(parts, 4)):
        with pytest.raises(RunError, match="Site site1's sums do not match"):
            total()


def test_masks_do_not_cancel_for_a_site_that_holds_another_study():
    sites, total = parties(np.ones((3, 1)))
    sites[1].masker = Masker(study="another")
    with pytest.raises(RunError, match="masks do not cancel"):
        total()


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
        first, second = (integers(reply)[:-1] for reply in site.sent)
        assert not (first == second).any()
        limbs = [(first >> at) % 2**48 / 2**48 for at in range(0, 192, 48)]
        for seen in ((first - second) % 2**192, *limbs):
            assert abs(np.corrcoef(seen.astype(float), values[0])[0, 1]) < 0.05
        assert np.histogram(np.array(limbs, float), 10, (0, 1))[0] == pytest.approx(np.full(10, 8_000), rel=0.08)
    two = (integers(sites[0].sent[0]) + integers(sites[1].sent[0])) % 2**192
    assert np.median(two / 2**192) == pytest.approx(0.5, abs=0.03)


def test_a_site_that_restarts_aborts_the_attempt_and_the_next_has_new_masks():
    sites, total = parties(np.array([[1.0], [2.0], [4.0]]))
    assert total() == 7
    sites[2].masker = Masker()
    assert total() == 7
    assert [len(site.sent) for site in sites] == [3, 3, 2]
    assert len({reply.low.tobytes() for reply in sites[0].sent}) == 3


def test_a_site_masks_an_attempt_once_among_three_real_peers_and_sends_no_sum_unmasked(tmp_path):
    federation, summary = Hospitals(tmp_path).approve().federation()
    task = CountPatients(arm="fedavg", trials=summary.variant.evaluation.trials())
    south, west = dict(federation.replies(dict.fromkeys(["south", "west"], Greet()), Greeting)).values()

    def ask(request):
        try:
            dict(federation.replies({"north": request}, Masked))
        except SiteError as error:
            return error.code
        return "masked"

    def masked(among, **others):
        own = dict(federation.replies({"north": Greet()}, Greeting))
        nonce = own["north"].nonce
        return Mask(task=as_array(task), attempt=1, nonce=nonce, told=0, greetings=own | others, among=among)

    first = masked(0b111, south=south, west=west)
    again = first.model_copy(update={"told": 3, "greetings": {}})
    later = [again.model_copy(update={"attempt": 2} | change) for change in ({"told": 2}, {"nonce": west.nonce}, {})]
    assert list(map(ask, [first, first, again, *later])) == ["masked", *["stale-keys"] * 4, "masked"]
    assert ask(again.model_copy(update={"attempt": 3, "greetings": {"west": west}})) == "unmasked"
    assert ask(task) == "unmasked"
    for among, others in [
        (0b11, {"south": south}),
        (0b111, {"south": south}),
        (0b011, {"south": south, "west": west}),
        (-7, {"south": south, "west": west}),
        (0b111, {"south": south, "west": south}),
        (0b111, {"south": south, "made_up": west}),
        (0b111, {"south": south, "west": west, "north": Masker().greet()}),
    ]:
        assert ask(masked(among, **others)) == "unmasked"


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
