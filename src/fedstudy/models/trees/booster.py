"""Trees in XGBoost's format. A booster is its UBJSON bytes, with thresholds in the units of the model's inputs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, State
from fedstudy.data.records import Rows
from fedstudy.federation.state import TypedState
from fedstudy.models.trees.forest import Grown, TreeSetup
from fedstudy.models.trees.gradients import Derivatives, best_factors
from fedstudy.models.trees.pruning import pruned
from fedstudy.models.trees.tree_arrays import (
    FIELDS,
    LEAF,
    NO_PARENT,
    arrays,
    cut_at,
    of_all_trees,
    overwrite,
    with_trees,
)
from fedstudy.preprocess.steps.bins import Bins, Singles, singles
from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    import xgboost

_STEPS_TO_A_HALVING = 4  # the precision of the shares that a saved tree has in place of its covers


@dataclass(frozen=True)
class Boosters(TypedState):
    """One booster for each trial, padded to the longest."""

    booster: NDArray[np.uint8]  # [trial, byte]
    length: Ints  # [trial]


def as_state(boosters: Sequence[bytes]) -> State:
    lengths = np.array([len(booster) for booster in boosters])
    padded = [np.frombuffer(booster.ljust(lengths.max(), b"\0"), dtype=np.uint8) for booster in boosters]
    return Boosters(np.stack(padded), lengths).arrays()


def in_state(states: State) -> list[bytes]:
    """Returns each trial's booster, from the arrays of a batch or of a single trial."""
    stored = Boosters.of(states)
    each = zip(np.atleast_2d(stored.booster), np.atleast_1d(stored.length), strict=True)
    return [padded[:length].tobytes() for padded, length in each]


def library() -> ModuleType:
    """Imports XGBoost, which is slow and which most studies do not need."""
    try:
        import xgboost
    except ValueError as error:  # its own error, when a compiled library does not load
        cause = "Trees need XGBoost, which cannot be loaded. Usually its OpenMP library is missing."
        remedy = "On macOS run `brew install libomp`. On Windows install Microsoft's Visual C++ Redistributable."
        raise StudyError(Problem("model", cause, remedy)) from error
    return xgboost


def load(booster: bytes, **settings: Any) -> "xgboost.Booster":
    """Loads it to run on one thread, because the order of XGBoost's float sums depends on their number."""
    loaded: xgboost.Booster = library().Booster({"nthread": 1})
    loaded.load_model(bytearray(booster))
    loaded.set_param({"nthread": 1} | settings)
    return loaded


def _matrix(features: NDArray[Any], **columns: Any) -> "xgboost.DMatrix":
    matrix: xgboost.DMatrix = library().DMatrix(features, nthread=1, **columns)
    return matrix


@lru_cache(maxsize=16)
def _to_read(booster: bytes) -> "xgboost.Booster":
    """Loads it for prediction. Scoring comes back to the same boosters, and loading takes longer than predicting."""
    if b"weight_drop" not in booster:
        return load(booster)
    # XGBoost passes over all rows once for each of DART's trees. With their weights in their leaves, once will do.
    content = json.loads(load(booster).save_raw("json"))
    dart = content["learner"]["gradient_booster"]
    for tree, weight in zip(dart["gbtree"]["model"]["trees"], dart["weight_drop"], strict=True):
        nodes = zip(tree["split_conditions"], tree["left_children"], strict=True)
        tree["split_conditions"] = [value * weight if left == LEAF else value for value, left in nodes]
    content["learner"]["gradient_booster"] = dart["gbtree"]
    return load(json.dumps(content).encode())


def logits(booster: bytes, features: Singles) -> Floats:
    """Returns [row, output]."""
    found = _to_read(booster).inplace_predict(_some(features), predict_type="margin", strict_shape=True)
    return np.asarray(found[: len(features)], dtype=np.float64)


def shap_values(booster: bytes, features: Singles) -> Floats:
    """Returns [row, input then the baseline, output], by TreeSHAP."""
    rows = _matrix(_some(features))
    return _to_read(booster).predict(rows, pred_contribs=True, strict_shape=True)[: len(features)].astype(np.float64).mT


def _some(features: Singles) -> Singles:
    # XGBoost warns of no rows, and then loses the shape.
    return singles(features) if len(features) else np.zeros((1, features.shape[1]), dtype=np.float32)


def splits(booster: bytes) -> State:
    """Returns for each input how many `splits` use it, and their total `gain`."""
    content = bytearray(booster)
    parted = of_all_trees(content, "left_children") != LEAF
    inputs, gains = of_all_trees(content, "split_indices")[parted], of_all_trees(content, "loss_changes")[parted]
    each = {"splits": np.ones(len(inputs)), "gain": gains}
    width = load(booster).num_features()
    return {name: np.bincount(inputs, values, width).astype(np.float64) for name, values in each.items()}


