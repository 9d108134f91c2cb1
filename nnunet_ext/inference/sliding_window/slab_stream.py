"""A volume that is computed slab by slab along its first spatial axis, so that only a part of it is in memory."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from nnunet_ext.imaging.resampling import SLAB_VOXELS

CUDA_SLAB_ELEMENTS = 2**27  # Large enough to hide kernel launches.


class SlabStream:
    """Indexed like a tensor (channel, z, y, x) with ``stream[:, rows]``. ``rows.start`` must never decrease."""

    def __init__(self, slabs: Iterator[torch.Tensor], shape: Sequence[int], device: torch.device) -> None:
        self.shape, self.device, self._slabs = tuple(shape), device, slabs
        self._retained: deque[tuple[int, torch.Tensor]] = deque()
        self._stop = 0

    def __getitem__(self, index: tuple[slice, slice]) -> torch.Tensor:
        """Return a range of slices. The result may be a view, and must not be modified."""
        start, stop, _ = index[1].indices(self.shape[1])
        while self._retained and self._retained[0][0] + self._retained[0][1].shape[1] <= start:
            self._retained.popleft()
        while self._stop < stop:
            self._retained.append((self._stop, slab := next(self._slabs)))
            self._stop += slab.shape[1]
        parts = [slab[:, max(start - first, 0) : stop - first] for first, slab in self._retained if first < stop]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def finish_stream(self) -> None:
        """Run the producer to its end, even if the last slices were never read."""
        deque(self._slabs, maxlen=0)


def get_slab_elements(device: torch.device) -> int:
    """Return the number of float32 elements to process at once on ``device``."""
    return CUDA_SLAB_ELEMENTS if device.type == "cuda" else SLAB_VOXELS
