"""Any document is a study or has its problems named, and how it is written down does not change the study."""

import copy
import datetime
import json
import os
import random
import tomllib
from pathlib import Path

import pytest

from fedstudy import StudyError, load_study
from fedstudy.data.cohort.simulate import Simulate
from fedstudy.data.schema import Column, Schema
from fedstudy.data.source import Source, SourceColumn
from fedstudy.evaluation.evaluation_settings import Evaluation, Explain
from fedstudy.hospital.policy import Policy, read_policy
from fedstudy.models.training import Training
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.study.catalogue import METHODS, MODELS
from fedstudy.study.loading.document import parse_changes
from fedstudy.study.loading.findings import keys_of
from fedstudy.study.loading.source_file import load_source
from fedstudy.study.privacy_settings import Privacy

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = {path.stem: path.read_text() for path in [*sorted(EXAMPLES.glob("*.toml")), EXAMPLES / "hospitals/study.toml"]}
KEYS = {
    "": ["name", "seed", "about", "vary", "variants", "select", "sites", "simulate", "privacy", "explain"],
    "select": ["method", "over", "set", "model.type", "training.rounds"],
    "data": keys_of(Schema),
    "columns": keys_of(Column) + keys_of(SourceColumn),
    "source": keys_of(Source),
    "sites": keys_of(Source),
    "simulate": keys_of(Simulate),
    "preprocess": keys_of(Preprocess),
    "model": [key for kind in MODELS.values() for key in keys_of(kind)],
    "training": keys_of(Training),
    "methods": [*METHODS, "model", "training", *(key for kind in METHODS.values() for key in keys_of(kind))],
    "evaluation": keys_of(Evaluation),
    "explain": keys_of(Explain),
    "privacy": keys_of(Privacy),
}
VALUES = [
    *(True, False, -1, 0, 1, 3, 2**63 - 1, 0.0, 0.5, 1.0, 1e308, float("nan"), float("inf")),
    *("", " ", "age", "~nobody", "a\0b", "a.b", "é. ü", "image", "mlp", "logistic", "fedavg", "ensemble"),
    *(datetime.date(2024, 2, 1), datetime.time(8), [], [1], [0.5, 1], ["age"], [[]], [{}], [False, "a"]),
    *({}, {"": 1}, {"type": "mlp"}, {"a": {"b": []}}, {"seed": [1, 2]}, {"a.b": [{}]}),
]
# Their entries' order has a meaning: of features, arms, sites and variants.
LISTS = {"columns", "methods", "sites", "vary", "variants", "select", "about"}
SETTINGS = {
    "name": ["Süd 北", 'a "b" = c # d', "12"],
    "seed": [0, 7, -3],
    "data.max_missing": [False, 0, 2],
    "training.rounds": [1, 30],
    "training.learning_rate": [0.5, 1e-5, 1],
    "training.optimizer": ["adamw", "sgd"],
    "training.class_weights": [True, False],
    "evaluation.test": [0.25, 0.1],
    "evaluation.metric": ["f1", "auroc"],
    "evaluation.threshold": [0.3, "youden"],
    "methods.slow": [{"type": "fedprox", "mu": 0.1, "training": {"rounds": 2}}, False],
    "source.missing": [["?", -99], []],
    "sites.city.path": ["other.csv", "a b/é.csv"],
}
ROUNDS = int(os.environ.get("FEDSTUDY_PROPERTY_ROUNDS", 1))  # more, for a longer search


