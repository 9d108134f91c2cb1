"""Convolutions for training on a CPU: those whose weight gradient oneDNN gets slowly or wrongly are rewritten.

The rewrites only move values, so autograd derives their gradients, and the results equal torch's up to rounding.
Tensors are (batch, channel, *space), in 2D or 3D.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_HAS_MATRIX_UNIT = torch.cpu._is_amx_tile_supported()


def convolve_for_training(layer: nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    """Return the output of ``layer``, which must pad with zeros."""
    weight, bias, stride, dilation = layer.weight, layer.bias, layer.stride, layer.dilation
    after, before = (layer._reversed_padding_repeated_twice[::-1][side::2] for side in (0, 1))
    padding = before
    if before != after:  # "same", with an even kernel
        x, padding = _pad_axes(x, list(zip(before, after, strict=True))), [0] * len(before)
    if max(layer.kernel_size) == 1:
        if max(stride) > 1 and not any(padding):  # With few channels, oneDNN's gradient writes out of bounds.
            x, stride = x[tuple(slice(None, None, step) for step in (1, 1, *stride))], (1,) * len(stride)
        if torch.get_num_threads() == layer.groups == 1 and not any(padding):  # torch would not use oneDNN here.
            return functional.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    elif max(stride) == 1 and all(
        k % 2 and p == k // 2 * d for k, p, d in zip(weight.shape[2:], padding, dilation, strict=True)
    ):
        if max(dilation) > 1:  # Also where oneDNN is faster: with 33 channels, its bfloat16 weight gradient is wrong.
            return _convolve_dilated(x, weight, bias, dilation, layer.groups)
        if layer.groups == layer.in_channels == layer.out_channels > 1 and not _has_native_kernel(layer.kernel_size):
            return convolve_blocked_depthwise(x, weight, bias)
    return _run_onednn(x, weight, bias, layer.groups, padding, stride, dilation)


def is_float32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def convolve_for_inference(layer: nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    """Convolve without gradients. For a single float32 sample, torch would often use a slower kernel than oneDNN."""
    if is_float32(x) and torch.backends.mkldnn.is_available() and not isinstance(layer.padding, str):
        options = (layer.padding, layer.stride, layer.dilation, layer.groups)
        return torch.mkldnn_convolution(x, layer.weight, layer.bias, *options)
    return layer._conv_forward(x, layer.weight, layer.bias)


def _has_native_kernel(kernel: Sequence[int]) -> bool:
    """Return whether oneDNN has a fast weight gradient for a depthwise convolution of this size."""
    return len(kernel) == 2 and max(kernel) <= 3


def convolve_blocked_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a depthwise convolution as a grouped one, in which the voxels of a small block are a group's channels.

    That needs two to ten times the multiplications, and they run as dense matrix products.
    """
    channels, size, kernel = x.shape[1], x.shape[2:], weight.shape[2:]
    dims, voxel_count = len(size), _get_block_voxel_count(x.device)
    block = _get_block_shape(kernel, voxel_count)
    blocks = [math.ceil(n / b) for n, b in zip(size, block, strict=True)]
    taps = [math.ceil((k - 1) / b) + 1 for k, b in zip(kernel, block, strict=True)]
    margins = [
        (k // 2, (count + tap - 1) * b - n - k // 2)
        for n, k, b, count, tap in zip(size, kernel, block, blocks, taps, strict=True)
    ]
    # (batch, *which block, *where in the block, channel), and then the channel first: two fast copies, not one slow.
    order = (0, *range(1, 2 * dims, 2), *range(2, 2 * dims + 2, 2), 2 * dims + 1)
    packed = _split_blocks(_pad_axes(x, margins), block).permute(order).flatten(dims + 1).movedim(-1, 1)
    if bias is not None:
        bias = bias.repeat_interleave(voxel_count)
    y = _run_onednn(
        torch.channel_shuffle(packed, voxel_count), _build_toeplitz_weight(weight, block, taps), bias, channels
    )
    return _join_blocks(
        torch.channel_shuffle(y, channels).movedim(1, -1).unflatten(-1, (*block, channels)), order, size
    )


def _convolve_dilated(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: Sequence[int], groups: int) -> Tensor:
    """Compute a dilated convolution as a dense one on the interleaved subgrids, which become samples."""
    size, dims = x.shape[2:], len(dilation)
    padded = _pad_axes(x, [(0, -n % d) for n, d in zip(size, dilation, strict=True)])
    order = (0, *range(2, 2 * dims + 1, 2), *range(1, 2 * dims, 2), 2 * dims + 1)
    grids = _split_blocks(padded, dilation).permute(order).flatten(0, dims)
    y = _run_onednn(grids.movedim(-1, 1), weight, bias, groups, [k // 2 for k in weight.shape[2:]])
    return _join_blocks(y.movedim(1, -1).unflatten(0, (len(x), *dilation)), order, size)


def _get_block_voxel_count(device: torch.device) -> int:
    """Return the narrowest group that fills the multiplier: a vector holds 16 sums, and matrix units take 32 terms."""
    return 16 if device.type == "cpu" and not _HAS_MATRIX_UNIT else 32


def _get_block_shape(kernel: Sequence[int], voxel_count: int) -> list[int]:
    """Return a block of ``voxel_count`` voxels with about equal lengths on the axes where the kernel extends."""
    block, axes = [1] * len(kernel), [axis for axis, k in enumerate(kernel) if k > 1]
    for doubling in range(int(math.log2(voxel_count))):
        block[axes[doubling % len(axes)]] *= 2
    return block


def _build_toeplitz_weight(weight: Tensor, block: Sequence[int], taps: Sequence[int]) -> Tensor:
    """Return the grouped weight (channel * output voxel, input voxel, *taps) that equals the depthwise ``weight``.

    Along one axis, voxel o of an output block reads voxel i of the t-th input block from there through the kernel's
    entry t * block + i - o, if the kernel has such an entry. The indices are computed once for all channels.
    """
    dims = len(block)
    grid = torch.meshgrid([torch.arange(n, device=weight.device) for n in (*block, *taps, *block)], indexing="ij")
    output_voxel, tap, input_voxel = grid[:dims], grid[dims : 2 * dims], grid[2 * dims :]
    index, is_connected = torch.zeros_like(grid[0]), torch.ones_like(grid[0], dtype=torch.bool)
    for axis, size in enumerate(weight.shape[2:]):
        entry = tap[axis] * block[axis] + input_voxel[axis] - output_voxel[axis]
        index, is_connected = index * size + entry, is_connected & (entry >= 0) & (entry < size)
    entries = functional.pad(weight.flatten(1), (1, 0))  # A zero comes first, for voxels that are not connected.
    index = ((index + 1) * is_connected).flatten()
    return entries.gather(1, index.expand(len(entries), -1)).view(-1, *taps, math.prod(block)).movedim(-1, 1)


def _pad_axes(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    widths = [width for margin in reversed(margins) for width in margin]
    return functional.pad(x, widths) if any(widths) else x


def _split_blocks(x: Tensor, block: Sequence[int]) -> Tensor:
    """View as (batch, blocks along axis 0, block[0], blocks along axis 1, block[1], ..., channel)."""
    pairs = [length for n, b in zip(x.shape[2:], block, strict=True) for length in (n // b, b)]
    return x.movedim(1, -1).reshape(len(x), *pairs, x.shape[1])


def _join_blocks(y: Tensor, order: Sequence[int], size: Sequence[int]) -> Tensor:
    """Undo ``_split(x).permute(order)``, and crop to ``size``."""
    y = y.movedim(list(range(y.ndim)), list(order))
    padded_size = [y.shape[axis] * y.shape[axis + 1] for axis in range(1, y.ndim - 1, 2)]
    y = y.reshape(len(y), *padded_size, y.shape[-1]).movedim(-1, 1)
    return _pad_axes(y, [(0, n - padded_length) for n, padded_length in zip(size, padded_size, strict=True)])


def _run_onednn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    padding: Sequence[int] = (0,),
    stride: Sequence[int] = (1,),
    dilation: Sequence[int] = (1,),
) -> Tensor:
    # Where it pads an axis that is shorter than the kernel, oneDNN's bfloat16 weight gradient is silently wrong.
    if any(n <= 2 * width for n, width in zip(x.shape[2:], padding, strict=False)):
        x, padding = _pad_axes(x, [(width, width) for width in padding]), (0,)
    return (torch.conv3d if x.ndim == 5 else torch.conv2d)(x, weight, bias, stride, padding, dilation, groups)
