"""Removes the leaves of XGBoost's trees that rest on too few patients. XGBoost itself can only weigh rows."""

from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Ints, State
from fedstudy.models.trees.tree_arrays import LEAF, NO_PARENT


class _Branch(NamedTuple):
    """What is left of the tree from one node down."""

    node: int
    patients: set[int]  # all of its patients, or at least enough of them
    cover: float
    children: tuple["_Branch", ...] = ()


def pruned(tree: State, leaves: Ints, patients: Ints, least: int, learning_rate: float) -> State | None:
    """Returns the tree without leaves of under `least` patients, or None if it has none. `leaves` holds each row's.

    A split that sets so few apart is dropped. They follow the other side's splits, or share one leaf with it.
    """
    span = int(patients.max()) + 1
    reached, members = np.divmod(np.unique(leaves * span + patients), span)
    bounds = np.searchsorted(reached, np.arange(len(tree["parents"]) + 1))
    if (np.diff(bounds)[tree["left_children"] == LEAF] >= least).all():
        return None
    lefts, rights, covers = (tree[name].tolist() for name in ("left_children", "right_children", "sum_hessian"))

    def branch(node: int) -> _Branch:
        if lefts[node] == LEAF:
            return _Branch(node, set(members[bounds[node] : bounds[node + 1]][:least].tolist()), covers[node])
        left, right = branch(lefts[node]), branch(rights[node])
        both, large = left.patients | right.patients, [side for side in (left, right) if len(side.patients) >= least]
        if len(large) == 2:
            return _Branch(node, both, left.cover + right.cover, (left, right))
        return large[0] if large and large[0].children else _Branch(node, both, covers[node])

    return _renumbered(tree, branch(0), learning_rate)


def _renumbered(tree: State, root: _Branch, learning_rate: float) -> State:
    """Numbers the nodes level by level, so that a right child follows its left one, as XGBoost assumes."""
    branches, parents, lefts = [root], [NO_PARENT], []
    for place, branch in enumerate(branches):
        lefts.append(len(branches) if branch.children else LEAF)
        branches += branch.children
        parents += [place] * len(branch.children)
    nodes, leaf = [branch.node for branch in branches], np.equal(lefts, LEAF)
    old = {name: field[nodes] for name, field in tree.items()}
    # XGBoost keeps the step that a split node would take as a leaf, before the learning rate.
    values = np.where(old["left_children"] == LEAF, old["split_conditions"], old["base_weights"] * learning_rate)
    return {name: np.where(leaf, 0, field) for name, field in old.items()} | {
        "base_weights": np.where(leaf, values, old["base_weights"]),
        "left_children": np.array(lefts),
        "right_children": np.where(leaf, LEAF, np.add(lefts, 1)),
        "parents": np.array(parents),
        "split_conditions": np.where(leaf, values, old["split_conditions"]),
        "sum_hessian": np.array([branch.cover for branch in branches]),
    }
