"""Alignment of a mask from an image file with the grid of its scan. The mask may be cropped, and the scan resampled."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import SimpleITK as sitk

from nnunet_ext.imaging.geometry import GRID_TOLERANCE, Grid, reorient_array
from nnunet_ext.imaging.mask_crops import align_to_lattice, shift_array
from nnunet_ext.imaging.slice_stack import MAX_SHEAR, SliceStack, remove_shear
from nnunet_ext.utils.errors import UserError


@dataclass(frozen=True)
class ScanSpace:
    """The ``grid`` of a scan as it was read. A resampled scan also has its ``stored`` grid, and the map ``to_grid``."""

    grid: Grid
    stored: Grid | None = None
    to_grid: Callable[[np.ndarray], np.ndarray] = np.asarray
    slice_origins: np.ndarray | None = None  # of a DICOM series that was resampled

    @classmethod
    def from_file(cls, stored: Grid, grid: Grid) -> Self:
        if stored.shear <= MAX_SHEAR:
            return cls(grid)
        return cls(grid, stored, lambda mask: sitk.GetArrayFromImage(remove_shear(stored.create_image(mask), "A mask")))

    @classmethod
    def from_stack(cls, stack: SliceStack) -> Self:
        if stack.is_regular:
            return cls(stack.grid)
        slice_count = len(stack.origins)
        mean_step = (stack.origins[-1] - stack.origins[0]) / (slice_count - 1) if slice_count > 1 else stack.normal
        stored = Grid.from_steps((*stack.size, slice_count), [*stack.steps, mean_step], stack.origins[0])
        return cls(stack.grid, stored, partial(_resample_nearest_slices, stack), stack.origins)

    def align_mask(self, mask: np.ndarray, source: Grid, name: object) -> np.ndarray:
        """Return ``mask``, which is on the grid ``source``, on the complete grid of the scan."""
        if mask.size == 1 and not mask.any():  # how 3D Slicer saves an empty segmentation
            return np.zeros(self.grid.size[::-1], mask.dtype)
        if self.stored is None or len(source.size) != 3:
            return _pad_to_grid(mask, source, self.grid, name)
        with suppress(UserError):
            return reorient_array(mask, source, self.grid, name)

        # Most programs open such a scan as if it were regular. A mask drawn there has the scan's voxels, but a header
        # that is correct in one corner only. Any other mask needs a correct header, which cannot be verified on a crop.
        reoriented = source.reorient_axes(self.stored.orientation)
        offsets = np.abs(self.stored.to_indices(reoriented.corners) - self.stored.to_indices(self.stored.corners))
        if reoriented.size == self.stored.size and offsets.max(axis=1).min() <= GRID_TOLERANCE:
            return self.to_grid(reorient_array(mask, source, reoriented, name))
        size = np.array(reoriented.size)
        covers_scan = (size >= self.stored.size).all() and (offsets < size / 2).all()
        if not covers_scan and source.shear <= MAX_SHEAR:
            raise UserError(
                f"{name} does not cover its scan, whose slices are tilted or unevenly spaced, so its position is "
                "ambiguous. Export it at the full size of the scan, or as a DICOM SEG."
            )
        target = self.grid.apply_to_image(sitk.Image(self.grid.size, sitk.sitkUInt8))
        resampled = sitk.Resample(source.create_image(mask), target, interpolator=sitk.sitkNearestNeighbor)
        return sitk.GetArrayFromImage(resampled)


def _resample_nearest_slices(stack: SliceStack, mask: np.ndarray) -> np.ndarray:
    """Map (slice, row, column) to the grid. A plane midway always takes the same side, which preserves the volume."""
    origins, shape = stack.grid.to_indices(stack.origins), stack.grid.size[::-1]
    nearest = np.abs(origins[:, 2] - 0.01 - np.arange(shape[0])[:, None]).argmin(axis=1)
    offsets = np.rint(origins[:, 1::-1]).astype(int)
    return np.stack([shift_array(mask[index], offsets[index], shape[1:]) for index in nearest])


def _pad_to_grid(mask: np.ndarray, source: Grid, target: Grid, name: object) -> np.ndarray:
    # A mask of the scan's size is not a crop, so an offset is an error. A crop without an origin cannot be located.
    has_no_geometry = not source.origin.any() and np.allclose(source.spacing, 1)
    if len(source.size) != len(target.size) or sorted(source.size) == sorted(target.size) or has_no_geometry:
        return reorient_array(mask, source, target, name)
    crop, offset = align_to_lattice(mask, source, target, name)
    padded = shift_array(crop, offset, target.size[::-1])
    if outside_count := np.count_nonzero(crop) - np.count_nonzero(padded):
        raise UserError(
            f"{name} has labels outside its scan, in {outside_count:,} voxels. Check that the scan is complete and "
            "that the two belong together."
        )
    return padded
