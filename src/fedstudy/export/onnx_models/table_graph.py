"""From a table's raw columns to a model's inputs, as `Triage` and `Pipeline.apply` go."""

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, pick
from fedstudy.codes import code
from fedstudy.data.cells import USUAL_GAPS
from fedstudy.export.onnx_models.graph import DOUBLE, INT64, ML, STRING, Graph, Value
from fedstudy.predict.saved_model import SavedModel
from fedstudy.preprocess.fitted import Scaling
from fedstudy.report.regression.equation import Expectation, Variable, codes_of, expectation_of, variables_of

_UNKNOWN = -1.0
_LARGEST = np.finfo(np.float64).max


def table_inputs(graph: Graph, model: SavedModel) -> tuple[Value, Value]:
    """Returns the inputs [row, input], and the marks [row, 1] of the rows that `predict` refuses."""
    variables, pipeline = variables_of(model), model.pipeline
    features, refused = _triaged(graph.joined(_column(graph, one).expanded() for one in variables), model, variables)
    owners = np.repeat(np.arange(len(variables)), [len(one.parts) for one in variables])
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)
    is_level = np.array([bool(one.column.levels) for one in variables])[owners]
    spread, gaps = features.take(owners), features.is_nan().take(owners)
    fills = np.concatenate([one.fill or np.zeros(len(one.parts)) for one in variables])
    parts = gaps.where(fills, graph.op("Where", is_level, spread.equals(places * 1.0).cast(), spread))
    each = [parts.take(np.flatnonzero(owners == at)) for at in range(len(variables))]
    if expectation := expectation_of(model):
        solved = _solved(parts, gaps, refused, expectation, owners, is_level, fills)
        for at in np.flatnonzero(expectation.filled).tolist():
            own = _decoded(solved.take(np.flatnonzero(owners == at)), variables[at], expectation.units[at])
            each[at] = features.take([at]).is_nan().where(own, each[at])
    if pipeline.settings.encode != "onehot":
        each = [own @ codes for own, codes in zip(each, codes_of(model), strict=False)]
    inputs, scaling = graph.joined(each), Scaling.of(pick(model.predictor.preprocessing, 0))
    unfilled = features.is_nan().take(pipeline.owners) & np.isnan(scaling.fill)[pipeline.owners]
    if pipeline.settings.impute == "none":
        inputs = unfilled.where(np.nan, inputs)
    elif pipeline.settings.encode == "target" and pipeline.schema.categories:
        # Declared imputation leaves such a gap with no level, and the last code is for that.
        last = model.predictor.preprocessing["codes"][0, -1, -1]
        inputs = unfilled.where(
            last[np.arange(len(pipeline.owners)) - pipeline.owners.searchsorted(pipeline.owners)], inputs
        )
    scaled = graph.op("Where", scaling.factor == 0, 0.0, (inputs - scaling.centre) * scaling.factor)
    return scaled.rounded_to_float(), refused


def _column(graph: Graph, variable: Variable) -> Value:
    """Returns a number, or the place of the level that a category's text counts as."""
    levels = variable.column.levels
    if not levels:
        return graph.input(variable.name, DOUBLE)
    # `predict` ignores letter case. ONNX can fold it only with a locale, so the usual spellings are listed.
    meanings = dict.fromkeys(sorted(USUAL_GAPS | {"", "NaN"}), np.nan)
    meanings = {text: gap for text, gap in meanings.items() if code(text) not in map(code, levels)}
    meanings |= dict(zip(levels, map(float, variable.counts_as), strict=True))
    cases = str.lower, str.upper, str.capitalize, str.title
    places = {case(text): place for text, place in meanings.items() for case in cases} | meanings
    keys = {"keys_strings": list(places), "values_floats": list(places.values()), "default_float": _UNKNOWN}
    return graph.input(variable.name, STRING).op("LabelEncoder", domain=ML, **keys).cast()


def _triaged(raw: Value, model: SavedModel, variables: list[Variable]) -> tuple[Value, Value]:
    """Returns the features with a gap in place of each wrong value, and the rows that are refused."""
    accepted, used = model.triage, np.array([one.used for one in variables])
    ends = [one.column.range or (0.0 if one.column.levels else -_LARGEST, _LARGEST) for one in variables]
    low, high = np.array(ends, dtype=np.float64).T
    centre, reach = np.array([accepted.near.get(one.name, (0.0, np.inf)) for one in variables]).T
    closed = np.array([not one.column.levels or one.name in accepted.closed for one in variables])
    wrong = (raw < low) | (raw > high)
    far = ((raw - centre).op("Abs") > reach) & ~raw.equals(0.0) & ~raw.equals(1.0)
    features = wrong.where(np.nan, raw)
    too_empty = (features.is_nan() & used).cast().total() > float(accepted.most_gaps)
    lacking = features.is_nan() & np.array([one.required for one in variables])
    return features, ((((wrong & closed) | far) & used) | lacking).any() | too_empty


def _solved(
    parts: Value, gaps: Value, refused: Value, expectation: Expectation, owners: Ints, is_level: Mask, fills: Floats
) -> Value:
    """Returns the expected values of `Filling.expected`, as [row, part]. Only those of gaps mean anything."""
    graph, means, slopes = parts.graph, np.array(expectation.means), np.array(expectation.slopes)
    units = np.where(is_level, 1, np.array(expectation.units)[owners])
    away = gaps.where(0.0, (parts - fills * ~is_level) / np.where(units, units, np.inf) - means)
    unknown = (gaps & np.array(expectation.filled)[owners] & ~refused).cast()
    # Each row's unknowns come first, so that the systems are no larger than the emptiest row needs.
    size = unknown.total().op("ReduceMax", keepdims=0).at_least(1.0).cast(INT64)
    places = unknown.op("TopK", size.expanded(), results=2)
    wanted = unknown.op("GatherElements", places, axis=1).expanded()
    among = graph.op("Gather", slopes.ravel(), places.expanded() * len(slopes) + places.expanded(1))
    turns = graph.op("Range", 0, size, 1).expanded()
    among = turns.equals(turns.op("Transpose")).cast() - among * wanted
    known = (away @ slopes.T).op("GatherElements", places, axis=1).expanded() * wanted

    def eliminated(turn: Value, system: Value) -> Value:
        # ONNX solves no equations, so this is a step of Gauss and Jordan. The fit's ridge keeps its pivots from 0.
        row = system.op("Gather", turn.expanded(), axis=1)
        row = row / row.op("Gather", turn.expanded(), axis=2)
        return turns.equals(turn).where(row, system - system.op("Gather", turn.expanded(), axis=2) * row)

    solution = graph.loop(size, graph.joined([among, known]), eliminated).take(-1)
    values = away.op("ScatterElements", places, solution, axis=1) + means
    values = values.at_least(-expectation.farthest).at_most(expectation.farthest)
    return (values / expectation.step).op("Round") * expectation.step


def _decoded(values: Value, variable: Variable, unit: float) -> Value:
    """Returns expected values as a number in its own unit, or as the shares of a category's levels."""
    assert variable.fill is not None
    if not variable.column.levels:
        low, high = variable.column.range or (-np.inf, np.inf)
        return (values * unit + variable.fill).at_least(float(low)).at_most(float(high))
    shares = values.at_least(0.0).at_most(1.0)
    return (shares.total() > 0.0).where(shares / shares.total(), variable.fill)
