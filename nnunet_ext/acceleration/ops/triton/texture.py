"""TEM's norms, ReLUs and mixture on blocks of 64 voxels.

A pair of branches is (batch, z, y, x, channel, 2, 64), and the mixture and its gradient are (batch, z, y, x, channel,
64). ``coefficients`` is float32 (term, batch, channel, 4 branches), with the terms in the order of ``_load_term``'s
callers: mean, inverse standard deviation, norm weight, norm bias, and then those of the pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.acceleration.ops.triton.launching import launch_kernel
from nnunet_ext.acceleration.ops.triton.space_to_depth import locate_voxels

MOMENTS, ACTIVE_SUMS, GRADIENT_SUMS = range(3)
_BLOCK_ROWS = 32
_PROGRAM_COUNT = 4096
_SIZES = ["row_count", "chunk_size", "grid_height", "grid_width", "depth", "height", "width", "first_branch"]


class BlockLayout(NamedTuple):
    """The shape (z, y, x) of a block and of the volume. Voxels of a block beyond the volume do not count."""

    block: Sequence[int]
    size: Sequence[int]


@triton.jit
def _load_term(coefficient_pointer, index, first_branch):  # type: ignore[no-untyped-def]
    channel = (index * tl.num_programs(2) + tl.program_id(2)) * tl.num_programs(0) + tl.program_id(0)
    return tl.load(coefficient_pointer + channel * 4 + first_branch + tl.arange(0, 2))[None, :, None]


@triton.jit
def _normalize_pair(values, coefficient_pointer, first_branch):  # type: ignore[no-untyped-def]
    """Return the normalized values, and the input of the ReLU."""
    mean, inverse_std = (
        _load_term(coefficient_pointer, 0, first_branch),
        _load_term(coefficient_pointer, 1, first_branch),
    )
    weight, bias = _load_term(coefficient_pointer, 2, first_branch), _load_term(coefficient_pointer, 3, first_branch)
    normalized = (values - mean) * inverse_std
    return normalized, normalized * weight + bias


@triton.jit
def _get_offsets(rows, row_count):  # type: ignore[no-untyped-def]
    """Return the offsets of this program's channel in a pair (row, 2, 64), and in the mixture (row, 1, 64)."""
    channel_rows = (tl.program_id(2).to(tl.int64) * row_count + rows) * tl.num_programs(0) + tl.program_id(0)
    voxels = tl.arange(0, 64)[None, None, :]
    return channel_rows * 128 + tl.arange(0, 2)[None, :, None] * 64 + voxels, channel_rows * 64 + voxels


@triton.jit
def _is_inside(  # type: ignore[no-untyped-def]
    rows, row_count, grid_height, grid_width, depth, height, width, BLOCK: tl.constexpr, PADDED: tl.constexpr
):
    if PADDED:
        z, y, x = locate_voxels(rows, tl.arange(0, 64)[None, None, :], grid_height, grid_width, BLOCK)
        return (z < depth) & (y < height) & (x < width)
    else:  # noqa: RET505
        return rows < row_count


