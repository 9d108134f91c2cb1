"""Grouped 3D convolution as an implicit matrix product. ``ops/cuda/convolution.py`` gives the tensor layouts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.acceleration.ops.triton.launching import launch_kernel, limit_stage_count

_MAX_TAP_COUNT = 31  # one bit of an int32 each
MIN_VOXEL_COUNT = 2048  # Smaller maps take too little time to repay a compilation.


@triton.jit
def _convolve_kernel(  # type: ignore[no-untyped-def]
    x_pointer, weight_pointer, y_pointer, row_count, x_depth, x_height, x_width, depth, height, width, group_count,
    SIZE: tl.constexpr, PADDING: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_M voxels of BLOCK_N channels. INPUTS and OUTPUTS are the channel counts of a group."""
    TAP_COUNT: tl.constexpr = SIZE[0] * SIZE[1] * SIZE[2]
    column_block_count = group_count * (OUTPUTS // BLOCK_N)
    first_column = tl.program_id(0) % column_block_count * BLOCK_N
    rows = tl.program_id(0) // column_block_count * BLOCK_M + tl.arange(0, BLOCK_M)
    columns, k = first_column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    z, y, x = (
        rows // (height * width) % depth - PADDING[0],
        rows // width % height - PADDING[1],
        rows % width - PADDING[2],
    )
    tap_bits = tl.zeros((BLOCK_M,), tl.int32)
    for tap in tl.static_range(TAP_COUNT):
        tap_z, tap_y, tap_x = z + tap // (SIZE[1] * SIZE[2]), y + tap // SIZE[2] % SIZE[1], x + tap % SIZE[2]
        is_inside = (
            (tap_z >= 0) & (tap_z < x_depth) & (tap_y >= 0) & (tap_y < x_height) & (tap_x >= 0) & (tap_x < x_width)
        )
        tap_bits |= (is_inside & (rows < row_count)).to(tl.int32) << tap
    x_rows = (((rows // (depth * height * width)) * x_depth + z) * x_height + y) * x_width + x
    x_pointers = (
        x_pointer + ((x_rows.to(tl.int64) * group_count + first_column // OUTPUTS) * INPUTS)[:, None] + k[None, :]
    )
    weight_pointers = weight_pointer + columns[None, :] * (TAP_COUNT * INPUTS) + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(TAP_COUNT * (INPUTS // BLOCK_K)):
        index = step // (INPUTS // BLOCK_K)
        row_offset = (index // (SIZE[1] * SIZE[2]) * x_height + index // SIZE[2] % SIZE[1]) * x_width + index % SIZE[2]
        offset = row_offset * group_count * INPUTS + step % (INPUTS // BLOCK_K) * BLOCK_K
        tile = tl.load(x_pointers + offset, ((tap_bits >> index) & 1 != 0)[:, None], 0)
        total = tl.dot(tile, tl.load(weight_pointers + step * BLOCK_K), total)
    y_pointers = y_pointer + (rows.to(tl.int64) * group_count * OUTPUTS)[:, None] + columns[None, :]
    tl.store(y_pointers, total.to(y_pointer.dtype.element_ty), (rows < row_count)[:, None])


@triton.jit
def _convolve_rolling_kernel(  # type: ignore[no-untyped-def]
    x_pointer, weight_pointer, y_pointer, depth, height, width, group_count, slab_depth,
    DILATION: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CACHE: tl.constexpr,
):  # fmt: skip
    """A 3 x 3 x 3 kernel that keeps the size. A program moves along z, and adds each input tile to three outputs.

    That loads the input 9 times in place of 27, and those loads are what limits a layer with few output channels.
    """
    column_block_count = group_count * (OUTPUTS // BLOCK_N)
    first_column = tl.program_id(0) % column_block_count * BLOCK_N
    rows = tl.program_id(0) // column_block_count * BLOCK_M + tl.arange(0, BLOCK_M)  # within a slice
    columns, k = first_column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    is_row = rows < height * width
    tap_bits = tl.zeros((BLOCK_M,), tl.int32)
    for tap in tl.static_range(9):
        tap_y, tap_x = rows // width + (tap // 3 - 1) * DILATION, rows % width + (tap % 3 - 1) * DILATION
        tap_bits |= (is_row & (tap_y >= 0) & (tap_y < height) & (tap_x >= 0) & (tap_x < width)).to(tl.int32) << tap
    x_offsets = ((rows * group_count + first_column // OUTPUTS) * INPUTS)[:, None] + k[None, :]
    y_offsets = (rows * group_count * OUTPUTS)[:, None] + columns[None, :]
    weight_pointers = weight_pointer + columns[None, :] * (27 * INPUTS) + k[:, None]
    first_z = tl.program_id(1) // DILATION * slab_depth * DILATION + tl.program_id(1) % DILATION
    previous, current = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for index in range(slab_depth + 2):
        z = first_z + (index - 1) * DILATION
        slice_index = tl.program_id(2).to(tl.int64) * depth + z
        following = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        slice_pointer = x_pointer + slice_index * height * width * group_count * INPUTS
        for step in range(tl.where((z >= 0) & (z < depth), 9 * (INPUTS // BLOCK_K), 0)):
            tap_index = step // (INPUTS // BLOCK_K)
            row_offset = ((tap_index // 3 - 1) * width + tap_index % 3 - 1) * DILATION
            offset = row_offset * group_count * INPUTS + step % (INPUTS // BLOCK_K) * BLOCK_K
            is_inside = ((tap_bits >> tap_index) & 1 != 0)[:, None]
            tile = tl.load(slice_pointer + offset + x_offsets, is_inside, 0, cache_modifier=CACHE)
            pointers = weight_pointers + step * BLOCK_K
            following = tl.dot(tile, tl.load(pointers, cache_modifier=CACHE), following)
            current = tl.dot(tile, tl.load(pointers + 9 * INPUTS, cache_modifier=CACHE), current)
            previous = tl.dot(tile, tl.load(pointers + 18 * INPUTS, cache_modifier=CACHE), previous)
        if (index >= 2) & (z - DILATION < depth):
            y_pointers = y_pointer + (slice_index - DILATION) * height * width * group_count * OUTPUTS + y_offsets
            tl.store(y_pointers, previous.to(y_pointer.dtype.element_ty), is_row[:, None])
        previous, current = current, following


def _convolve_by_taps(tile: tuple[int, ...], x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
    y = x.new_empty(geometry.get_output_shape(x, weight))
    row_count, (block_m, block_n, block_k, warp_count, stage_count) = y.shape[:4].numel(), tile
    stage_count = limit_stage_count(x, stage_count, (block_m + block_n) * block_k)
    launch_kernel(
        _convolve_kernel, (triton.cdiv(row_count, block_m) * (len(weight) // block_n),),
        x, weight, y, row_count, *x.shape[1:4], *y.shape[1:4], geometry.groups,
        tuple(weight.shape[1:4]), tuple(geometry.padding), weight.shape[-1], len(weight) // geometry.groups,
        block_m, block_n, block_k, warp_count=warp_count, stage_count=stage_count,
    )  # fmt: skip
    return y


def _convolve_rolling(tile: tuple[Any, ...], x: Tensor, weight: Tensor, geometry: Any) -> Tensor:
    y = x.new_empty(*x.shape[:4], len(weight))
    block_m, block_n, block_k, warp_count, stage_count, slab_depth, cache = tile
    dilation, stage_count = geometry.dilation[0], limit_stage_count(x, stage_count, (block_m + 3 * block_n) * block_k)
    slab_depth = min(slab_depth, triton.cdiv(x.shape[1], dilation))
    tile_count = triton.cdiv(x.shape[2] * x.shape[3], block_m) * (len(weight) // block_n)
    launch_kernel(
        _convolve_rolling_kernel, (tile_count, triton.cdiv(x.shape[1], slab_depth * dilation) * dilation, len(x)),
        x, weight, y, *x.shape[1:4], geometry.groups, slab_depth,
        dilation, weight.shape[-1], len(weight) // geometry.groups,
        block_m, block_n, block_k, cache, warp_count=warp_count, stage_count=stage_count,
    )  # fmt: skip
    return y


def is_narrow_convolution(x: Tensor, weight: Tensor, geometry: Any) -> bool:
    """Return whether Triton's kernels apply. On wider layers cuDNN already uses the tensor cores fully."""
    channel_counts = (weight.shape[-1], len(weight) // geometry.groups)
    is_supported = max(geometry.stride) == 1 and not any(count % 32 for count in channel_counts)
    return is_supported and min(channel_counts) <= 64 and x.shape[:4].numel() * geometry.groups >= MIN_VOXEL_COUNT


def find_convolution_kernels(x: Tensor, weight: Tensor, geometry: Any) -> dict[str, Callable[..., Tensor]]:
    """Return the kernels that support these shapes, by name. Each is called with the same three arguments."""
    if not is_narrow_convolution(x, weight, geometry):
        return {}
    input_count, output_count = weight.shape[-1], len(weight) // geometry.groups
    kernels: dict[str, Callable[..., Tensor]] = {}
    block_n, block_k = math.gcd(output_count, 128), math.gcd(input_count, 64)
    if max(geometry.dilation) == 1 and weight.shape[1:4].numel() <= _MAX_TAP_COUNT:
        for tile in (128, block_n, block_k, 4, 3), (256, block_n, block_k, 8, 3), (256, block_n, block_k, 8, 4):
            kernels[f"triton {tile}"] = partial(_convolve_by_taps, tile)
    if weight.shape[1:4] == (3, 3, 3) and len({*geometry.dilation, *geometry.padding}) == 1:
        tiles = [(128, 32, 32, 4, 4, 32, ""), (128, 32, 32, 4, 3, 32, ".ca"), (256, 32, block_k, 8, 3, 32, "")]
        tiles += [(128, min(block_n, 64), block_k, 8, 3, 32, cache) for cache in ("", ".ca")]
        kernels |= {f"triton rolling {tile}": partial(_convolve_rolling, tile) for tile in tiles}
    return kernels
