"""TGU-Net's texture module (TEM) on a GPU, in the block layout of ``space_to_depth``.

The four branches run as two convolutions, since the two small kernels need fewer taps than the two large ones. With
instance norms, one operator then normalizes, pools and mixes them without storing an activated branch.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.ops.cuda.layers import is_instance_norm_supported
from nnunet_ext.acceleration.ops.cuda.library import cast_for_autocast, define_operator, from_volume, to_volume
from nnunet_ext.acceleration.ops.cuda.space_to_depth import convolve_blocks, get_block_shape, unpack_blocks


def is_texture_supported(module: Any, config: AccelerationConfig) -> bool:
    """Return whether the module has four depthwise branches that keep the size, with growing kernels."""
    layers: list[Any] = [branch[0] for branch in module.branches if type(branch) is nn.Sequential and len(branch) == 3]
    if len(layers) != 4 or len(module.branches) != 4 or not all(map(_is_centered_depthwise, layers)):
        return False
    axes = list(zip(*(layer.kernel_size for layer in layers), strict=True))
    return all(list(sizes) == sorted(sizes) for sizes in axes) and max(layers[-1].kernel_size) > 1


def _is_centered_depthwise(layer: Any) -> bool:
    if type(layer) not in (nn.Conv2d, nn.Conv3d) or layer.bias is not None or layer.padding_mode != "zeros":
        return False
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels and max(*layer.stride, *layer.dilation) == 1
    return is_depthwise and layer.padding == tuple((k - 1) / 2 for k in layer.kernel_size)


def is_fused_texture_supported(module: Any, config: AccelerationConfig) -> bool:
    if not is_texture_supported(module, config):
        return False
    has_fusable_branches = all(
        is_instance_norm_supported(norm, config) and norm.affine and type(activation) is nn.ReLU
        for _, norm, activation in module.branches
    )
    has_equal_eps = len({getattr(branch[1], "eps", None) for branch in module.branches}) == 1
    has_default_scorer = list(map(type, module.scorer.children())) == [nn.Linear, nn.LayerNorm, nn.ReLU, nn.Linear]
    return has_fusable_branches and has_equal_eps and has_default_scorer and len(list(module.scorer.parameters())) == 6


def run_texture(module: Any, x: Tensor) -> Tensor:
    """Convolve in blocks, and leave the rest to the module's own layers. This needs no Triton and takes any norm."""
    pairs, block, size = _convolve_branches(module, x)
    outputs = [unpack_blocks(pair[..., index, :], block, [0, 0, 0], size) for pair in pairs for index in range(2)]
    branches = zip(module.branches, outputs, strict=True)
    return module.mix_branches([branch[2](branch[1](from_volume(output, x.ndim))) for branch, output in branches])


def run_fused_texture(module: Any, x: Tensor) -> Tensor:
    pairs, block, size = _convolve_branches(module, x)
    norms = [branch[1] for branch in module.branches]
    affine = torch.stack([torch.stack([getattr(norm, name) for norm in norms], 1) for name in ("weight", "bias")])
    scorer = [parameter.float() for parameter in module.scorer.parameters()]
    mixed = mix_branches(*pairs, affine.float(), scorer, norms[0].eps, module.scorer[1].eps, block, size)[0]
    return from_volume(unpack_blocks(mixed, block, [0, 0, 0], size), x.ndim)


def _convolve_branches(module: Any, x: Tensor) -> tuple[list[Tensor], list[int], list[int]]:
    volume, kernels = (
        to_volume(cast_for_autocast(x)),
        [to_volume(branch[0].weight)[..., 0] for branch in module.branches],
    )
    block = get_block_shape(kernels[-1].shape[1:])
    return [convolve_blocks(volume, pair, block) for pair in (kernels[:2], kernels[2:])], block, list(volume.shape[1:4])


def _pool_branches(affine: Tensor, active_means: Tensor) -> Tensor:
    """The mean of ``relu(weight * normalized + bias)`` follows from the means over the active voxels."""
    return (affine[1] * active_means[0] + affine[0] * active_means[1]).sum(-1)


def _score_branches(pooled: Tensor, scorer: Sequence[Tensor], eps: float) -> Tensor:
    """Return the weights of the mixture (batch, channel, branch), as ``TextureEnhancement.mix_branches`` does."""
    with torch.autocast(pooled.device.type, enabled=False):
        hidden = functional.linear(pooled, scorer[0], scorer[1])
        hidden = functional.layer_norm(hidden, hidden.shape[1:], scorer[2], scorer[3], eps).relu()
        return functional.linear(hidden, scorer[4], scorer[5]).unflatten(1, (4, -1)).softmax(1).transpose(1, 2)


