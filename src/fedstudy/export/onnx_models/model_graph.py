"""Each built-in model of a table, from inputs [row, input] to outputs [row, output], as its `outputs` goes."""

import json
from collections import defaultdict
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import logit

from fedstudy.arrays import Floats, State, pick
from fedstudy.export.onnx_models.graph import FLOAT, ML, Value
from fedstudy.models.class_shares import ClassShares
from fedstudy.models.formula.formula_terms import _NEAREST, Factor
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.mixed.quadrature import NODES, SHARES
from fedstudy.models.model import Model
from fedstudy.models.naive_bayes import _UNSEEN, _Discriminant
from fedstudy.models.neural.mlp import Perceptron
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.families.ordinal import _ABSENT, _cuts, _width_odds
from fedstudy.models.regression.regression import Regression
from fedstudy.models.regression.terms.spline_basis import FEWEST_KNOTS
from fedstudy.models.trees import booster
from fedstudy.models.trees.tree_arrays import LEAF
from fedstudy.report.regression.equation import linear_part


def model_outputs(model: Model, states: State, inputs: Value) -> Value | None:
    """Returns the outputs of one set of weights, or None for a kind of model that has no graph."""
    state = pick(states, 0)
    if isinstance(model, Regression):
        return _regression(model, states, inputs)
    if isinstance(model, Formula):
        return _formula(model, state["parameters"], inputs)
    if isinstance(model, Perceptron):
        return _perceptron(model, state, inputs)
    if isinstance(model, ClassShares):
        return _for_each_row(state["logits"], inputs)
    if booster.Boosters.find(states):
        return _trees(booster.in_state(states)[0], inputs)
    if discriminant := _Discriminant.find(state):
        return _discriminant(discriminant, inputs)
    return None


def _for_each_row(values: Floats, inputs: Value) -> Value:
    return inputs.graph.op("Expand", values.astype(np.float64), inputs.take([0]).op("Shape"))


def _perceptron(model: Perceptron, state: State, values: Value) -> Value:
    for depth, layer in enumerate(model.dense_layers()):
        weight, bias = (
            values.graph.constant(one).cast() for one in (state[f"{layer}.weight"].T, state[f"{layer}.bias"])
        )
        values = (values.at_least(0.0) if depth else values) @ weight + bias
    return values


def _discriminant(fit: _Discriminant, inputs: Value) -> Value:
    away = inputs - fit.origin
    joint = away @ fit.slopes.T + fit.intercepts + (away * away) @ fit.curvatures.T
    joint = inputs.graph.op("Where", fit.seen, joint, joint.op("ReduceMin", [-1]) - _UNSEEN)
    return joint - joint.op("ReduceMax", [-1])


def _regression(model: Regression, states: State, inputs: Value) -> Value:
    state, (design, intercepts, slopes) = pick(states, 0), linear_part(model, states)
    linear = (
        _slope_columns(design, inputs) @ slopes.T + intercepts if slopes.size else _for_each_row(intercepts, inputs)
    )
    variance = float(state.get("site_variance", 0))
    if model.ratio != "odds_ratio":
        return linear + variance / 2 * (model.ratio == "rate_ratio")
    if not variance:
        return _class_logits(state, linear)
    each = _class_logits(state, linear.expanded(1) + variance**0.5 * NODES[:, None]).op("LogSoftmax", axis=-1)
    each = each + np.log(SHARES)[:, None]
    highest = each.op("ReduceMax", [1], keepdims=0)
    logs: Value = (each - highest.expanded(1)).exp().op("ReduceSum", [1], keepdims=0).op("Log") + highest
    return logs - logs.take([0])


def _slope_columns(design: Design, inputs: Value) -> Value:
    columns = [inputs.take(np.flatnonzero(design.used))]
    columns += [_pieces(inputs.take([source]), knots, count) for source, count, knots in design.splines]
    single, (first, second) = inputs.graph.joined(columns), design.products.T
    if not len(first):
        return single
    return inputs.graph.joined([single, single.take(first) * single.take(second) * (design.kept_products * 1.0)])


