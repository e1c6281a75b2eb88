"""Trees in XGBoost's format. A booster is its UBJSON bytes, with thresholds in the units of the model's inputs."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray

from fedstudy.data.records import Floats, Ints, Mask
from fedstudy.federation.wire import State
from fedstudy.models.forest import Ground, Grown
from fedstudy.preprocess.bins import Bins, Singles, singles

_NO_PARENT = 2**31 - 1
_LEAF = -1


def as_state(boosters: Sequence[bytes]) -> State:
    """One for each trial, padded to the longest."""
    lengths = np.array([len(booster) for booster in boosters])
    padded = [np.frombuffer(booster.ljust(lengths.max(), b"\0"), dtype=np.uint8) for booster in boosters]
    return {"booster": np.stack(padded), "length": lengths}


def in_state(states: State) -> list[bytes]:
    return [padded[:length].tobytes() for padded, length in zip(states["booster"], states["length"], strict=True)]


def load(booster: bytes, **settings: Any) -> xgboost.Booster:
    """On one thread: the order of XGBoost's float sums depends on their number."""
    loaded = xgboost.Booster({"nthread": 1})
    loaded.load_model(bytearray(booster))
    loaded.set_param({"nthread": 1} | settings)
    return loaded


@lru_cache(maxsize=16)
def _to_read(booster: bytes) -> xgboost.Booster:
    """Scoring comes back to the same boosters for each part of the rows, and loading takes longer than predicting."""
    return load(booster)


def logits(booster: bytes, features: Singles) -> Floats:
    """[row, output]."""
    found = _to_read(booster).inplace_predict(_some(features), predict_type="margin", strict_shape=True)
    return np.asarray(found[: len(features)], dtype=np.float64)


def shap_values(booster: bytes, features: Singles) -> Floats:
    """[row, input then the baseline, output], by TreeSHAP."""
    rows = xgboost.DMatrix(_some(features), nthread=1)
    return _to_read(booster).predict(rows, pred_contribs=True, strict_shape=True)[: len(features)].astype(np.float64).mT


def _some(features: Singles) -> Singles:
    # XGBoost warns of no rows, and then loses the shape.
    return singles(features) if len(features) else np.zeros((1, features.shape[1]), dtype=np.float32)


def splits(booster: bytes) -> State:
    """By input: how many `splits` use it, and their total `gain`."""
    loaded, found = _to_read(booster), {}
    for name, kind in (("splits", "weight"), ("gain", "total_gain")):
        scores = loaded.get_score(importance_type=kind)
        found[name] = np.array([scores.get(f"f{at}", 0.0) for at in range(loaded.num_features())])
    return found


def written(ground: Ground, grown: Grown, dart: bool = False) -> bytes:
    """Our own trees, by XGBoost's schema."""
    outputs, rounds = ground.outputs, len(grown.forest.ends)
    trees = [tree for number in range(rounds) for tree in _trees(ground, grown, number)]
    model = {
        "name": "gbtree",
        "model": {
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
            "iteration_indptr": list(range(0, len(trees) + 1, outputs)),
            "tree_info": list(range(outputs)) * rounds,
            "trees": trees,
        },
    }
    if outputs == 1:
        objective = {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}}
    else:
        objective = {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(outputs)}}
    learner: dict[str, Any] = {
        "attributes": {},
        "feature_names": [],
        "feature_types": [],
        "gradient_booster": {"name": "dart", "gbtree": model, "weight_drop": [1.0] * len(trees)} if dart else model,
        "learner_model_param": {
            # A probability for two classes, and logits for more.
            "base_score": json.dumps(
                (1 / (1 + np.exp(-ground.prior)) if outputs == 1 else ground.prior).tolist(), separators=(",", ":")
            ),
            "boost_from_average": "0",
            "num_class": str(outputs if outputs > 1 else 0),
            "num_feature": str(len(ground.bins.edges)),
            "num_target": "1",
        },
        "objective": objective,
    }
    return bytes(load(json.dumps({"learner": learner, "version": [3, 2, 0]}).encode()).save_raw("ubj"))


def _trees(ground: Ground, grown: Grown, number: int) -> list[dict[str, Any]]:
    """One round's trees. Within each, nodes keep their order, so a right child still follows its left one."""
    outputs = ground.outputs
    splits, nodes = grown.forest.span(number, outputs)
    parted, inputs, cuts, gaps_left = grown.forest.splits[splits].T
    values, lefts = grown.forest.values[nodes], outputs + 2 * np.arange(len(parted))
    owners = list(range(outputs))
    for node in parted:
        owners += [owners[node]] * 2
    members = [np.flatnonzero(np.equal(owners, output)) for output in range(outputs)]
    places = np.empty(len(owners), dtype=np.int64)
    for member in members:
        places[member] = np.arange(len(member))

    def by_node(at_splits: NDArray[Any], at_leaves: Any) -> NDArray[Any]:
        field = np.full(len(owners), at_leaves, dtype=at_splits.dtype)
        field[parted] = at_splits
        return field

    fields = {
        "base_weights": values,
        "default_left": by_node(gaps_left, 0),
        "left_children": by_node(places[lefts], _LEAF),
        "right_children": by_node(places[lefts + 1], _LEAF),
        "parents": np.concatenate([np.full(outputs, _NO_PARENT), np.repeat(places[parted], 2)]),
        "loss_changes": by_node(grown.gains[splits], 0),
        "split_conditions": by_node(ground.bins.floors[inputs, cuts - 1], values),
        "split_indices": by_node(inputs, 0),
        "split_type": np.zeros(len(owners), dtype=np.int64),
        "sum_hessian": grown.covers[nodes],
    }
    return [
        {name: field[member].tolist() for name, field in fields.items()}
        | {name: [] for name in ("categories", "categories_nodes", "categories_segments", "categories_sizes")}
        | {
            "id": number * outputs + output,
            "tree_param": {
                "num_deleted": "0",
                "num_feature": str(len(ground.bins.edges)),
                "num_nodes": str(len(member)),
                "size_leaf_vector": "1",
            },
        }
        for output, member in enumerate(members)
    ]


