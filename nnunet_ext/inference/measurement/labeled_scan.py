"""A scan and its mask as stacks of axial slices, independent of the axis order in which they were stored."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import SimpleITK as sitk

from nnunet_ext.imaging.geometry import Grid, reorient_array
from nnunet_ext.imaging.overlay import locate_slice


@dataclass(frozen=True)
class LabeledScan:
    """The arrays are (z, y, x) on ``grid``: from head to feet, anterior to posterior and right to left.

    A single slice is at index 0 of z, whatever its plane.

    Attributes:
        image: The scan as it was read, which owns the memory of ``intensities``.
        intensities: A view of ``image``.
        mask: The label values, as a contiguous array of uint8 or uint16.
        grid: The 2D or 3D grid of both arrays.
        has_scale: Whether the spacing is in millimeters. A PNG file has no scale.
    """

    image: sitk.Image
    intensities: np.ndarray
    mask: np.ndarray
    grid: Grid
    has_scale: bool = True

    @classmethod
    def from_image(cls, image: sitk.Image, mask: np.ndarray, has_scale: bool = True) -> Self:
        """``image`` has perpendicular axes, and ``mask`` has a value for each of its voxels, in the same order."""
        stored_grid = Grid.from_image(image)
        grid = stored_grid.reorient_axes("LPI")
        if len(grid.size) == 3 and 1 in grid.size[:2] and grid.size[2] > 1:
            grid = grid.permute_axes(sorted(range(3), key=lambda axis: grid.size[axis] == 1))
        intensities, mask = (
            reorient_array(array.reshape(stored_grid.size[::-1]), stored_grid, grid, "mask").reshape(
                -1, *grid.size[1::-1]
            )
            for array in (sitk.GetArrayViewFromImage(image), mask)
        )
        return cls(
            image,
            intensities,
            np.ascontiguousarray(mask, np.uint8 if mask.itemsize == 1 else np.uint16),
            grid,
            has_scale,
        )

    @property
    def pixel_spacing(self) -> np.ndarray:
        """The spacing (y, x) within a slice."""
        return self.grid.spacing[1::-1]

    def get_slice_number(self, index: int) -> int:
        """Return the 1-based number of the slice ``index`` in the order of the scan's file."""
        return locate_slice(Grid.from_image(self.image), self.grid, 0, index)[0] if len(self.mask) > 1 else 1

    def create_mask_image(self) -> sitk.Image:
        return self.grid.create_image(self.mask.reshape(self.grid.size[::-1]))
