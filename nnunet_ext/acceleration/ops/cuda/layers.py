"""The GPU implementations of layers. Each maps a layer and its input (batch, channel, *space) to its output.

Outputs are channels-last, so that no layer converts a memory format.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.acceleration.config import AccelerationConfig, is_triton_available
from nnunet_ext.acceleration.ops.cuda.convolution import convolve_volume
from nnunet_ext.acceleration.ops.cuda.library import cast_for_autocast, from_volume, to_volume
from nnunet_ext.acceleration.ops.cuda.norm import normalize_and_activate
from nnunet_ext.acceleration.overrides import get_forward, has_hooks

_ALIGNMENT = 8  # Tensor cores need channel counts that fill 16 bytes.
_GROUP_WIDTH = 32  # A depthwise convolution runs as a grouped one with diagonal weights, in groups of this width.


def is_convolution_supported(layer: Any, config: AccelerationConfig) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def is_transposed_convolution_supported(layer: Any, config: AccelerationConfig) -> bool:
    is_disjoint = layer.kernel_size == layer.stride and max(layer.dilation) == layer.groups == 1
    return is_disjoint and not any((*layer.padding, *layer.output_padding))


def is_instance_norm_supported(layer: Any, config: AccelerationConfig) -> bool:
    is_instance_norm = type(layer) in (nn.InstanceNorm2d, nn.InstanceNorm3d)
    return is_instance_norm and not layer.track_running_stats and is_triton_available(config.device)


def has_fusable_layers(sequential: nn.Sequential, config: AccelerationConfig) -> bool:
    return any(is_instance_norm_supported(layer, config) for layer in sequential)


def run_sequential(sequential: nn.Sequential, x: Tensor) -> Tensor:
    """Run each group of a convolution, an instance norm and an activation as two operators.

    The norm cancels the bias of the convolution, so that is not added. A layer with hooks runs on its own.
    """
    layers: list[Any] = list(sequential)
    is_fused = [_is_accelerated(layer, run_instance_norm) for layer in layers]
    canceled_bias, has_run = None, False
    for index, (layer, following) in enumerate(itertools.zip_longest(layers, layers[1:])):
        if has_run:
            has_run = False
        elif following is not None and is_fused[index + 1] and _is_accelerated(layer, run_convolution):
            x, canceled_bias = _apply_convolution(layer, x, None), layer.bias
        elif is_fused[index]:
            has_run = type(following) in (nn.LeakyReLU, nn.ReLU, nn.Mish) and not has_hooks(following)
            x, canceled_bias = run_instance_norm(layer, x, following if has_run else None, canceled_bias), None
        else:
            x = layer(x)
    return x


def _is_accelerated(layer: nn.Module, forward: object) -> bool:
    return get_forward(layer) is forward and not has_hooks(layer)


def run_instance_norm(
    layer: Any, x: Tensor, activation: nn.Module | None = None, canceled_bias: Tensor | None = None
) -> Tensor:
    if layer.affine:
        weight, bias = layer.weight.float(), layer.bias.float()
    else:
        weight, bias = torch.ones(x.shape[1], device=x.device), torch.zeros(x.shape[1], device=x.device)
    if canceled_bias is not None and torch.is_grad_enabled():
        bias = bias + 0 * canceled_bias  # DDP and weight decay need its gradient, which is zero.
    slope = float(getattr(activation, "negative_slope", activation is None))
    y = normalize_and_activate(
        x.movedim(1, -1).contiguous(), weight, bias, layer.eps, slope, isinstance(activation, nn.Mish)
    )[0]
    return y.movedim(-1, 1)


def run_convolution(layer: Any, x: Tensor) -> Tensor:
    return _apply_convolution(layer, x, layer.bias)


def _apply_convolution(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    volume, weight, groups = to_volume(cast_for_autocast(x)), to_volume(cast_for_autocast(layer.weight)), layer.groups
    stride, padding, dilation = _get_3d(layer.stride, 1), _get_3d(layer.padding, 0), _get_3d(layer.dilation, 1)
    if max(layer.kernel_size) == groups == 1 and not any(padding):
        strided = volume[:, :: stride[0], :: stride[1], :: stride[2]] if max(stride) > 1 else volume
        return from_volume(_multiply_channels(strided, weight.flatten(1), bias), x.ndim)
    if groups == layer.in_channels == layer.out_channels and groups % _ALIGNMENT == 0:
        width = math.gcd(groups, _GROUP_WIDTH)
        diagonal = torch.eye(width, device=x.device, dtype=weight.dtype).repeat(groups // width, 1)
        weight, groups = weight * diagonal[:, None, None, None], groups // width
    elif groups == 1 and layer.in_channels > _ALIGNMENT and layer.in_channels % _ALIGNMENT:
        volume, weight = _align_channels(volume, _GROUP_WIDTH), _align_channels(weight, _GROUP_WIDTH)
    y = convolve_volume(volume, weight, stride, padding, dilation, groups)
    return from_volume(y if bias is None else y + bias.to(y.dtype), x.ndim)


def run_transposed_convolution(layer: Any, x: Tensor) -> Tensor:
    """With a kernel as large as its stride, each input voxel gives one block of outputs by a matrix product."""
    volume, stride = to_volume(cast_for_autocast(x)), _get_3d(layer.stride, 1)
    weight = cast_for_autocast(layer.weight).movedim((0, 1), (-1, -2)).flatten(0, -2)
    blocks = functional.linear(volume, weight).unflatten(-1, (*stride, layer.out_channels))
    size = [length * factor for length, factor in zip(volume.shape[1:4], stride, strict=True)]
    y = blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(x.shape[0], *size, layer.out_channels)
    return from_volume(y if layer.bias is None else y + layer.bias.to(y.dtype), x.ndim)


def run_upsample(layer: nn.Upsample, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # It would return float32, and promote all that is joined to it.
        return nn.Upsample.forward(layer, x)


def _multiply_channels(volume: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a pointwise convolution with ``weight`` (output, input) as a matrix product of aligned widths."""
    output_count = weight.shape[0]
    weight = _align_channels(_align_channels(weight).T).T
    bias = None if bias is None else _align_channels(bias.to(weight.dtype))
    y = functional.linear(_align_channels(volume), weight, bias)
    return y if y.shape[-1] == output_count else y[..., :output_count].contiguous()


def _align_channels(x: Tensor, alignment: int = _ALIGNMENT) -> Tensor:
    return functional.pad(x, (0, -x.shape[-1] % alignment)) if x.shape[-1] % alignment else x


def _get_3d(values: Sequence[int], default: int) -> list[int]:
    return [default] * (3 - len(values)) + list(values)