@triton.jit(do_not_specialize=_SIZES)
def _sum_kernel(  # type: ignore[no-untyped-def]
    pair_pointer, gradient_pointer, coefficient_pointer, sum_pointer, first_branch, chunk_size,
    row_count, grid_height, grid_width, depth, height, width,
    BLOCK: tl.constexpr, PADDED: tl.constexpr, BLOCK_R: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    first, second = tl.zeros((BLOCK_R, 2, 64), tl.float32), tl.zeros((BLOCK_R, 2, 64), tl.float32)
    for start in range(0, chunk_size, BLOCK_R):
        rows = (tl.program_id(1) * chunk_size + start + tl.arange(0, BLOCK_R))[:, None, None]
        pair_offsets, offsets = _get_offsets(rows, row_count)
        is_inside = _is_inside(rows, row_count, grid_height, grid_width, depth, height, width, BLOCK, PADDED)
        values = tl.load(pair_pointer + pair_offsets, rows < row_count, 0).to(tl.float32)
        if MODE == 0:
            term = tl.where(is_inside, values - _load_term(coefficient_pointer, 0, first_branch), 0)
            factor = term
        else:
            factor, z = _normalize_pair(values, coefficient_pointer, first_branch)
            term = tl.where(is_inside & (z > 0), 1.0, 0.0)
            if MODE == 2:
                term *= tl.load(gradient_pointer + offsets, rows < row_count, 0).to(tl.float32)
        first += term
        second += term * factor
    chunk = tl.program_id(1) * 2 * tl.num_programs(2) + tl.program_id(2)
    pointers = sum_pointer + (chunk * tl.num_programs(0) + tl.program_id(0)) * 4 + first_branch + tl.arange(0, 2)
    tl.store(pointers, tl.sum(tl.sum(first, 2), 0))
    tl.store(pointers + tl.num_programs(2) * tl.num_programs(0) * 4, tl.sum(tl.sum(second, 2), 0))


@triton.jit(do_not_specialize=_SIZES)
def _mix_kernel(small_pointer, large_pointer, coefficient_pointer, mixed_pointer, row_count, BLOCK_R: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = (tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R))[:, None, None]
    pair_offsets, offsets = _get_offsets(rows, row_count)
    small = tl.load(small_pointer + pair_offsets, rows < row_count, 0).to(tl.float32)
    large = tl.load(large_pointer + pair_offsets, rows < row_count, 0).to(tl.float32)
    total = tl.maximum(_normalize_pair(small, coefficient_pointer, 0)[1], 0) * _load_term(coefficient_pointer, 4, 0)
    total += tl.maximum(_normalize_pair(large, coefficient_pointer, 2)[1], 0) * _load_term(coefficient_pointer, 4, 2)
    mixed = tl.sum(total, 1, keep_dims=True).to(mixed_pointer.dtype.element_ty)
    tl.store(mixed_pointer + offsets, mixed, rows < row_count)


@triton.jit(do_not_specialize=_SIZES)
def _compute_pair_gradient_kernel(  # type: ignore[no-untyped-def]
    pair_pointer, gradient_pointer, coefficient_pointer, result_pointer, first_branch,
    row_count, grid_height, grid_width, depth, height, width,
    BLOCK: tl.constexpr, PADDED: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R))[:, None, None]
    pair_offsets, offsets = _get_offsets(rows, row_count)
    values = tl.load(pair_pointer + pair_offsets, rows < row_count, 0).to(tl.float32)
    gradient = tl.load(gradient_pointer + offsets, rows < row_count, 0).to(tl.float32)
    normalized, z = _normalize_pair(values, coefficient_pointer, first_branch)
    active = gradient * _load_term(coefficient_pointer, 4, first_branch) + _load_term(
        coefficient_pointer, 5, first_branch
    )
    result = tl.where(z > 0, active, 0) - _load_term(coefficient_pointer, 6, first_branch)
    result -= normalized * _load_term(coefficient_pointer, 7, first_branch)
    is_inside = _is_inside(rows, row_count, grid_height, grid_width, depth, height, width, BLOCK, PADDED)
    result = tl.where(is_inside, result, 0).to(result_pointer.dtype.element_ty)
    tl.store(result_pointer + pair_offsets, result, rows < row_count)


def _describe_layout(pair: Tensor, layout: BlockLayout) -> tuple[Any, ...]:
    is_padded = any(n % length for n, length in zip(layout.size, layout.block, strict=True))
    return pair.shape[1:4].numel(), *pair.shape[2:4], *layout.size, tuple(layout.block), is_padded, _BLOCK_ROWS


def _get_launch_grid(pair: Tensor, chunk_size: int = _BLOCK_ROWS) -> tuple[int, int, int]:
    return pair.shape[4], triton.cdiv(pair.shape[1:4].numel(), chunk_size), len(pair)


def compute_sums(
    mode: int, pairs: Sequence[Tensor], coefficients: Tensor, layout: BlockLayout, gradient: Tensor | None = None
) -> Tensor:
    """Return two sums over the voxels, as (2, batch, channel, branch).

    Args:
        mode: ``MOMENTS`` sums the deviations from the first term and their squares. ``ACTIVE_SUMS`` sums 1 and the
            normalized values where the ReLU is active. ``GRADIENT_SUMS`` weights those with ``gradient``.
    """
    channel_count, tile_count, sample_count = _get_launch_grid(pairs[0])
    chunk_size = triton.cdiv(tile_count * channel_count * sample_count, _PROGRAM_COUNT) * _BLOCK_ROWS
    grid = _get_launch_grid(pairs[0], chunk_size)
    sums = coefficients.new_empty(grid[1], 2, sample_count, channel_count, 4)
    for index, pair in enumerate(pairs):
        pointers = (pair, pair if gradient is None else gradient, coefficients, sums)
        launch_kernel(
            _sum_kernel, grid, *pointers, 2 * index, chunk_size, *_describe_layout(pair, layout), mode, warp_count=8
        )
    return sums.sum(0)


def mix_pairs(pairs: Sequence[Tensor], coefficients: Tensor) -> Tensor:
    """Return the sum of the activated branches, weighted by the fifth term."""
    mixed = pairs[0].new_empty(*pairs[0].shape[:5], 64)
    launch_kernel(
        _mix_kernel,
        _get_launch_grid(pairs[0]),
        *pairs,
        coefficients,
        mixed,
        mixed.shape[1:4].numel(),
        _BLOCK_ROWS,
        warp_count=8,
    )
    return mixed


def compute_pair_gradients(
    pairs: Sequence[Tensor], gradient: Tensor, coefficients: Tensor, layout: BlockLayout
) -> list[Tensor]:
    """Return ``active * (a * gradient + b) - c - d * normalized`` for each pair, with the last four terms a to d."""
    results = [torch.empty_like(pair) for pair in pairs]
    for index, (pair, result) in enumerate(zip(pairs, results, strict=True)):
        launch_kernel(
            _compute_pair_gradient_kernel,
            _get_launch_grid(pair),
            pair,
            gradient,
            coefficients,
            result,
            2 * index,
            *_describe_layout(pair, layout),
            warp_count=8,
        )
    return results
