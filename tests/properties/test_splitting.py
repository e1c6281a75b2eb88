"""What holds of every split and every deal, on generated cohorts."""

from collections import Counter
from pathlib import Path

import numpy as np
from consortium import Consortium
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from studies import patients, write_study

from fedstudy.data.cohort.admission import admit
from fedstudy.data.cohort.simulate import HOLDOUT, Simulate, deal
from fedstudy.data.cohort.splits import CROSS_FIT_GROUPS, Splits, Splitting, Trial
from fedstudy.data.records import Parsed, Part
from fedstudy.data.schema import Schema

FILE = Path("ward.csv")
NUMBER = {"type": "number"}
SCHEMA = Schema(label="y", classes=["a", "b", "c"], patient="id", columns={"who": NUMBER, "row": NUMBER})
SEEDS = st.integers(0, 2**32)
SHARES = st.integers(0, 95).map(lambda percent: percent / 100)
SPLITTINGS = st.builds(Splitting, test=SHARES, validation=SHARES, folds=st.integers(1, 5), repeats=st.integers(1, 2))
DEALS = st.builds(
    Simulate,
    sites=st.integers(1, 4),
    split=st.sampled_from(["iid", "label-skew", "dirichlet"]),
    ks=st.floats(0, 1),
    alpha=st.floats(1, 10),
    holdout=st.sampled_from([None, 0.25, 3.0]),
) | st.builds(Simulate, by=st.just("ward"), repeated_ids=st.just("one-patient"), holdout=st.sampled_from([None, 0.25]))


@st.composite
def tables(draw, least=1):
    """Up to three rows to a patient. The features name the patient and the row, so that both can be traced."""
    rng, count = np.random.default_rng(draw(SEEDS)), draw(st.integers(least, 90))
    who = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 4, count)))
    features = np.column_stack([who, np.arange(len(who))]).astype(float)
    return Parsed(
        features,
        np.zeros(features.shape, np.int8),
        labels=rng.choice(3, len(who), p=rng.dirichlet([2, 1, 0.5])),
        lines=np.arange(len(who)) + 2,
        ids=np.array([rng.choice(["P", "p", "P "]) + str(one) for one in who], object),
        sites=rng.choice(["north", "south", "west"], len(who)).astype(object),
    )


def people(rows):
    return set(rows.features[:, 0].astype(int).tolist())


def row_numbers(pieces):
    return sorted(int(row) for piece in pieces for row in piece.features[:, 1])


def classes(table, among):
    """Patients by the last class among their rows."""
    return np.bincount([table.labels[table.features[:, 0] == one].max() for one in among], minlength=3)


def cut(table, splitting, seed, schema=SCHEMA):
    splits = Splits("north", admit(table, schema, FILE), splitting, seed, place=0)
    return {trial: [splits.rows(trial, part) for part in Part] for trial in splitting.trials()}


def shuffled(table, seed):
    return table.take(np.random.default_rng(seed).permutation(len(table.labels)))


@given(tables(), SPLITTINGS, SEEDS)
def test_each_row_is_in_one_part_and_each_patient_in_one_part_and_group(table, splitting, seed):
    for parts in cut(table, splitting, seed).values():
        assert row_numbers(parts) == row_numbers([table])
        assert sum(len(people(part)) for part in parts) == len(people(table))
        training = parts[Part.TRAIN]
        groups = set(zip(training.features[:, 0], training.groups, strict=True))
        assert len(groups) == len(people(training)) > 0
        assert np.ptp(np.bincount([group for _, group in groups], minlength=CROSS_FIT_GROUPS)) <= 1


@given(tables(), SHARES, SHARES, SEEDS)
def test_shares_and_classes_hold_to_within_one(table, test, validation, seed):
    (parts,) = cut(table, Splitting(test=test, validation=validation), seed).values()
    everyone = left = people(table)
    for part, share in ((Part.TEST, test), (Part.VALIDATION, validation)):
        drawn = people(parts[part])
        assert abs(len(drawn) - min(share * len(everyone), len(left) - 1)) <= 0.5 + 1e-9
        assert (np.abs(classes(table, drawn) - classes(table, left) * len(drawn) / len(left)) < 1).all()
        left = left - drawn