def _mix_branches(
    small: Tensor,
    large: Tensor,
    affine: Tensor,
    scorer: Sequence[Tensor],
    eps: float,
    scorer_eps: float,
    block: Sequence[int],
    size: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Mix two pairs of branches (batch, z, y, x, channel, 2, 64), with the norms' ``affine`` (2, channel, branch).

    Returns the mixture (batch, z, y, x, channel, 64) and what the backward pass needs, as (7, batch, channel, branch):
    the mean, the inverse standard deviation, the norm's weight and bias, the mixing weight, and the two active means.
    """
    from nnunet_ext.acceleration.ops.triton import texture

    pairs, layout = (small.contiguous(), large.contiguous()), texture.BlockLayout(block, size)
    # The sums are taken around the mean of a few voxels, which keeps the variance of a nearly constant tile exact.
    grid_samples = [pair.flatten(1, 3)[:, :: pair.shape[1:4].numel() // 37 + 1, ..., 0] for pair in pairs]
    shift = torch.cat(grid_samples, -1).mean(1, dtype=torch.float32)
    offset, square = texture.compute_sums(texture.MOMENTS, pairs, shift, layout) / math.prod(size)
    inverse_std = (square - offset * offset).clamp_(min=0).add_(eps).rsqrt_()
    coefficients = torch.stack([shift + offset, inverse_std, *affine[:, None].expand(2, *shift.shape)])
    active_means = texture.compute_sums(texture.ACTIVE_SUMS, pairs, coefficients, layout) / math.prod(size)
    mix_weights = _score_branches(_pool_branches(affine, active_means), scorer, scorer_eps)
    coefficients = torch.cat([coefficients, mix_weights[None], active_means])
    return texture.mix_pairs(pairs, coefficients), coefficients


def _sum_branch_gradients(
    small: Tensor, large: Tensor, gradient: Tensor, coefficients: Tensor, block: Sequence[int], size: Sequence[int]
) -> Tensor:
    from nnunet_ext.acceleration.ops.triton import texture

    pairs, layout = (small.contiguous(), large.contiguous()), texture.BlockLayout(block, size)
    return texture.compute_sums(texture.GRADIENT_SUMS, pairs, coefficients.contiguous(), layout, gradient.contiguous())


def _compute_branch_gradients(
    small: Tensor, large: Tensor, gradient: Tensor, coefficients: Tensor, block: Sequence[int], size: Sequence[int]
) -> list[Tensor]:
    from nnunet_ext.acceleration.ops.triton import texture

    pairs, layout = (small.contiguous(), large.contiguous()), texture.BlockLayout(block, size)
    return texture.compute_pair_gradients(pairs, gradient.contiguous(), coefficients.contiguous(), layout)


def _allocate_mixture(small: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    coefficients = small.new_empty(7, small.shape[0], small.shape[4], 4, dtype=torch.float32)
    return small.new_empty(*small.shape[:5], small.shape[6]), coefficients


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], output[1], *inputs[3])
    ctx.scorer_eps, ctx.block, ctx.size = inputs[5:]


def _run_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Any, ...]:
    """One pass gives every sum that the gradients of the mix_weights, the pooling and the norms need."""
    small, large, affine, coefficients, *scorer = ctx.saved_tensors
    inverse_std, mix_weights, active_means, voxel_count = (
        coefficients[1],
        coefficients[4],
        coefficients[5:],
        math.prod(ctx.size),
    )
    sums = sum_branch_gradients(small, large, gradient, coefficients, ctx.block, ctx.size)
    pooled = _pool_branches(affine, active_means)
    differentiate = torch.func.vjp(partial(_score_branches, eps=ctx.scorer_eps), pooled, scorer)[1]
    pooled_gradient, scorer_gradients = differentiate(affine[1] * sums[0] + affine[0] * sums[1])
    pooled_gradient = pooled_gradient[..., None].expand_as(mix_weights)
    norm_sums = mix_weights * sums + pooled_gradient * active_means  # the gradients of the bias and of the weight
    terms = torch.cat([mix_weights[None], pooled_gradient[None] / voxel_count, norm_sums / voxel_count])
    coefficients = torch.cat([coefficients[:4], terms * affine[0] * inverse_std])
    pair_gradients = compute_branch_gradients(small, large, gradient, coefficients, ctx.block, ctx.size)
    return *pair_gradients, norm_sums.sum(1).flip(0), scorer_gradients, None, None, None, None


mix_branches = define_operator(_mix_branches, _allocate_mixture, _run_backward, _save_inputs)
sum_branch_gradients = define_operator(_sum_branch_gradients, lambda *inputs: torch.empty_like(inputs[3][:2]))
compute_branch_gradients = define_operator(
    _compute_branch_gradients, lambda *inputs: [pair.new_empty(pair.shape) for pair in inputs[:2]]
)
