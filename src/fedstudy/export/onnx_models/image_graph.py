"""From pictures or scans to a network's outputs, as `fed` and the torch module go."""

import io
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from torch.onnx.utils import register_custom_op_symbolic

from fedstudy.arrays import State, pick
from fedstudy.export.onnx_models.graph import FLOAT, OPSET, PIXELS, Graph, Value
from fedstudy.models.frozen.embedder import frozen_on
from fedstudy.models.frozen.frozen_module import Frozen
from fedstudy.models.imaging.image_module import ImageModule
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.predict.saved_model import SavedModel
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.images.embedded_pipeline import EmbeddedPipeline
from fedstudy.preprocess.images.image_pipeline import ImagePipeline
from fedstudy.preprocess.images.pixels import Pixels
from fedstudy.problems import Problem, StudyError

_WITHIN_ONE = [1, 2, 3]  # the axes of one picture or scan


def _pixels(model: SavedModel) -> Pixels:
    assert isinstance(model.pipeline, ImagePipeline | EmbeddedPipeline)
    return model.pipeline.pixels(pick(model.predictor.preprocessing, 0), np.zeros(0, dtype=object))


def image_input(graph: Graph, model: SavedModel) -> Value:
    """Returns the input as doubles. It is laid out as `Pixels.batch` gives it."""
    box, side = (pixels := _pixels(model)).box, pixels.rendering.size
    return graph.input(PIXELS, FLOAT if box else onnx.TensorProto.UINT8, box or (side, side, 3)).cast()


def image_outputs(
    graph: Graph, model: SavedModel, network: ImageNetwork, states: State, columns: Value | None
) -> Value:
    """Returns the outputs [row, output] of one set of weights. `columns` are the inputs from any that it is shown."""
    return _through(graph, model, network.module(pick(states, 0)).eval(), columns)


def embedded_inputs(graph: Graph, model: SavedModel) -> Value:
    """Returns the pictures' scaled features [row, input], as `EmbeddedPipeline.apply` gives them."""
    pipeline = model.pipeline
    assert isinstance(pipeline, EmbeddedPipeline) and model.network
    features = _through(graph, model, frozen_on(torch.device("cpu"), pipeline.settings, model.network))
    if pipeline.by_row:
        features -= features.total() / float(pipeline.features)
        features /= ((features * features).total() / float(pipeline.features)).op("Sqrt").at_least(1e-12)
    scaling, own = Scaling.of(pick(model.predictor.preprocessing, 0)), slice(-pipeline.features, None)
    return ((features - scaling.centre[own]) * scaling.factor[own]).rounded_to_float()


def _through(graph: Graph, model: SavedModel, module: ImageModule | Frozen, columns: Value | None = None) -> Value:
    """Returns what the module gives for the images, once they are normalised."""
    pixels = _pixels(model)
    normalise, side = pixels.settings.normalise, pixels.rendering.size
    if pixels.box:
        shape, scans = (1, *pixels.box), image_input(graph, model)
        outside = scans.is_nan()
        scans = outside.where(0.0, scans)
        if normalise == "standard":
            voxels = (~outside).cast().op("ReduceSum", _WITHIN_ONE).at_least(1.0)
            scans = outside.where(0.0, scans - scans.op("ReduceSum", _WITHIN_ONE) / voxels)
            scans /= (scans.op("ReduceSumSquare", _WITHIN_ONE) / voxels).op("Sqrt").at_least(1e-3)
        images = scans.expanded(1)
    else:
        shape, pictures = (3, side, side), image_input(graph, model) / 255.0
        if normalise == "standard":
            pictures -= pictures.op("ReduceMean", _WITHIN_ONE)
            variance = pictures.op("ReduceSumSquare", _WITHIN_ONE) / (3.0 * side**2 - 1)
            pictures /= variance.op("Sqrt").at_least(1 / 255)
        elif normalise != "none":
            pictures = (pictures - module.mean.double().numpy()) / module.std.double().numpy()
        images = pictures.op("Transpose", perm=[0, 3, 1, 2])
    if columns and isinstance(module, ImageModule) and module.columns:
        body = _traced(module, shape, (module.columns.in_features,))
        return graph.for_each_row(body, images.cast(FLOAT), columns.cast(FLOAT)).cast()
    return graph.for_each_row(_traced(module, shape), images.cast(FLOAT)).cast()


def _traced(module: torch.nn.Module, *shapes: tuple[int, ...]) -> onnx.GraphProto:
    """Returns the graph for one row, since tracing fixes the number of rows in some networks, such as transformers.

    Torch's newer exporter does not trace, but it needs onnxscript.
    """
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            register_custom_op_symbolic("aten::mT", _transposed, OPSET)
            given = tuple(torch.zeros(1, *shape) for shape in shapes)
            torch.onnx.export(module, given, file, opset_version=OPSET, dynamo=False)
    except RuntimeError as error:
        cause = f"Torch cannot write this network as ONNX: {str(error).partition(chr(10))[0].rstrip('.')}."
        raise StudyError(Problem("model", cause, "Use `fedstudy predict`, or train another network.")) from error
    return onnx.load_from_string(file.getvalue()).graph


def _transposed(graph: Any, tokens: Any) -> Any:
    """Stands for `Tensor.mT`, which lays a transformer's tokens out as a map and which the exporter lacks."""
    *first, rows, columns = range(tokens.type().dim())
    return graph.op("Transpose", tokens, perm_i=[*first, columns, rows])


def preparation(model: SavedModel) -> list[str]:
    """Returns the steps that a caller must take first, which are those of `Picture.render` or `Scan.render`."""
    pixels = _pixels(model)
    rendering = pixels.rendering
    window = rendering.window and f"from {rendering.window[0]:g} to {rendering.window[1]:g}"
    if not pixels.box:
        deeper = window or "by a DICOM file's own window or table, or else from the lowest to the highest"
        stains = f"Normalise the stains with `{rendering.stains}` in fedstudy.data.imaging.pictures.stains."
        return [
            f"Decode the picture as a viewer shows it, in 8-bit RGB. Scale values of over 8 bits {deeper}.",
            f"Resize the whole of it to {rendering.size} × {rendering.size} pixels with Pillow's bicubic filter.",
            *[stains] * bool(rendering.stains),
            "Give uint8 [row, y, x, colour].",
        ]
    spacing, box = (" × ".join(f"{side:g}" for side in sides) for sides in (rendering.spacing, pixels.box))
    mask = (
        f"Grow the mask by {rendering.mask_margin:.0%} of the radius of a sphere of its volume. Set the voxels outside "
        "it to NaN, and crop to the rest."
    )
    return [
        "Decode the scan. Along an axis whose voxels grow r times, blur it with a Gaussian of SD (r - 1) / 2 voxels.",
        f"Resample it linearly to {spacing} mm about its centre, with x to the right, y to the front and z to the top.",
        *[mask] * model._card.masks,
        f"Scale the values {window or 'from the lowest to the highest'} onto 0 to 1, clip them, and round to float16.",
        f"Pad with NaN, or cut, to {box} voxels about the centre. An odd voxel goes at the far end.",
        "Give float32 [row, x, y, z].",
    ]