def _pieces(values: Value, knots: Floats, count: int) -> Value:
    """Returns a spline's pieces, each of which is a weighted sum of the cubes beyond the knots."""
    weights = np.zeros((len(knots), count))
    if len(knots) >= FEWEST_KNOTS:
        reach = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
        weights[:, : len(reach)] = np.vstack([np.eye(len(reach)), -reach, reach - 1]) / (knots[-1] - knots[0]) ** 2
    beyond = (values - knots).at_least(0.0)
    return (beyond * beyond * beyond) @ weights


def _formula(model: Formula, parameters: Floats, inputs: Value) -> Value:
    """Returns the last cause's output only. Those before it are 0, as the first of two classes' is."""
    each = (
        [_factor(one, inputs.take([model.columns.index(one.column)])) for one in own] for own in model.terms.values()
    )
    terms = inputs.graph.joined(reduce(Value.__mul__, term) for term in each)
    return terms.op("MatMul", parameters[1:, None]).op("Add", parameters[0])


def _factor(factor: Factor, values: Value) -> Value:
    match factor.shape:
        case "value":
            return values
        case "log":
            return values.op("Log")
        case "^":
            return values.op("Pow", float(factor.value))
        case "spline":
            return _pieces(values, np.array(factor.knots), len(factor.knots) - 2).take([int(factor.value) - 1])
        case "logit" | "cloglog":
            risks = values.at_least(_NEAREST).at_most(1 - _NEAREST)
            return (risks / (1.0 - risks) if factor.shape == "logit" else -(1.0 - risks).op("Log")).op("Log")
    compare = {"=": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
    return values.op(compare[factor.shape], float(np.float32(factor.value))).cast()


def _class_logits(state: State, linear: Value) -> Value:
    """Returns a logit for each class, under proportional odds or else against the first class."""
    if "present" not in state:
        return linear.op("Pad", [1, 0], 0.0, [-1])
    lower, upper = _cuts(state["present"], state["extras"])
    logs = _log_expit(upper - linear) + _log_expit(linear - lower) - np.log1p(_width_odds(upper - lower))
    return linear.graph.op("Where", state["present"], logs, _ABSENT)


def _log_expit(values: Value) -> Value:
    return values.at_most(0.0) - ((-values.op("Abs")).exp() + 1.0).op("Log")


def _trees(stored: bytes, inputs: Value) -> Value:
    """DART's weights are in the leaves of the booster that `predict` reads, so it needs no case of its own."""
    learner = json.loads(booster._to_read(stored).save_raw("json"))["learner"]
    forest = learner["gradient_booster"]["model"]
    base = np.ravel(json.loads(learner["learner_model_param"]["base_score"])).astype(np.float64)
    base = logit(base) if learner["objective"]["name"] == "binary:logistic" else base
    if not forest["trees"]:
        return _for_each_row(base, inputs)
    fields: dict[str, list[Any]] = defaultdict(list)
    for number, (tree, output) in enumerate(zip(forest["trees"], forest["tree_info"], strict=True)):
        reached = [0]  # XGBoost keeps the nodes that it has pruned away
        for node in reached:
            left, right = tree["left_children"][node], tree["right_children"][node]
            value, is_leaf = float(tree["split_conditions"][node]), left == LEAF
            own = {
                "nodes_treeids": number,
                "nodes_nodeids": node,
                "nodes_modes": "LEAF" if is_leaf else "BRANCH_LT",
                "nodes_featureids": 0 if is_leaf else tree["split_indices"][node],
                "nodes_values": value,
                "nodes_truenodeids": max(left, 0),
                "nodes_falsenodeids": max(right, 0),
                "nodes_missing_value_tracks_true": tree["default_left"][node],
            }
            if is_leaf:
                own |= {"target_treeids": number, "target_nodeids": node, "target_ids": output, "target_weights": value}
            else:
                reached += [left, right]
            for name, entry in own.items():
                fields[name].append(entry)
    return inputs.cast(FLOAT).op("TreeEnsembleRegressor", domain=ML, n_targets=len(base), **fields).cast() + base
