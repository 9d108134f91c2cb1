"""The weighted sums of overlapping tiles, for the slices that are not final yet."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from pathlib import Path

import torch

from nnunet_ext.inference.sliding_window.disk_buffers import DiskBuffer
from nnunet_ext.inference.sliding_window.tiles import Box, Origin, Tiling, compute_tile_weights

HOST_MEMORY_BUDGET = 640 * 2**20  # bytes, for all members of an ensemble; further blocks go to temporary files


class TileAccumulator:
    """Stores the sums in blocks (channel + 1, z, y, x), whose last channel is the sum of the weights.

    The first axis is split wherever a tile starts or stops. So a tile spans a few complete blocks, and a block is
    allocated by the first tile that touches it and released as a whole.
    """

    def __init__(
        self, tiling: Tiling, dtype: torch.dtype, device: torch.device, temp_directory: Path | None, member_count: int
    ) -> None:
        self._host_byte_limit = HOST_MEMORY_BUDGET // member_count
        self._tiling, self._dtype, self._device, self._temp_directory = tiling, dtype, device, temp_directory
        self._edges = sorted({z + offset for z in tiling.starts[0] for offset in (0, tiling.tile[0])})
        self._blocks: dict[int, torch.Tensor | DiskBuffer] = {}

    def add_tile(self, origin: Origin, values: torch.Tensor, scale: float) -> None:
        """Add ``scale * values`` (channel, z, y, x) with the Gaussian weights."""
        weights = compute_tile_weights(self._tiling.tile, self._device)
        depths, rows, columns = self._tiling.get_box(origin)
        for start, stop in self._find_blocks(depths):
            if start not in self._blocks:
                self._blocks[start] = self._allocate_block(len(values) + 1, stop - start)
            sums, part = self._get_block(start)[..., rows, columns], slice(start - origin[0], stop - origin[0])
            sums[:-1].addcmul_(values[:, part], weights[part], value=scale)
            sums[-1].add_(weights[part])

    def compute_means(self, box: Box) -> torch.Tensor:
        """Return the weighted means (channel, z, y, x) in float32."""
        depths, rows, columns = box
        means = []
        for start, _ in self._find_blocks(depths):
            sums = self._get_block(start)[:, max(depths.start - start, 0) : depths.stop - start, rows, columns]
            means.append((sums[:-1] / sums[-1]).float())
        return torch.cat(means, 1) if len(means) > 1 else means[0]

    def release_blocks(self, stop: int) -> None:
        """Free the blocks that start before the slice ``stop``."""
        self._blocks = {start: block for start, block in self._blocks.items() if start >= stop}

    def _find_blocks(self, depths: slice) -> Iterator[tuple[int, int]]:
        """Yield the first and one past the last slice of each block that intersects ``depths``."""
        indices = range(bisect_right(self._edges, depths.start) - 1, bisect_left(self._edges, depths.stop))
        return ((self._edges[index], self._edges[index + 1]) for index in indices)

    def _get_block(self, start: int) -> torch.Tensor:
        block = self._blocks[start]
        return torch.from_numpy(block.map_array()).movedim(-1, 0) if isinstance(block, DiskBuffer) else block

    def _allocate_block(self, channel_count: int, depth: int) -> torch.Tensor | DiskBuffer:
        shape = (depth, *self._tiling.shape[1:])
        used_bytes = sum(block.nbytes for block in self._blocks.values() if isinstance(block, torch.Tensor))
        required_bytes = channel_count * math.prod(shape) * self._dtype.itemsize
        if self._device.type != "cpu" or used_bytes + required_bytes <= self._host_byte_limit:
            return torch.zeros(channel_count, *shape, dtype=self._dtype, device=self._device)
        # Channels last, so that a tile touches few pages of other tiles.
        return DiskBuffer((*shape, channel_count), f"f{self._dtype.itemsize}", self._temp_directory)
