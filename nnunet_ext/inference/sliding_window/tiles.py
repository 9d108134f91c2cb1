"""The positions, order and weights of the tiles of a sliding window. A 2D tile is a 3D tile of a single slice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product

import numpy as np
import torch

Origin = tuple[int, ...]
Box = tuple[slice, ...]
MIN_TILE_OVERLAP = 8  # voxels, between required tiles: a smaller lesion that a seam splits might appear in none


@dataclass(frozen=True)
class TileRow:
    """Tiles that are adjacent along the first axis. After they have run, the slices in ``finished`` are final."""

    required: list[Origin]
    optional: list[Origin]
    """Tiles that the required tiles of this row and the previous row cover completely."""
    finished: range


class Tiling:
    """nnU-Net's tiles over a volume of ``shape``, which is padded on both sides to at least one tile.

    With ``sparse``, only the tiles that are needed to cover every voxel and seam are required. The rest are optional.
    """

    def __init__(self, shape: Sequence[int], patch_size: Sequence[int], step_size: float, sparse: bool = False) -> None:
        self.patch_size, self.tile = tuple(patch_size), (1, *patch_size)[-3:]
        self.shape = tuple(map(max, shape, self.tile))
        self.unpadded = tuple(
            slice((padded - size) // 2, (padded + size) // 2) for padded, size in zip(self.shape, shape, strict=True)
        )
        step_sizes = (1, *[step_size] * len(patch_size))[-3:]
        self.starts = list(map(_compute_starts, self.shape, self.tile, step_sizes))
        self.required = list(map(_select_covering_starts, self.starts, self.tile)) if sparse else self.starts
        self.tile_count, self.required_count = (math.prod(map(len, each)) for each in (self.starts, self.required))

    def iter_rows(self, batch_size: int = 1) -> Iterator[TileRow]:
        """Yield the rows in order. A row of 2D tiles spans ``batch_size`` slices, so that it fills batches."""
        depths, depth_count = self.required[0], batch_size if self.tile[0] == 1 else 1
        start = 0
        for index in range(0, len(depths), depth_count):
            row_depths = depths[index : index + depth_count]
            required = list(product(row_depths, *self.required[1:]))
            origins = product([z for z in self.starts[0] if start <= z <= row_depths[-1]], *self.starts[1:])
            stop = next((z for z in self.starts[0] if z > row_depths[-1]), self.shape[0])
            yield TileRow(required, sorted(set(origins) - set(required)), range(start, stop))
            start = stop

    def get_box(self, origin: Origin) -> Box:
        return tuple(slice(start, start + size) for start, size in zip(origin, self.tile, strict=True))

    def get_core(self, origin: Origin) -> Box:
        """Return the voxels that are nearer to this tile's center than to any other's. Cores exclude the padding."""
        core = []
        for start, starts, size, unpadded in zip(origin, self.starts, self.tile, self.unpadded, strict=True):
            index = starts.index(start)
            low = (starts[index - 1] + start + size) // 2 if index else unpadded.start
            high = (start + starts[index + 1] + size) // 2 if start < starts[-1] else unpadded.stop
            core.append(slice(low, high))
        return tuple(core)


@lru_cache(maxsize=2)
def compute_tile_weights(tile: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return nnU-Net's Gaussian in float32, with its rounding to float16, which puts a floor under the corners."""
    profiles = [np.exp(-32 * ((np.arange(size) - size // 2) / size) ** 2) for size in tile]  # sigma = size / 8
    weights = torch.from_numpy(10 * reduce(np.multiply.outer, profiles)).half().to(device).float()
    return weights.clamp(min=weights[weights > 0].min())


def _compute_starts(length: int, size: int, step_size: float) -> list[int]:
    start_count = math.ceil((length - size) / (size * step_size)) + 1
    return sorted(set(np.linspace(0, length - size, start_count).round().astype(int).tolist()))


def _select_covering_starts(starts: list[int], size: int) -> list[int]:
    selected = [starts[0]]
    while selected[-1] < starts[-1]:
        following, *later = (start for start in starts if start > selected[-1])
        limit = selected[-1] + size - MIN_TILE_OVERLAP
        selected.append(max([following, *(start for start in later if start <= limit)]))
    return selected
