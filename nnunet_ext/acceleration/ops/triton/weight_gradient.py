"""The weight gradient of a grouped 3D convolution without stride. ``ops/cuda/convolution.py`` gives the layouts.

A program sums over one range of voxels for three taps, which share one of their two operands. torch then adds the
float32 partial sums, so the result is deterministic.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.acceleration.ops.triton import convolution, launching
from nnunet_ext.acceleration.ops.triton.launching import launch_kernel, limit_stage_count


@triton.jit
def _sum_gradient_kernel(  # type: ignore[no-untyped-def]
    gradient_pointer, x_pointer, sum_pointer, row_count, split_row_count, group_count,
    X_SHAPE: tl.constexpr, SHAPE: tl.constexpr, SIZE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_I: tl.constexpr,
):  # fmt: skip
    """A program computes all two or three taps along x, for one tap along z and y."""
    tap_row, block = tl.program_id(0) % (SIZE[0] * SIZE[1]), tl.program_id(0) // (SIZE[0] * SIZE[1])
    first_output = block // (INPUTS // BLOCK_I) * BLOCK_O
    outputs, inputs = (
        first_output + tl.arange(0, BLOCK_O),
        block % (INPUTS // BLOCK_I) * BLOCK_I + tl.arange(0, BLOCK_I),
    )
    first, second = tl.zeros((BLOCK_O, BLOCK_I), tl.float32), tl.zeros((BLOCK_O, BLOCK_I), tl.float32)
    third = tl.zeros((BLOCK_O, BLOCK_I), tl.float32)
    for start in range(0, split_row_count, BLOCK_M):
        rows = (tl.program_id(1) * split_row_count + start + tl.arange(0, BLOCK_M)).to(tl.uint32)
        z = (rows // (SHAPE[1] * SHAPE[2]) % SHAPE[0]).to(tl.int32) + tap_row // SIZE[1] * DILATION[0] - PADDING[0]
        y = (rows // SHAPE[2] % SHAPE[1]).to(tl.int32) + tap_row % SIZE[1] * DILATION[1] - PADDING[1]
        x = (rows % SHAPE[2]).to(tl.int32) - PADDING[2]
        sample = (rows // (SHAPE[0] * SHAPE[1] * SHAPE[2])).to(tl.int32)
        is_row = rows.to(tl.int32) < row_count
        is_inside = is_row & (z >= 0) & (z < X_SHAPE[0]) & (y >= 0) & (y < X_SHAPE[1])
        x_rows = (((sample * X_SHAPE[0] + z) * X_SHAPE[1] + y) * X_SHAPE[2] + x).to(tl.int64)
        pointers = x_pointer + ((x_rows * group_count + first_output // OUTPUTS) * INPUTS)[:, None] + inputs[None, :]
        gradient_offsets = (rows.to(tl.int64) * group_count * OUTPUTS)[None, :] + outputs[:, None]
        gradient = tl.load(gradient_pointer + gradient_offsets, is_row[None, :], 0)
        step = DILATION[2] * group_count * INPUTS
        first = tl.dot(gradient, _load_tap(pointers, is_inside, x, X_SHAPE[2]), first)
        second = tl.dot(gradient, _load_tap(pointers + step, is_inside, x + DILATION[2], X_SHAPE[2]), second)
        if SIZE[2] == 3:
            third = tl.dot(gradient, _load_tap(pointers + 2 * step, is_inside, x + 2 * DILATION[2], X_SHAPE[2]), third)
    weight_rows = (tl.program_id(1) * group_count * OUTPUTS + outputs) * (SIZE[0] * SIZE[1]) + tap_row
    sum_pointers = sum_pointer + (weight_rows.to(tl.int64) * (SIZE[2] * INPUTS))[:, None] + inputs[None, :]
    tl.store(sum_pointers, first.to(sum_pointer.dtype.element_ty))
    tl.store(sum_pointers + INPUTS, second.to(sum_pointer.dtype.element_ty))
    if SIZE[2] == 3:
        tl.store(sum_pointers + 2 * INPUTS, third.to(sum_pointer.dtype.element_ty))


@triton.jit
def _load_tap(pointers, is_inside, x, width):  # type: ignore[no-untyped-def]
    return tl.load(pointers, (is_inside & (x >= 0) & (x < width))[:, None], 0)


@triton.jit
def _sum_paired_gradient_kernel(  # type: ignore[no-untyped-def]
    gradient_pointer, x_pointer, sum_pointer, pair_count, split_pair_count,
    SHAPE: tl.constexpr, KERNEL_DEPTH: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    """For 32 channels, which alone do not fill a tensor core tile, and a kernel of 3 x 3 that keeps the size.

    Rows are pairs of voxels along x. A program multiplies the 4 input voxels around a pair with the gradient of the
    pair, for the three taps along y.
    """
    LINE: tl.constexpr = SHAPE[2] // 2
    z_offset, block = tl.program_id(0) % KERNEL_DEPTH - KERNEL_DEPTH // 2, tl.program_id(0) // KERNEL_DEPTH
    window, pair = tl.arange(0, 128), tl.arange(0, 64)
    x_offsets = (window // 32 - 1) * INPUTS + block % (INPUTS // 32) * 32 + window % 32
    gradient_offsets = pair // 32 * OUTPUTS + block // (INPUTS // 32) * 32 + pair % 32
    first, second = tl.zeros((128, 64), tl.float32), tl.zeros((128, 64), tl.float32)
    third = tl.zeros((128, 64), tl.float32)
    for start in range(0, split_pair_count, BLOCK_M):
        rows = tl.program_id(1) * split_pair_count + start + tl.arange(0, BLOCK_M)
        z, y = rows // (LINE * SHAPE[1]) % SHAPE[0] + z_offset, rows // LINE % SHAPE[1]
        x = 2 * (rows % LINE)[None, :] + (window // 32 - 1)[:, None]
        is_row = (rows < pair_count) & (z >= 0) & (z < SHAPE[0])
        x_pointers = x_pointer + ((rows + z_offset * SHAPE[1] * LINE).to(tl.int64) * 2 * INPUTS)[None, :]
        is_inside = is_row[None, :] & (x >= 0) & (x < SHAPE[2])
        tile = tl.load(x_pointers + x_offsets[:, None], is_inside, 0, cache_modifier=CACHE)
        pointers = gradient_pointer + (rows.to(tl.int64) * 2 * OUTPUTS)[:, None] + gradient_offsets[None, :]
        below = tl.load(pointers + SHAPE[2] * OUTPUTS, (is_row & (y < SHAPE[1] - 1))[:, None], 0, cache_modifier=CACHE)
        first = tl.dot(tile, below, first)
        second = tl.dot(tile, tl.load(pointers, is_row[:, None], 0, cache_modifier=CACHE), second)
        above = tl.load(pointers - SHAPE[2] * OUTPUTS, (is_row & (y > 0))[:, None], 0, cache_modifier=CACHE)
        third = tl.dot(tile, above, third)
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    sum_pointers = sum_pointer + program * (3 * 8192) + window[:, None] * 64 + pair[None, :]
    tl.store(sum_pointers, first)
    tl.store(sum_pointers + 8192, second)
    tl.store(sum_pointers + 2 * 8192, third)


def _split_rows(x: Tensor, row_count: int, tile_count: int, block_m: int) -> tuple[int, int]:
    """Return the number of ranges, and the rows in each, that give every multiprocessor one program."""
    processor_count = launching.get_device_properties(x).multi_processor_count
    split_row_count = triton.cdiv(row_count, block_m * max(1, processor_count // tile_count)) * block_m
    return triton.cdiv(row_count, split_row_count), split_row_count


def _compute_gradient(tile: tuple[int, ...], gradient: Tensor, x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
    block_m, block_o, block_i, warp_count, stage_count = tile
    stage_count = limit_stage_count(x, stage_count, (block_o + 3 * block_i) * block_m)
    row_count, tile_count = (
        gradient.shape[:4].numel(),
        weight.shape[:3].numel() // block_o * weight.shape[-1] // block_i,
    )
    split_count, split_row_count = _split_rows(x, row_count, tile_count, block_m)
    sums = weight.new_empty(split_count, *weight.shape, dtype=torch.float32 if split_count > 1 else None)
    launch_kernel(
        _sum_gradient_kernel, (tile_count, split_count),
        gradient, x, sums, row_count, split_row_count, geometry.groups,
        tuple(x.shape[1:4]), tuple(gradient.shape[1:4]), tuple(weight.shape[1:4]),
        tuple(geometry.padding), tuple(geometry.dilation), weight.shape[-1], len(weight) // geometry.groups,
        block_m, block_o, block_i, warp_count=warp_count, stage_count=stage_count,
    )  # fmt: skip
    return sums.sum(0).to(weight.dtype) if split_count > 1 else sums[0]


def _compute_paired_gradient(tile: tuple[Any, ...], gradient: Tensor, x: Tensor, weight: Tensor, _: Any) -> Tensor:
    block_m, stage_count, cache = tile
    stage_count = limit_stage_count(x, stage_count, (128 + 3 * 64) * block_m)
    blocks, pair_count = (len(weight) // 32, weight.shape[-1] // 32, weight.shape[1]), x.shape[:4].numel() // 2
    split_count, split_pair_count = _split_rows(x, pair_count, math.prod(blocks), block_m)
    sums = x.new_empty(split_count, *blocks, 3, 4, 32, 2, 32, dtype=torch.float32)
    launch_kernel(
        _sum_paired_gradient_kernel, (math.prod(blocks), split_count),
        gradient, x, sums, pair_count, split_pair_count,
        tuple(x.shape[1:4]), weight.shape[1], weight.shape[-1], len(weight),
        block_m, cache, warp_count=8, stage_count=stage_count,
    )  # fmt: skip
    total = sums.sum(0)  # (output block, input block, z, y, voxel of the window, input, voxel of the pair, output)
    taps = total[..., :3, :, 0, :] + total[..., 1:, :, 1, :]
    return taps.permute(0, 6, 2, 3, 4, 1, 5).to(weight.dtype, memory_format=torch.contiguous_format).view(weight.shape)


def find_gradient_kernels(x: Tensor, weight: Tensor, geometry: Any) -> dict[str, Callable[..., Tensor]]:
    """Return the kernels that support these shapes, by name. Each takes (gradient, x, weight, geometry)."""
    if not convolution.is_narrow_convolution(x, weight, geometry):
        return {}
    input_count, output_count = weight.shape[-1], len(weight) // geometry.groups
    kernels: dict[str, Callable[..., Tensor]] = {}
    if weight.shape[3] in (2, 3):
        block_o, block_i = math.gcd(output_count, 128), math.gcd(input_count, 64)
        for block_m, stage_count in (64, 4), (32, 4):
            tile = (block_m, block_o, block_i, 8 if block_o == 128 else 4, stage_count)
            kernels[f"triton {tile}"] = partial(_compute_gradient, tile)
    keeps_size = weight.shape[2:4] == (3, 3) and list(geometry.padding) == [(weight.shape[1] - 1) / 2, 1, 1]
    if keeps_size and geometry.groups == max(geometry.dilation) == 1 and x.shape[3] % 2 == 0:
        for paired_tile in (64, 4, ""), (64, 3, ".ca"), (32, 4, ""):
            kernels[f"triton paired {paired_tile}"] = partial(_compute_paired_gradient, paired_tile)
    return kernels