@given(tables(least=10), st.integers(2, 6), SEEDS)
def test_folds_share_out_the_untested_evenly(table, folds, seed):
    trials = cut(table, Splitting(test=0.2, folds=folds), seed).values()
    (tested,) = {frozenset(people(parts[Part.TEST])) for parts in trials}
    held = [people(parts[Part.VALIDATION]) for parts in trials]
    assert sorted(one for fold in held for one in fold) == sorted(people(table) - tested)
    counts = np.array([classes(table, fold) for fold in held])
    assert np.ptp(counts.sum(axis=1)) <= 1 and np.ptp(counts, axis=0).max() <= 1


@given(tables(), SPLITTINGS, SEEDS, st.booleans())
def test_the_order_of_rows_changes_no_split(table, splitting, seed, with_ids):
    if not with_ids:
        table = Parsed(table.features, table.faults, table.labels, table.lines)
    one, other = cut(table, splitting, seed), cut(shuffled(table, seed), splitting, seed)
    for trial in one:
        for mine, theirs in zip(one[trial], other[trial], strict=True):
            assert mine.features.tolist() == theirs.features.tolist()
            assert mine.groups.tolist() == theirs.groups.tolist()


@given(tables(least=20), DEALS, SEEDS)
def test_a_deal_keeps_each_patient_at_one_place_in_any_order_of_rows(table, simulate, seed):
    def dealt(rows):
        return {name: cohort.records for name, cohort in deal(rows, SCHEMA, simulate, seed, FILE).cohorts.items()}

    sites = dealt(table)
    assert row_numbers(sites.values()) == row_numbers([table])
    assert set(Counter(one for site in sites.values() for one in people(site)).values()) == {1}
    # The numbers that a site splits by must tell its patients apart, in the holdout too.
    for site in sites.values():
        pairs = set(zip(site.patients, site.features[:, 0], strict=True))
        assert len(pairs) == len(people(site)) == len(site.by_patient()[0])
    again = dealt(shuffled(table, seed))
    assert {name: people(site) for name, site in sites.items()} == {name: people(site) for name, site in again.items()}


@given(tables(least=20), DEALS, DEALS, SEEDS)
def test_the_holdout_has_its_share_however_the_rest_is_dealt(table, one, other, seed):
    assume(one.sites and other.sites)
    held = [
        people(deal(table, SCHEMA, each.model_copy(update={"holdout": 0.3}), seed, FILE).cohorts[HOLDOUT].records)
        for each in (one, other)
    ]
    everyone = people(table)
    assert held[0] == held[1] and abs(len(held[0]) - 0.3 * len(everyone)) <= 0.5 + 1e-9
    assert (np.abs(classes(table, held[0]) - classes(table, everyone) * len(held[0]) / len(everyone)) < 1).all()


@settings(max_examples=6)
@given(
    SEEDS,
    st.dictionaries(st.sampled_from(["abbey", "mill", "west"]), st.integers(12, 30), min_size=1),
    st.sets(st.sampled_from(["majority", "pooled", "fedavg", "fedprox"]), min_size=1),
)
def test_other_sites_and_the_arms_change_no_split(tmp_path_factory, seed, others, arms):
    def north(table, methods):
        evaluation = {"repeats": 2, "validation": 0.2}
        study = write_study(tmp_path_factory.mktemp("study"), table, seed=seed, methods=methods, evaluation=evaluation)
        site = Consortium(study).sites["north"]
        return [site.rows(Trial(at, 0, 0), part).features.tobytes() for at in range(2) for part in Part]

    table = patients({"north": 40} | others)
    assert north(table, {arm: {} for arm in sorted(arms)}) == north(table[:40], {"local": {}})
