"""The CPU convolution algorithms against torch's own."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnunet_ext.acceleration.ops.cpu import convolution, depthwise, fft_convolution, winograd
from nnunet_ext.acceleration.patching import accelerate_network
from tests.acceleration.helpers import FLOAT32
from tests.architectures.contract import convolve_by_shifts


def compute_with_gradients(function, *inputs):
    outputs = function(*inputs)
    torch.manual_seed(0)
    return [*outputs, *torch.autograd.grad(outputs, inputs, [torch.randn(o.shape).to(o) for o in outputs])]


def convolve_directly(x, weight, bias=None, groups=1):
    padding = [k // 2 for k in weight.shape[2:]]
    return (torch.conv3d if x.ndim == 5 else torch.conv2d)(x, weight, bias, padding=padding, groups=groups)


@pytest.mark.parametrize("algorithm", depthwise.ALGORITHMS)
@given(size=st.lists(st.integers(1, 11), min_size=2, max_size=3), flat=st.booleans())
def test_depthwise_algorithm_matches_torch(algorithm, size, flat):
    shapes = [(2, 3, *size), *((3, 1, 1 if flat else k, *[k] * (len(size) - 1)) for k in (3, 5, 7, 9))]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    actual = compute_with_gradients(lambda x, *kernels: depthwise.ALGORITHMS[algorithm](x, list(kernels)), *inputs)
    torch.testing.assert_close(
        actual, compute_with_gradients(lambda x, *ks: [convolve_directly(x, k, groups=3) for k in ks], *inputs)
    )


@pytest.mark.parametrize("matrix_unit", [False, True])
def test_blocked_depthwise_matches_torch_with_either_block_size(matrix_unit, monkeypatch):
    monkeypatch.setattr(convolution, "_HAS_MATRIX_UNIT", matrix_unit)
    shapes = [(2, 3, 7, 10, 5), (3, 1, 7, 7, 7), (3,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    actual = compute_with_gradients(lambda *tensors: [convolution.convolve_blocked_depthwise(*tensors)], *inputs)
    torch.testing.assert_close(
        actual, compute_with_gradients(lambda *tensors: [convolve_directly(*tensors, groups=3)], *inputs)
    )


@pytest.mark.parametrize("size", [(6, 7), (1, 70), (2, 130, 3)])
def test_fft_convolution_in_channel_groups_and_on_flat_maps_matches_shifts(size, monkeypatch):
    monkeypatch.setattr(fft_convolution, "_VOXELS_PER_GROUP", 2 * 2 * 6 * 7)
    shapes = [(2, 5, *size), (5, 1, *[5] * len(size))]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    lengths = fft_convolution._SpatialTransform(inputs[0], inputs[1:]).lengths
    assert lengths[1] <= 16 * lengths[0]  # Beyond that, oneMKL overflows the heap.
    actual = compute_with_gradients(fft_convolution.FftConvolution.apply, *inputs)
    torch.testing.assert_close(actual, compute_with_gradients(lambda *a: [convolve_by_shifts(*a)], *inputs))


@given(st.sampled_from([(3, 3, 3), (1, 3, 3), (3, 3)]), st.lists(st.integers(1, 14), min_size=4, max_size=4), st.data())
def test_winograd_matches_torch(kernel, sides, data):
    shapes = [(sides[0] % 3 + 1, 3, *sides[-len(kernel) :]), (4, 3, *kernel), (4,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_VOXELS_PER_CALL", data.draw(st.sampled_from([1, 40, 2048])))
        actual = compute_with_gradients(lambda *a: [winograd.WinogradConvolution.apply(*a)], *inputs)
    torch.testing.assert_close(actual, compute_with_gradients(lambda *a: [convolve_directly(*a)], *inputs))


def test_wide_float32_layer_uses_winograd_accurately(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    layer, x = nn.Conv3d(32, 32, 3, padding=1), torch.randn(1, 32, 16, 16, 18) + 1
    expected, actual = (
        copy.deepcopy(layer).double()(x.double()),
        accelerate_network(nn.Sequential(layer), FLOAT32)[0](x),
    )
    assert "Winograd" in type(actual.grad_fn).__name__
    assert (actual - expected).abs().max() < 1e-4