def written(setup: TreeSetup, grown: Grown, dart: bool = False) -> bytes:
    """Writes the trees that a `Grower` has grown as a booster, by XGBoost's schema."""
    outputs, rounds = setup.outputs, len(grown.forest.ends)
    trees = [tree for number in range(rounds) for tree in _trees(setup, grown, number)]
    model = {
        "name": "gbtree",
        "model": {
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
            "iteration_indptr": list(range(0, len(trees) + 1, outputs)),
            "tree_info": list(range(outputs)) * rounds,
            "trees": trees,
        },
    }
    of_classes = setup.loss.of_classes
    objective: dict[str, Any]
    if not of_classes:
        # This objective has no link, so XGBoost predicts the sum of the leaves: the difference from the null model.
        base, objective = setup.prior, {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}}
    elif outputs == 1:
        base = 1 / (1 + np.exp(-setup.prior))  # a probability for two classes, and logits for more
        objective = {"name": "binary:logistic", "reg_loss_param": {"scale_pos_weight": "1"}}
    else:
        base = setup.prior
        objective = {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(outputs)}}
    learner: dict[str, Any] = {
        "attributes": {},
        "feature_names": [],
        "feature_types": [],
        "gradient_booster": {"name": "dart", "gbtree": model, "weight_drop": [1.0] * len(trees)} if dart else model,
        "learner_model_param": {
            "base_score": json.dumps(base.tolist(), separators=(",", ":")),
            "boost_from_average": "0",
            "num_class": str(outputs if of_classes and outputs > 1 else 0),
            "num_feature": str(len(setup.bins.edges)),
            "num_target": str(1 if of_classes else outputs),
        },
        "objective": objective,
    }
    return bytes(load(json.dumps({"learner": learner, "version": [3, 2, 0]}).encode()).save_raw("ubj"))


def _trees(setup: TreeSetup, grown: Grown, number: int) -> list[dict[str, Any]]:
    """Returns one round's trees. Within each, nodes keep their order, so a right child still follows its left one."""
    outputs = setup.outputs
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
        "left_children": by_node(places[lefts], LEAF),
        "right_children": by_node(places[lefts + 1], LEAF),
        "parents": np.concatenate([np.full(outputs, NO_PARENT), np.repeat(places[parted], 2)]),
        "loss_changes": by_node(grown.gains[splits], 0),
        "split_conditions": by_node(setup.bins.floors[inputs, cuts - 1], values),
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
                "num_feature": str(len(setup.bins.edges)),
                "num_nodes": str(len(member)),
                "size_leaf_vector": "1",
            },
        }
        for output, member in enumerate(members)
    ]


def continued(booster: bytes, setup: TreeSetup, rows: Rows, rounds: int, **settings: Any) -> bytes:
    """Adds more rounds of XGBoost's own trees, from rows whose features are the model's inputs.

    It is shown only bin codes, so it cannot put a threshold at a patient's value. Thresholds are turned into codes
    for the visit, and back into edges after it.
    """
    codes = setup.bins.codes(rows.features).T
    labels = rows.labels if setup.loss.of_classes else np.zeros((len(rows), setup.outputs))
    shown = _matrix(np.where(codes, codes, np.float32(np.nan)), label=labels, weight=setup.weights[rows.labels])
    loaded = load(
        with_thresholds(booster, partial(_as_codes, setup.bins)),
        tree_method="hist",
        max_bin=int(setup.bins.sizes.max()),
        # Else DART's draws would depend on how many trees this process had grown before.
        seed_per_iteration=True,
        max_delta_step=setup.longest_step,
        **settings,
    )
    earlier = loaded.num_boosted_rounds()
    objective = None if setup.loss.of_classes else partial(_objective, setup, Derivatives(setup, rows))
    for number in range(earlier, earlier + rounds):
        loaded.update(shown, number, objective)
    before, content = cut_at(bytearray(loaded.save_raw("ubj")), earlier * setup.outputs)
    smaller = {}
    fields = {name: arrays(content, name) for name in FIELDS}
    for number in range(rounds * setup.outputs):
        tree = {name: each[number] for name, each in fields.items()}
        leaves, saw_gaps = _followed(tree, codes)
        _settle_unseen_gaps(tree, saw_gaps)
        if setup.min_count > 1 and (new := pruned(tree, leaves, rows.patients, setup.min_count, settings["eta"])):
            smaller[number] = new
    return with_thresholds(bytes(before + with_trees(content, smaller)), partial(_as_edges, setup.bins))


