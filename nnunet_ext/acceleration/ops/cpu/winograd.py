"""Convolutions of size 3 with fewer multiplications, by Winograd's F(4, 3) (Lavin and Gray 2016), in float32 on a CPU.

Along one axis, four outputs follow from six inputs by six products in place of twelve: inputs and kernel are mapped to
six points, multiplied there, and mapped back. That is done along every axis but the last, where oneDNN convolves as
usual. So a 3 x 3 x 3 kernel takes a quarter of the multiplications, and a 3 x 3 one half.

Maps are (batch, channel, *space) at the edges of this module, and (rows, *tiled axes, last axis, channel) inside it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from nnunet_ext.acceleration.memory_format import get_channels_last_format

# The points are 0, 1, -1, 2, -2 and infinity.
_FROM_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FROM_KERNEL = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # in 24ths
_TO_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_TILE, _POINTS = 4, 6
_VOXELS_PER_CALL = 2048  # for each thread: enough to hide the cost of a call, and few enough to stay in the cache
_MAX_THREAD_COUNT = 8  # With more, the calls would be too short to parallelize.


def is_winograd_faster(layer: nn.Conv2d | nn.Conv3d, voxel_count: int) -> bool:
    """Return whether the saving outweighs the transforms, for ``layer`` on ``voxel_count`` float32 voxels."""
    kernel, dims = tuple(layer.kernel_size), len(layer.kernel_size)
    is_dense = layer.groups == 1 and layer.stride == layer.dilation == (1,) * dims
    if not is_dense or kernel not in ((3, 3, 3), (1, 3, 3), (3, 3)) or layer.padding != tuple(k // 2 for k in kernel):
        return False
    is_wide = min(layer.in_channels, layer.out_channels) >= (32 if kernel == (3, 3, 3) else 64)
    return is_wide and voxel_count >= 2**12 and torch.get_num_threads() <= _MAX_THREAD_COUNT


class WinogradConvolution(torch.autograd.Function):
    """``apply(x, weight, bias)`` is the convolution that keeps the size, with a channels-last result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve_slabs(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (x, weight), (grad,), space = ctx.saved_tensors, grads, list(range(2, grads[0].ndim))
        return (
            _convolve_slabs(grad, weight.flip(space).transpose(0, 1), None) if ctx.needs_input_grad[0] else None,
            _compute_weight_gradient(x, grad, weight.shape[2:]) if ctx.needs_input_grad[1] else None,
            grad.sum([0, *space]) if ctx.needs_input_grad[2] else None,
        )


def _convolve_slabs(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    axes = weight.shape[2:].count(3) - 1
    kernels = weight.reshape(*weight.shape[:2], *[3] * (axes + 1)).movedim((0, 1), (-3, -1))  # (*tiled, out, 3, in)
    for axis in range(axes):
        kernels = torch.tensordot(x.new_tensor(_FROM_KERNEL) / 24, kernels, ([1], [axis])).movedim(0, axis)
    kernels = kernels.contiguous().unsqueeze(-3).movedim(-1, -3)  # (*points, out, in, 1, 3), channels-last
    output = torch.empty(
        len(x), len(weight), *x.shape[2:], dtype=x.dtype, memory_format=get_channels_last_format(x.ndim)
    )
    source, target = _view_as_rows(x, axes), _view_as_rows(output, axes)
    for rows, first, last in _iterate_slabs(source, axes):
        _multiply_points(source[rows], first, kernels, bias, target[rows, first:last])
    return output


def _multiply_points(x: Tensor, first: int, kernels: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Transform the first tiled axis to its points, convolve each along the other axes, and transform back.

    Along that axis, ``out`` is the range of the output that starts at ``first``.
    """
    if x.ndim == 3:
        out.copy_(torch.conv2d(_view_as_image(x), kernels, bias, padding=(0, 1))[0].movedim(0, -1))
        return
    points = _transform_to_points(x, x.new_tensor(_FROM_INPUT), first - 1, out.shape[1])
    products = x.new_empty(*points.shape[:2], *out.shape[2:])
    for index, (point, kernel, product) in enumerate(zip(points, kernels, products, strict=True)):
        # Every output contains the product at the point 1 exactly once, so that product carries the bias.
        _multiply_points(point, 0, kernel, bias if index == 1 else None, product)
    tiles = products.flatten(2).transpose(0, 1)
    matrices = x.new_tensor(_TO_OUTPUT).expand(len(tiles), -1, -1)
    if out.is_contiguous() and out.shape[1] % _TILE == 0:
        torch.bmm(matrices, tiles, out=out.view(len(tiles), _TILE, -1))
    else:
        out.copy_(torch.bmm(matrices, tiles).view(len(out), -1, *out.shape[2:])[:, : out.shape[1]])


def _compute_weight_gradient(x: Tensor, grad: Tensor, kernel: torch.Size) -> Tensor:
    axes = kernel.count(3) - 1
    total = x.new_zeros(*[_POINTS] * axes, grad.shape[1], 3, x.shape[1])
    source, output_gradient = _view_as_rows(x, axes), _view_as_rows(grad, axes)
    for rows, first, last in _iterate_slabs(source, axes):
        _accumulate_point_gradients(source[rows], first, output_gradient[rows, first:last], total)
    for axis in range(axes):
        total = torch.tensordot(x.new_tensor(_FROM_KERNEL) / 24, total, ([0], [axis])).movedim(0, axis)
    return total.movedim((-3, -1), (0, 1)).reshape(grad.shape[1], x.shape[1], *kernel)


def _accumulate_point_gradients(x: Tensor, first: int, grad: Tensor, total: Tensor) -> None:
    """Add the kernels' gradient at each point to ``total`` (*points, out, 3, in). ``grad`` starts at ``first``."""
    if x.ndim == 3:
        shape = (grad.shape[-1], x.shape[-1], 1, 3)
        total += conv2d_weight(_view_as_image(x), shape, _view_as_image(grad), padding=(0, 1))[:, :, 0].mT
        return
    inputs = _transform_to_points(x, x.new_tensor(_FROM_INPUT), first - 1, grad.shape[1])
    gradients = _transform_to_points(grad, x.new_tensor(_TO_OUTPUT).T, 0, grad.shape[1])
    for point, gradient, destination in zip(inputs, gradients, total, strict=True):
        _accumulate_point_gradients(point, 0, gradient, destination)


def _transform_to_points(x: Tensor, matrix: Tensor, start: int, output_length: int) -> Tensor:
    """Map (rows, length, ...) to (point, rows * tiles, ...). A tile has as many entries as ``matrix`` has columns.

    The first tile begins at ``start``. Entries outside ``x`` are zeros, so their columns of ``matrix`` are omitted.
    Each product covers the interior tiles of one row, or one tile of all rows, whichever takes fewer calls.
    """
    width, length, tile_count = matrix.shape[1], x.shape[1], math.ceil(output_length / _TILE)
    flat = x.flatten(2)
    points = x.new_empty(_POINTS, len(x), tile_count, flat.shape[2])
    interior = range(int(start < 0), min((length - width - start) // _TILE + 1, tile_count))
    is_by_row = len(x) < len(interior)
    for row, row_points in zip(flat, points.unbind(1), strict=True) if is_by_row else ():
        tiles = row[start + interior.start * _TILE :].unfold(0, width, _TILE)[: len(interior)].mT
        destination = row_points[:, interior.start : interior.stop].transpose(0, 1)
        torch.bmm(matrix.expand(len(tiles), -1, -1), tiles, out=destination)
    for index in range(tile_count):
        if not (is_by_row and index in interior):
            low = start + index * _TILE
            columns = matrix[:, max(-low, 0) : length - low].expand(len(x), -1, -1)
            torch.bmm(columns, flat[:, max(low, 0) : low + width], out=points[:, :, index].transpose(0, 1))
    return points.view(_POINTS, -1, *x.shape[2:])


def _view_as_rows(x: Tensor, axes: int) -> Tensor:
    """Merge the batch and, for a flat kernel, the slices into rows."""
    return x.movedim(1, -1).flatten(0, -axes - 3)


def _view_as_image(x: Tensor) -> Tensor:
    return x[None].movedim(-1, 1)


def _iterate_slabs(x: Tensor, axes: int) -> Iterator[tuple[slice, int, int]]:
    """Yield the slabs of ``x`` that fit the cache: some rows, and a range of the first tiled axis."""
    voxels_per_tile = math.prod(x.shape[2:-1]) // _TILE ** (axes - 1)
    step = _TILE * max(1, _VOXELS_PER_CALL * torch.get_num_threads() // max(1, voxels_per_tile))
    rows = max(1, step // x.shape[1])
    for row in range(0, len(x), rows):
        for first in range(0, x.shape[1], step):
            yield slice(row, row + rows), first, min(first + step, x.shape[1])
