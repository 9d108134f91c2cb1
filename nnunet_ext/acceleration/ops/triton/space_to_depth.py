"""The copy between a volume (batch, z, y, x, channel) and its blocks (batch, z, y, x, channel, 64)."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.acceleration.ops.triton.launching import launch_kernel


@triton.jit
def locate_voxels(block_index, voxel, grid_height, grid_width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return (z, y, x) of ``voxel`` in the block with the flat ``block_index`` of one sample."""
    z = block_index // (grid_height * grid_width) * BLOCK[0] + voxel // (BLOCK[1] * BLOCK[2])
    y = block_index // grid_width % grid_height * BLOCK[1] + voxel // BLOCK[2] % BLOCK[1]
    return z, y, block_index % grid_width * BLOCK[2] + voxel % BLOCK[2]


@triton.jit(
    do_not_specialize=["depth", "height", "width", "grid_height", "grid_width", "offset_z", "offset_y", "offset_x"]
)
def _copy_kernel(  # type: ignore[no-untyped-def]
    volume_pointer, blocks_pointer, depth, height, width, channel_count, grid_height, grid_width,
    offset_z, offset_y, offset_x, BLOCK: tl.constexpr, BLOCK_C: tl.constexpr, PACK: tl.constexpr,
):  # fmt: skip
    sample, voxels = tl.program_id(2).to(tl.int64), tl.arange(0, 64)
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    z, y, x = locate_voxels(tl.program_id(0), voxels, grid_height, grid_width, BLOCK)
    z, y, x = z - offset_z, y - offset_y, x - offset_x
    is_channel = (channels < channel_count)[None, :]
    is_inside = ((z >= 0) & (z < depth) & (y >= 0) & (y < height) & (x >= 0) & (x < width))[:, None] & is_channel
    volume_rows = ((sample * depth + z) * height + y) * width + x
    volume_pointers = volume_pointer + volume_rows[:, None] * channel_count + channels[None, :]
    block_rows = (sample * tl.num_programs(0) + tl.program_id(0)) * channel_count + channels
    block_pointers = blocks_pointer + block_rows[None, :] * 64 + voxels[:, None]
    if PACK:
        tl.store(block_pointers, tl.load(volume_pointers, is_inside, 0), is_channel)
    else:
        tl.store(volume_pointers, tl.load(block_pointers, is_channel, 0), is_inside)


def copy_blocks(volume: Tensor, blocks: Tensor, block: Sequence[int], offset: Sequence[int], *, pack: bool) -> Tensor:
    """Fill and return ``blocks`` if ``pack`` is set, and otherwise ``volume``."""
    launch_kernel(
        _copy_kernel,
        (blocks.shape[1:4].numel(), triton.cdiv(volume.shape[-1], 32), len(volume)),
        volume,
        blocks,
        *volume.shape[1:],
        *blocks.shape[2:4],
        *offset,
        tuple(block),
        32,
        pack,
    )
    return blocks if pack else volume
