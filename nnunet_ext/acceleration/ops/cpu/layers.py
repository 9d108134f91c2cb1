"""The CPU implementations of layers. Each maps a layer and its input (batch, channel, *space) to its output."""

from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ext.acceleration.memory_format import convert_memory_format, get_channels_last_format, get_memory_format
from nnunet_ext.acceleration.ops.cpu import convolution, depthwise, mish, norm, winograd
from nnunet_ext.acceleration.overrides import has_hooks


def is_affine_instance_norm(layer: Any) -> bool:
    return type(layer) in (nn.InstanceNorm2d, nn.InstanceNorm3d) and layer.affine and not layer.track_running_stats


def is_convolution_block(block: nn.Sequential) -> bool:
    """Return whether ``block`` is exactly a convolution, an affine instance norm and an in-place activation."""
    if len(block) != 3 or type(block[0]) not in (nn.Conv2d, nn.Conv3d) or not is_affine_instance_norm(block[1]):
        return False
    return type(block[2]) in (nn.LeakyReLU, nn.ReLU) and bool(block[2].inplace)


def run_convolution_block(block: Any, x: Tensor) -> Tensor:
    """Without gradients or hooks, nothing else reads the convolution's output, so the norm overwrites it."""
    if torch.is_grad_enabled() or any(map(has_hooks, block)):
        return nn.Sequential.forward(block, x)
    return norm.normalize_in_place(block[0](x), block[1].weight, block[1].bias, block[1].eps, block[2])


def run_cpu_instance_norm(layer: Any, x: Tensor) -> Tensor:
    return norm.normalize_instances(x, layer.weight, layer.bias, layer.eps)


def run_native_instance_norm(layer: nn.Module, x: Tensor) -> Tensor:
    """Run torch's own layer, whose gradient for a single sample is wrong on a CPU unless it arrives channels-first."""
    return convert_memory_format(type(layer).forward(layer, x), get_channels_last_format(x.ndim))


def run_slicewise_instance_norm(layer: Any, x: Tensor) -> Tensor:
    if x.shape[2:].numel() < norm.LONG_SUM:
        return type(layer).forward(layer, x)
    return norm.normalize_instances_slicewise(x, layer.weight, layer.bias, layer.eps)


def run_mish(layer: nn.Mish, x: Tensor) -> Tensor:
    return mish.Mish.apply(x) if x.dtype == torch.bfloat16 else nn.functional.mish(x)


def run_cpu_convolution(layer: nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    if convolution.is_float32(x) and winograd.is_winograd_faster(layer, x[:, 0].numel()):
        return winograd.WinogradConvolution.apply(x, layer.weight, layer.bias)
    if torch.is_grad_enabled():
        return convolution.convolve_for_training(layer, x)
    return convolution.convolve_for_inference(layer, x)


def run_cpu_texture(module: Any, x: Tensor) -> Tensor:
    convolved = depthwise.convolve_depthwise(x, [branch[0].weight for branch in module.branches])
    activated = []
    for (_, norm_layer, activation), y in zip(module.branches, convolved, strict=True):
        # torch's own norm keeps a channels-first map as it is, so only the mixture changes its memory format.
        activated.append(activation(type(norm_layer).forward(norm_layer, y) if y.is_contiguous() else norm_layer(y)))
    return convert_memory_format(module.mix_branches(activated), get_memory_format(x))