def _objective(setup: TreeSetup, rows: Derivatives, margins: NDArray[Any], shown: object) -> tuple[Floats, Floats]:
    """Returns gradients and hessians [row, output]. A baseline hazard is fitted to the site's rows for every tree."""
    logits = margins.reshape(-1, setup.outputs).T.astype(np.float64)
    factors = best_factors(rows.by_period(logits)) if setup.learns_baseline else setup.first_factors
    gradients, hessians = rows.at(logits, factors)
    return gradients.T, hessians.T


def _followed(tree: State, codes: NDArray[np.uint16]) -> tuple[Ints, Mask]:
    """Returns the leaf of each row of `codes` [row, input], and the nodes at which some row had a gap."""
    lefts, inputs = tree["left_children"].astype(np.int64), tree["split_indices"].astype(np.int64)
    conditions, gaps_right = tree["split_conditions"].astype(np.float32), tree["default_left"] == 0
    leaves, saw_gaps = np.zeros(len(codes), dtype=np.int64), np.zeros(len(lefts), dtype=bool)
    rows = np.arange(len(codes))
    while len(rows := rows[lefts[leaves[rows]] != LEAF]):
        at = leaves[rows]
        found = codes[rows, inputs[at]]
        saw_gaps[at[found == 0]] = True
        leaves[rows] = lefts[at] + np.where(found == 0, gaps_right[at], found >= conditions[at])
    return leaves, saw_gaps


def _settle_unseen_gaps(tree: State, saw_gaps: Mask) -> None:
    """Sends gaps to the heavier side of a node that saw none. XGBoost's fixed side would lead to an extreme."""
    lefts, rights, covers = tree["left_children"], tree["right_children"], tree["sum_hessian"]
    unseen = (lefts != LEAF) & ~saw_gaps
    tree["default_left"][unseen] = covers[lefts[unseen]] >= covers[rights[unseen]]


def _as_codes(bins: Bins, inputs: Ints, thresholds: Singles) -> NDArray[Any]:
    codes = np.empty(len(inputs))
    for at in np.unique(inputs):
        codes[inputs == at] = np.searchsorted(bins.floors[at], thresholds[inputs == at]) + 1
    return codes


def _as_edges(bins: Bins, inputs: Ints, thresholds: Singles) -> NDArray[Any]:
    # To part gaps from all recorded values, XGBoost puts a threshold outside the codes.
    return bins.floors[inputs, np.clip(np.ceil(thresholds), 1, bins.floors.shape[1]).astype(np.int64) - 1]


def with_thresholds(booster: bytes, change: Callable[[Ints, Singles], NDArray[Any]]) -> bytes:
    """Replaces the thresholds by what `change` returns for every split's input and threshold."""
    content = bytearray(booster)
    parted, conditions = of_all_trees(content, "left_children") != LEAF, of_all_trees(content, "split_conditions")
    conditions[parted] = change(of_all_trees(content, "split_indices")[parted], conditions[parted])
    overwrite(content, "split_conditions", conditions)
    return bytes(content)


@lru_cache(maxsize=16)
def without_sums(booster: bytes) -> bytes:
    """Removes the gains and the sums of hessians, which count patients. The risks stay the same.

    TreeSHAP needs only the share of a node's cover that each child has, so that is kept, to within a tenth.
    """
    content = bytearray(booster)
    sizes = np.array([len(tree) for tree in arrays(content, "parents")], dtype=np.int64)
    lefts, covers = of_all_trees(content, "left_children"), of_all_trees(content, "sum_hessian")
    parted, roots = lefts != LEAF, np.cumsum(sizes) - sizes
    lefts, shares, nodes = lefts + np.repeat(roots, sizes), np.ones(len(covers)), roots
    while len(nodes := nodes[parted[nodes]]):
        left, right = lefts[nodes], lefts[nodes] + 1
        lighter = np.where(covers[left] < covers[right], left, right)
        halvings = np.log2(np.maximum(covers[lighter] / (covers[left] + covers[right]), 1e-6))
        shares[lighter] = shares[nodes] * 2 ** (np.rint(halvings * _STEPS_TO_A_HALVING) / _STEPS_TO_A_HALVING)
        shares[left + right - lighter] = shares[nodes] - shares[lighter]
        nodes = np.concatenate([left, right])
    overwrite(content, "sum_hessian", shares)
    overwrite(content, "loss_changes", np.zeros(len(shares)))
    overwrite(content, "base_weights", np.where(parted, 0, of_all_trees(content, "split_conditions")))
    return bytes(content)
