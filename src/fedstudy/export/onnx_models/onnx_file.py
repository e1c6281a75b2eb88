"""Joins preprocessing, model and outcome into one graph, and describes it in the file's metadata."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, checker, helper

from fedstudy.arrays import State
from fedstudy.export.onnx_models.graph import IR_VERSION, ML, ML_OPSET, OPSET, PIXELS, Graph, Value
from fedstudy.export.onnx_models.model_graph import model_outputs
from fedstudy.export.onnx_models.outcome_graph import predicted_columns
from fedstudy.export.onnx_models.table_graph import table_inputs
from fedstudy.files import writable, write_whole
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.predict.saved_model import SavedModel
from fedstudy.preprocess.fitted import stretch_of
from fedstudy.preprocess.steps.bins import BEYOND
from fedstudy.problems import Problem, StudyError
from fedstudy.report.regression.equation import variables_of
from fedstudy.study.catalogue import plugin_of
from fedstudy.version import VERSION

_INSTEAD = "Send the saved model's folder instead, for use with `fedstudy predict`."
_CAUTION = "This is a research model. It is not a medical device, and must not decide anyone's care."


def write_onnx(model: SavedModel, path: Path) -> None:
    """Writes the model with all its preprocessing. Raises StudyError, and writes nothing, if it has no ONNX form."""
    content = _onnx_model(model).SerializeToString()
    with writable(path):
        write_whole(path, content)


def _onnx_model(model: SavedModel) -> ModelProto:
    where, schema, predictor = f"model {model.model.type}", model.pipeline.schema, model.predictor
    no_graph = Problem(where, "This model is computed by Python code that ONNX cannot hold.", _INSTEAD)
    if plugin_of(model.model):
        raise StudyError(Problem(where, "This model is a plug-in's Python code, which ONNX cannot hold.", _INSTEAD))
    if model.network and model.pipeline.settings.spacing:
        cause = "This model embeds each scan at its own size, or by slices that it chooses, which ONNX cannot hold."
        raise StudyError(Problem(where, cause, _INSTEAD))
    if model.has_bags:
        raise StudyError(Problem(where, "This model pools a record's images, which the ONNX file would not.", _INSTEAD))
    if model.pipeline.settings.shows_image and PIXELS in schema.predictors:
        raise StudyError(Problem(where, f'A column is called "{PIXELS}", as the input for images is.', _INSTEAD))
    size = sum(array.nbytes for own, _ in predictor.voters() for array in own.values())
    size += model.network.stat().st_size if model.network and model.network.is_file() else 0
    if size > 0.95 * checker.MAXIMUM_PROTOBUF:
        raise StudyError(Problem(where, "Its weights are over the 2 GB that one ONNX file holds.", _INSTEAD))
    graph = Graph([*schema.columns, *schema.outcome_columns.values()])
    inputs, refused = (
        table_inputs(graph, model.for_columns()) if schema.predictors else (None, graph.constant([[False]]))
    )
    if model.network:
        from fedstudy.export.onnx_models.image_graph import embedded_inputs

        inputs = graph.joined([*([inputs] if inputs else []), embedded_inputs(graph, model)])
    stretch, logits = stretch_of(predictor.preprocessing)[0], graph.constant(predictor.shift[0])
    for own, vote in predictor.voters():
        states = model.model.at_site(own, None)
        if inputs and (model.network or not model.pipeline.settings.shows_image):
            outputs = model_outputs(model.model, states, inputs)
        else:
            outputs = _of_images(graph, model, states, inputs)
        if outputs is None:
            raise StudyError(no_graph)
        # Two classes may share one output, which is the second's.
        lacking = len(stretch) - outputs.op("Shape", start=1)
        outputs = outputs.rounded_to_float().op("Pad", graph.joined([lacking, graph.constant([0])]), 0.0, [1])
        logits = logits + outputs * float(vote[0]) * stretch
    refused |= (~(logits.op("Abs") < np.inf)).any()
    meanings = []
    for name, meaning, value, kind in predicted_columns(model, refused.where(0.0, logits), refused.take(0)):
        graph.output(name, value, kind)
        meanings.append(meaning)
    found = helper.make_model(
        graph.finished(model.model.type),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(ML, ML_OPSET)],
        ir_version=IR_VERSION,
        producer_name="fedstudy",
        producer_version=VERSION,
        doc_string=f"This is {model.model.describe()}. Its outcome: {model.outcome.describe()} {_CAUTION}",
    )
    about = _inputs(graph, model) | {"outputs": dict(zip(graph.outputs, meanings, strict=True))}
    helper.set_model_props(found, {key: json.dumps(value, ensure_ascii=False) for key, value in about.items()})
    return found


def _of_images(graph: Graph, model: SavedModel, states: State, columns: Value | None) -> Value | None:
    from fedstudy.export.onnx_models.image_graph import image_input, image_outputs

    if isinstance(model.model, ImageNetwork):
        return image_outputs(graph, model, model.model, states, columns)
    return model_outputs(model.model, states, image_input(graph, model).op("Flatten"))


def _inputs(graph: Graph, model: SavedModel) -> dict[str, Any]:
    """Returns the metadata on what the graph takes. An input that is no predictor is a count's exposure."""
    inputs: dict[str, Any] = {name: {"type": "number", "exposure": True} for name in graph.inputs}
    steps = []
    if model.pipeline.settings.shows_image:
        from fedstudy.export.onnx_models.image_graph import preparation

        inputs[PIXELS], steps = {"type": model.modality.kind}, preparation(model)
    if not model.pipeline.schema.predictors:
        return {"inputs": inputs, "preparation": steps}
    accepted = model.triage
    for variable, fill in zip(variables_of(model.for_columns()), accepted.fills, strict=True):
        own = variable.column.model_dump(mode="json", exclude_defaults=True, exclude={"synonyms"})
        inputs[variable.name] = own | {"used": variable.used, "required": variable.required}
        inputs[variable.name] |= {"fill": fill} if fill and not variable.required else {}
        centre, reach = accepted.near.get(variable.name, (0, np.inf))
        if variable.used and reach < BEYOND:
            inputs[variable.name]["accepted"] = [float(f"{end:.6g}") for end in (centre - reach, centre + reach)]
    steps += [
        'Give each column as a vector: numbers as doubles with NaN for a gap, and levels as text with "" for one.'
    ]
    return {"inputs": inputs, "preparation": steps, "most_gaps": accepted.most_gaps}