def written(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{written(key)} = {written(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(written, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


def places(table, path=()):
    for key, value in table.items():
        yield (*path, key), value
        if isinstance(value, dict):
            yield from places(value, (*path, key))


def tables(value, path=()):
    """Those in lists too."""
    if isinstance(value, dict):
        yield path, value
        for key, inner in value.items():
            yield from tables(inner, (*path, key))
    elif isinstance(value, list):
        for inner in value:
            yield from tables(inner, path)


def inline(document):
    return "".join(f"{written(key)} = {written(value)}\n" for key, value in document.items())


def dotted(document):
    leaves = ((path, value) for path, value in places(document) if not (isinstance(value, dict) and value))
    return "".join(f"{'.'.join(map(written, path))} = {written(value)}\n" for path, value in leaves)


def put(document, path, value):
    for step in path[:-1]:
        document = document.setdefault(step, {})
    document[path[-1]] = copy.deepcopy(value)


def mutated(document, rng, keys=KEYS):
    document = copy.deepcopy(document)
    for _ in range(rng.randint(1, 3)):
        found = list(places(document))
        path, table = rng.choice(list(tables(document)))
        known = next((keys[step] for step in reversed(path) if step in keys), keys[""])
        key = rng.choice(list(table) if table and rng.random() < 0.5 else known)
        value = rng.choice(VALUES + [value for _, value in found[::4]])
        way = rng.choice(["set"] * 5 + ["remove", "vary", "variant"])
        if way == "remove":
            table.pop(key, None)
        elif way == "vary":
            document["vary"] = {".".join([*path, key]): copy.deepcopy([value, rng.choice(VALUES)])}
        elif way == "variant":
            document["variants"] = {"one": {}, "other": {".".join([*path, key]): copy.deepcopy(value)}}
        else:
            table[key] = copy.deepcopy(value)
    return document


def mistyped(text, rng):
    at = rng.randrange(len(text))
    return text[:at] + rng.choice(["", *"\"'[]{}=.,#\\\n \t0-“\u00a0\0"]) + text[at + rng.choice([0, 1, 1, 40]) :]


def reordered(value, rng, keep=False):
    if not isinstance(value, dict):
        return value
    keys = list(value) if keep else rng.sample(list(value), len(value))
    return {key: value[key] if key in ("vary", "select") else reordered(value[key], rng, key in LISTS) for key in keys}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(text, name="study.toml"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


def accepts(read, path, *more):
    try:
        read(path, *more)
    except StudyError as error:
        assert error.problems
        for problem in error.problems:
            assert problem.where.strip(", ") and problem.cause.strip(". ") and problem.remedy.strip(". "), problem
        return False
    return True


def meaning(path, changes=None):
    study = load_study(path, changes)
    return study.digest(), study.resolved(), [variant.origin for variant in study.variants]


def hashed(path):
    return load_study(path).digest()


def small(name):
    """An example, with two values to each key of its grid."""
    document = tomllib.loads(TEXTS[name])
    return document | (
        {"vary": {key: some[:2] for key, some in document["vary"].items()}} if "vary" in document else {}
    )


@pytest.mark.parametrize("name", TEXTS)
def test_any_document_loads_or_has_its_problems_named(saved, name):
    rng, document = random.Random(name), small(name)
    outcomes = {accepts(hashed, saved(inline(mutated(document, rng)))) for _ in range(80 * ROUNDS)}
    outcomes |= {accepts(hashed, saved(mistyped(TEXTS[name], rng))) for _ in range(25 * ROUNDS)}
    assert outcomes == {True, False}


def test_any_source_file_or_policy_loads_or_has_its_problems_named(saved):
    rng, schema = random.Random(0), load_study(EXAMPLES / "hospitals/study.toml").variants[0].schema
    source = tomllib.loads((EXAMPLES / "hospitals/lakeside.toml").read_text())
    sources, policies, study = set(), set(), small("own_files")
    for _ in range(100 * ROUNDS):
        sources.add(accepts(load_source, saved(inline(mutated(source, rng, KEYS | {"": KEYS["source"]}))), schema))
        sources.add(accepts(load_source, saved(inline(mutated(study, rng))), schema, "city"))
        policy = saved(inline(mutated({"min_rows": 20}, rng, {"": keys_of(Policy)})), "policy.toml")
        policies.add(accepts(read_policy, policy.parent))
    assert sources == policies == {True, False}


@pytest.mark.parametrize("name", TEXTS)
def test_the_order_and_nesting_of_keys_do_not_matter(saved, name):
    rng, expected = random.Random(name), meaning(saved(TEXTS[name]))
    for write in [inline, dotted] * 2 * ROUNDS:
        assert meaning(saved(write(reordered(tomllib.loads(TEXTS[name]), rng)))) == expected


def test_set_and_a_variant_are_the_same_as_editing_the_file(saved):
    rng, document = random.Random(0), small("study")
    for _ in range(40 * ROUNDS):
        changes = {key: rng.choice(SETTINGS[key]) for key in rng.sample(list(SETTINGS), 4)}
        edited, nested = copy.deepcopy(document), {}
        for key, value in changes.items():
            put(edited, key.split("."), value)
        expected = meaning(saved(inline(edited)))
        typed = [f"{key}={written(value)}" for key, value in changes.items()]
        assert meaning(saved(inline(document)), parse_changes(typed)) == expected

        for key in changes.keys() - {"name", "methods.slow"}:
            put(nested, key.split("."), changes[key])
        whole = {key: changes[key] for key in changes.keys() & {"name", "methods.slow"}}
        assert meaning(saved(dotted(document | {"variants": {"main": nested}})), whole) == expected


@pytest.mark.parametrize("name", ["cohorts", "own_files", "study"])
def test_writing_out_a_default_changes_nothing(saved, name):
    document = {key: value for key, value in small(name).items() if key not in ("vary", "variants")}
    expected = meaning(saved(inline(document)))
    resolved = expected[1]["variants"]["main"]
    for table in ("data", "evaluation", "explain", "privacy"):
        for path, value in places({table: resolved[table]}):
            if value is not None and not isinstance(value, dict):
                put(document, path, value)
    assert meaning(saved(inline(document))) == expected
