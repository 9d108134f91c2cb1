"""Crops of a mask, and their positions on the grid of a scan."""

from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from nnunet_ext.imaging.geometry import Grid, reorient_array
from nnunet_ext.imaging.masks import find_bounding_box
from nnunet_ext.utils.errors import UserError


class MaskCrop(NamedTuple):
    """Part of a named structure. The Boolean ``mask`` selects the voxels of ``array[box]`` that belong to it."""

    name: str
    box: tuple[slice, ...]
    mask: np.ndarray

    @classmethod
    def from_mask(cls, name: str, mask: np.ndarray, offset: ArrayLike = 0) -> Self:
        """Crop a nonempty ``mask``, which starts at the index ``offset``, to its bounding box. That saves memory."""
        box = find_bounding_box(mask)
        assert box, "mask must not be empty"
        starts = np.broadcast_to(offset, mask.ndim)
        shifted_box = (slice(start + side.start, start + side.stop) for start, side in zip(starts, box, strict=True))
        return cls(name, tuple(shifted_box), mask[box].copy())

    @property
    def bounds(self) -> np.ndarray:
        """The start and stop indices of ``box``, with shape (2, dimension)."""
        return np.array([(side.start, side.stop) for side in self.box]).T


def shift_array(array: np.ndarray, offset: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of ``shape`` in which ``array`` starts at ``offset``, clipped at the edges and padded with 0."""
    if array.shape == shape and not offset.any():
        return array
    starts, stops = np.clip([offset, offset + array.shape], 0, shape)
    result = np.zeros(shape, array.dtype)
    if (starts < stops).all():
        result[tuple(map(slice, starts, stops))] = array[tuple(map(slice, starts - offset, stops - offset))]
    return result


def align_to_lattice(array: np.ndarray, source: Grid, target: Grid, name: object) -> tuple[np.ndarray, np.ndarray]:
    """Return ``array`` in the axis order of ``target``, and the index (z, y, x) of its first voxel on ``target``.

    The grids may differ in extent. Nothing is interpolated: any other difference raises a UserError.
    """
    # The steps are rounded before they are summed, since rounded direction cosines may move a far corner by a voxel.
    to_target = np.rint(np.linalg.solve(target.affine, source.affine))[:-1]
    low, high = np.sort([to_target[:, -1], to_target @ [*np.subtract(source.size, 1), 1]], axis=0).astype(int)
    box = Grid.from_steps(tuple(high - low + 1), target.affine[:-1, :-1].T, target.affine[:-1] @ [*low, 1])
    with suppress(UserError):  # The message should describe the target, not the box.
        return reorient_array(array, source, box, name), low[::-1]
    return reorient_array(array, source, target, name), np.zeros_like(low)
