"""Large depthwise convolutions on tensor cores.

Space-to-depth turns each block of 64 voxels into 64 channels. A depthwise 9 x 9 x 9 kernel then becomes a dense
3 x 3 x 3 convolution of 64 channels, in one group for each original channel. That takes more multiplications, which
run as matrix products. A volume is (batch, z, y, x, channel), and its blocks are (batch, z, y, x, channel, 64).
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.acceleration.config import is_triton_available
from nnunet_ext.acceleration.ops.cuda.convolution import convolve_volume
from nnunet_ext.acceleration.ops.cuda.library import define_operator

BLOCK_VOXEL_COUNT = 64


def get_block_shape(kernel_size: Sequence[int]) -> list[int]:
    """Return the block (z, y, x), which extends only along the axes on which the kernel does."""
    extended_count = sum([length > 1 for length in kernel_size])
    return [round(BLOCK_VOXEL_COUNT ** (1 / extended_count)) if length > 1 else 1 for length in kernel_size]


def convolve_blocks(volume: Tensor, kernels: Sequence[Tensor], block: Sequence[int]) -> Tensor:
    """Convolve ``volume`` with depthwise ``kernels`` (channel, z, y, x) of odd sizes, of which the last is the largest.

    Returns the blocks of all outputs as (batch, z, y, x, channel, kernel, 64). Voxels beyond the volume are arbitrary.
    """
    size = list(kernels[-1].shape[1:])
    radii = [length // 2 for length in size]
    padding = [radius // length for radius, length in zip(radii, block, strict=True)]
    offset = [radius % length for radius, length in zip(radii, block, strict=True)]
    axes = zip(volume.shape[1:4], block, _count_taps(size, block), padding, strict=True)
    grid = [(n + length - 1) // length + tap_count - 1 - 2 * pad for n, length, tap_count, pad in axes]
    margins = [[(size[2 - side // 2] - k.shape[3 - side // 2]) // 2 for side in range(6)] for k in kernels]
    stacked = torch.stack([functional.pad(k, margin) for k, margin in zip(kernels, margins, strict=True)], 1)
    weight = expand_kernels(stacked.to(volume.dtype), block)
    blocks = pack_blocks(volume, block, offset, grid).flatten(-2)
    y = convolve_volume(blocks, weight, [1, 1, 1], padding, [1, 1, 1], volume.shape[-1])
    return y.unflatten(-1, (-1, len(kernels), BLOCK_VOXEL_COUNT))


def _count_taps(size: Sequence[int], block: Sequence[int]) -> list[int]:
    return [(k + 2 * length - 2) // length for k, length in zip(size, block, strict=True)]


def _get_weight_shape(kernels: Tensor, block: Sequence[int]) -> tuple[int, ...]:
    output_count = kernels.shape[0] * kernels.shape[1] * BLOCK_VOXEL_COUNT
    return output_count, *_count_taps(kernels.shape[2:], block), BLOCK_VOXEL_COUNT


def _expand_kernels(kernels: Tensor, block: Sequence[int]) -> Tensor:
    """Return the weight of the grouped convolution for ``kernels`` (channel, kernel, z, y, x).

    Along an axis, output voxel o reads voxel i of tap t through the kernel's entry ``t * block + i - o``, if any.
    """
    size, taps, entry_count = kernels.shape[2:], _count_taps(kernels.shape[2:], block), kernels.shape[2:].numel()
    margins = [n for axis in (2, 1, 0) for n in (block[axis] - 1, taps[axis] * block[axis] - size[axis])]
    padded = functional.pad(torch.arange(entry_count, device=kernels.device).view(size), margins, value=entry_count)
    tap_strides = [stride * length for stride, length in zip(padded.stride(), block, strict=True)]
    index = padded.as_strided((*block, *taps, *block), (*padded.stride(), *tap_strides, *padded.stride())).flip(0, 1, 2)
    entries = functional.pad(kernels.flatten(2), (0, 1))  # The added zero has the index ``entry_count``.
    return entries.gather(2, index.flatten().expand(*entries.shape[:2], -1)).view(_get_weight_shape(kernels, block))


def _reduce_weight_gradient(gradient: Tensor, kernels: Tensor, block: Sequence[int]) -> Tensor:
    """Each kernel entry occurs once for each output voxel, so a gather replaces the atomic sums of autograd."""
    offsets = torch.arange(gradient[:BLOCK_VOXEL_COUNT].numel(), device=kernels.device)
    by_position = _merge_blocks(offsets.view(BLOCK_VOXEL_COUNT, *gradient.shape[1:4], 1, -1), block)[
        ..., 0
    ].contiguous()
    voxel_strides = [
        math.prod(block[axis + 1 :]) * by_position.stride(0) + by_position.stride(axis + 1) for axis in range(3)
    ]
    index = by_position.as_strided((*kernels.shape[2:], *block), (*by_position.stride()[1:], *voxel_strides))
    entries = gradient.reshape(*kernels.shape[:2], -1).gather(2, index.flatten().expand(*kernels.shape[:2], -1))
    return entries.view(*kernels.shape, BLOCK_VOXEL_COUNT).sum(-1, dtype=kernels.dtype)


def _pack_blocks(volume: Tensor, block: Sequence[int], offset: Sequence[int], grid: Sequence[int]) -> Tensor:
    """Return a ``grid`` of blocks, in which ``volume`` starts at voxel ``offset`` and zeros fill the rest."""
    blocks = _allocate_blocks(volume, block, offset, grid)
    if is_triton_available(volume.device):
        from nnunet_ext.acceleration.ops.triton.space_to_depth import copy_blocks

        return copy_blocks(volume.contiguous(), blocks, block, offset, pack=True)
    axes = list(zip(volume.shape[1:4], block, offset, grid, strict=True))
    margins = [margin for n, length, start, count in reversed(axes) for margin in (start, count * length - n - start)]
    split_shape = [n for _, length, _, count in axes for n in (count, length)]
    split = functional.pad(volume, [0, 0, *margins]).reshape(len(volume), *split_shape, -1)
    blocks.unflatten(-1, block).copy_(split.permute(0, 1, 3, 5, 7, 2, 4, 6))
    return blocks


def _unpack_blocks(blocks: Tensor, block: Sequence[int], offset: Sequence[int], size: Sequence[int]) -> Tensor:
    """Return the volume of ``size`` voxels that starts at voxel ``offset`` of ``blocks``."""
    volume = _allocate_volume(blocks, block, offset, size)
    if is_triton_available(blocks.device):
        from nnunet_ext.acceleration.ops.triton.space_to_depth import copy_blocks

        return copy_blocks(volume, blocks.contiguous(), block, offset, pack=False)
    padded = _merge_blocks(blocks, block)
    return volume.copy_(padded[:, *(slice(start, start + n) for start, n in zip(offset, size, strict=True))])


def _merge_blocks(blocks: Tensor, block: Sequence[int]) -> Tensor:
    return blocks.unflatten(-1, block).permute(0, 1, 5, 2, 6, 3, 7, 4).flatten(5, 6).flatten(3, 4).flatten(1, 2)


def _allocate_blocks(volume: Tensor, block: Sequence[int], offset: Sequence[int], grid: Sequence[int]) -> Tensor:
    return volume.new_empty(volume.shape[0], *grid, volume.shape[-1], BLOCK_VOXEL_COUNT)


def _allocate_volume(blocks: Tensor, block: Sequence[int], offset: Sequence[int], size: Sequence[int]) -> Tensor:
    return blocks.new_empty(blocks.shape[0], *size, blocks.shape[-2])


def _save_layout(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.layout = (*inputs[1:3], list(inputs[0].shape[1:4]))


def _run_inverse_copy(name: str, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return getattr(torch.ops.nnunet_ext, name)(gradient.contiguous(), *ctx.layout), None, None, None


def _save_kernels(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.block = inputs[1]


pack_blocks = define_operator(_pack_blocks, _allocate_blocks, partial(_run_inverse_copy, "unpack_blocks"), _save_layout)
unpack_blocks = define_operator(
    _unpack_blocks, _allocate_volume, partial(_run_inverse_copy, "pack_blocks"), _save_layout
)
reduce_weight_gradient = define_operator(
    _reduce_weight_gradient, lambda _, kernels, __: kernels.new_empty(kernels.shape)
)
expand_kernels = define_operator(
    _expand_kernels,
    lambda kernels, block: kernels.new_empty(_get_weight_shape(kernels, block)),
    lambda ctx, gradient: (reduce_weight_gradient(gradient, *ctx.saved_tensors, ctx.block), None),
    _save_kernels,
)