def continued(booster: bytes, ground: Ground, inputs: Floats, labels: Ints, rounds: int, **settings: Any) -> bytes:
    """With more rounds of XGBoost's own trees.

    It is shown only bin codes, so it cannot put a threshold at a patient's value. Thresholds are turned into codes
    for the visit, and back into edges after it.
    """
    codes = ground.bins.codes(inputs).T
    rows = xgboost.DMatrix(
        np.where(codes, codes, np.float32(np.nan)), label=labels, weight=ground.weights[labels], nthread=1
    )
    loaded = load(
        _with_thresholds(booster, ground.bins, _as_codes),
        tree_method="hist",
        max_bin=int(ground.bins.sizes.max()),
        # Else DART's draws would depend on how many trees this process had grown before.
        seed_per_iteration=True,
        **settings,
    )
    earlier = loaded.num_boosted_rounds()
    for number in range(earlier, earlier + rounds):
        loaded.update(rows, number)
    grown = _with_unseen_gaps_settled(bytes(loaded.save_raw("ubj")), earlier * ground.outputs, codes)
    return _with_thresholds(grown, ground.bins, _as_edges)


def _with_unseen_gaps_settled(booster: bytes, first: int, codes: NDArray[np.uint16]) -> bytes:
    """Where a node saw no gap, XGBoost sends later ones to a fixed side, and so to an extreme. They go with most rows.

    `codes` [row, input] are what the trees from `first` on were grown from.
    """
    content, gappy = bytearray(booster), codes[~codes.all(axis=1)]
    fields = (
        (b"left_children[$l", ">i4"),
        (b"right_children[$l", ">i4"),
        (b"split_indices[$l", ">i4"),
        (b"split_conditions[$d", ">f4"),
        (b"default_left[$U", "u1"),
        (b"sum_hessian[$d", ">f4"),
    )
    trees = zip(*(_arrays(content, *field)[first:] for field in fields), strict=True)
    for lefts, rights, inputs, conditions, gaps_left, covers in trees:
        unseen: Mask = lefts != _LEAF
        rows, at = np.arange(len(gappy)), np.zeros(len(gappy), dtype=np.int64)
        while (going := lefts[at] != _LEAF).any():
            rows, at = rows[going], at[going]
            found = gappy[rows, inputs[at]]
            unseen[at[found == 0]] = False
            at = np.where(np.where(found == 0, gaps_left[at], found < conditions[at]), lefts[at], rights[at])
        gaps_left[unseen] = covers[lefts[unseen]] >= covers[rights[unseen]]
    return bytes(content)


def _as_codes(floors: Singles, thresholds: Singles) -> NDArray[Any]:
    return np.asarray((floors < thresholds[:, None]).sum(axis=1) + 1)


def _as_edges(floors: Singles, thresholds: Singles) -> NDArray[Any]:
    # To part gaps from all recorded values, XGBoost puts a threshold outside the codes.
    codes = np.clip(np.ceil(thresholds), 1, floors.shape[1]).astype(np.int64)
    return floors[np.arange(len(floors)), codes - 1]


def _with_thresholds(booster: bytes, bins: Bins, change: Callable[[Singles, Singles], NDArray[Any]]) -> bytes:
    """Edits the bytes in place, since going through JSON would take longer than the training."""
    content = bytearray(booster)
    for lefts, inputs, conditions in zip(
        _arrays(content, b"left_children[$l", ">i4"),
        _arrays(content, b"split_indices[$l", ">i4"),
        _arrays(content, b"split_conditions[$d", ">f4"),
        strict=True,
    ):
        parted = lefts != _LEAF
        conditions[parted] = change(bins.floors[inputs[parted]], conditions[parted])
    return bytes(content)


def _arrays(content: bytearray, opening: bytes, kind: str) -> list[NDArray[Any]]:
    """Each tree's array of that name and type. In UBJSON, "#L" and a count come before the big-endian values."""
    found = list(re.finditer(re.escape(opening) + b"#L(.{8})", content, re.DOTALL))
    if len(found) != content.count(b"tree_param{"):
        raise ValueError("This XGBoost writes trees in another layout")
    return [np.frombuffer(content, kind, int.from_bytes(array[1]), array.end()) for array in found]
