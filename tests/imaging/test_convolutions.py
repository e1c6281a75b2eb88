"""Rearranged convolutions, against torch's own. Autocast leaves float64 as it is."""

from functools import partial

import numpy as np
import pytest
import torch

from fedstudy.models.imaging.convolutions import RearrangedInFloat32, mixed_precision

MODES = [RearrangedInFloat32, partial(mixed_precision, torch.device("cpu"))]


def compared(layer, shape, mode):
    """The step that gave the output, once it and every gradient are found to be torch's."""
    maps = torch.tensor(np.random.default_rng(0).normal(size=(2, layer.in_channels, *shape)), requires_grad=True)

    def found():
        output = layer.double()(maps)
        return output, *torch.autograd.grad(output.sin().sum(), [maps, *layer.parameters()])

    expected = found()
    with mode():
        ours = found()
    torch.testing.assert_close(ours, expected)
    return ours[0].grad_fn


@pytest.mark.parametrize("mode", MODES, ids=["float32", "mixed"])
@pytest.mark.parametrize(("shape", "kernel", "stride"), [((2, 2, 2), 3, 1), ((3, 4, 3), 3, 2), ((3, 4, 3), 1, 2)])
def test_a_deep_layer_of_a_scan_is_a_product(shape, kernel, stride, mode):
    assert "Convolution" not in compared(torch.nn.Conv3d(6, 5, kernel, stride, kernel // 2), shape, mode).name()


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), ((1, 3), (1, 2), (0, 1)), (2, 1, 0)])
def test_a_deep_layer_of_a_picture_is_a_product(kernel, stride, padding):
    layer = torch.nn.Conv2d(6, 5, kernel, stride, padding)
    assert "Convolution" not in compared(layer, (2, 3), RearrangedInFloat32).name()


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(7, 2, 3), ((2, 3, 5), (1, 2, 3), (0, 1, 2))])
def test_a_scans_first_layer_has_its_last_axis_as_channels(kernel, stride, padding):
    layer = torch.nn.Conv3d(1, 4, kernel, stride, padding)
    step = compared(layer, (9, 8, 11), RearrangedInFloat32)
    assert step.next_functions[1][0].name() != "torch::autograd::AccumulateGrad"


@pytest.mark.parametrize(("kind", "shape"), [(torch.nn.Conv2d, (2, 2)), (torch.nn.Conv3d, (2, 2, 2))])
@pytest.mark.parametrize(
    "unusual", [{"groups": 2}, {"dilation": 2, "padding": 2}, {"padding": "same"}, {"padding_mode": "circular"}]
)
def test_an_unusual_layer_keeps_its_meaning(kind, shape, unusual):
    layer = kind(4, 6, 3, **{"padding": 1} | unusual)
    is_torchs = "Convolution" in compared(layer, shape, RearrangedInFloat32).name()
    # Such a layer pads by itself, and then calls a plain convolution.
    assert is_torchs == ("padding_mode" not in unusual)
