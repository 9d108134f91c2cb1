"""Resampling of parallel slices that form no regular grid, as after a gantry tilt or a change of slice spacing.

The grid has the direction and pixel spacing of the slices. Each slice is shifted onto it by an integer number of
pixels, which preserves values and volumes and is exactly invertible. Only planes between two slices are interpolated.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk

from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.input_validation import check_size, translate_memory_errors

MAX_SHEAR = 0.02  # An image's axes count as perpendicular up to this cosine, which is about one degree.
_ROUNDING_ERROR_MM = 0.11  # Some scanners round positions to a tenth of a millimeter.
_MAX_PLANES_PER_SLICE = 4


@dataclass(frozen=True, eq=False)
class SliceStack:
    """Slices of ``size`` (columns, rows), sorted by depth. Lengths are millimeters in world coordinates.

    ``steps`` (2, 3) are the vectors to the next column and the next row, and ``origins`` (slices, 3) are the centers of
    the first pixels. ``thickness`` is the slice spacing if there is only one slice.
    """

    size: tuple[int, ...]
    steps: np.ndarray
    origins: np.ndarray
    thickness: float = 1.0

    @cached_property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps)
        return normal / np.linalg.norm(normal) * (-1 if (self.origins[-1] - self.origins[0]) @ normal < 0 else 1)

    @cached_property
    def depths(self) -> np.ndarray:
        """The distance of each slice from the first."""
        return (self.origins - self.origins[0]) @ self.normal

    @cached_property
    def in_plane_shift(self) -> float:
        """The largest in-plane offset of a slice from the first, or 0 if it is negligible."""
        offsets = self.origins - self.origins[0] - np.outer(self.depths, self.normal)
        shift = float(np.linalg.norm(offsets, axis=1).max())
        return shift if shift > max(np.linalg.norm(self.steps, axis=1).min() / 2, _ROUNDING_ERROR_MM) else 0.0

    @property
    def tilt_degrees(self) -> float:
        return float(np.degrees(np.arctan2(self.in_plane_shift, self.depths[-1])))

    @cached_property
    def is_evenly_spaced(self) -> bool:
        if len(self.depths) == 1:
            return True
        step = self.depths[-1] / (len(self.depths) - 1)
        return step > 1e-3 and np.abs(self.depths - step * np.arange(len(self.depths))).max() <= _get_tolerance(step)

    @property
    def is_regular(self) -> bool:
        """Whether the slices already form the grid."""
        return self.is_evenly_spaced and not self.in_plane_shift and not self._skew

    @cached_property
    def slice_spacing(self) -> float:
        """The spacing of the grid's planes: the smallest that three consecutive gaps have, or else the median gap."""
        gaps = np.diff(self.depths)
        if self.is_evenly_spaced:
            return self.depths[-1] / len(gaps) if len(gaps) else self.thickness
        minimum = gaps.mean() / _MAX_PLANES_PER_SLICE
        triples = zip(gaps, gaps[1:], gaps[2:], strict=False)
        runs = [np.mean(run) for run in triples if np.ptp(run) <= _get_tolerance(min(run)) and min(run) >= minimum]
        selected = min(runs, default=np.quantile(gaps, 0.5, method="lower"))
        return max(gaps[np.abs(gaps - selected) <= _get_tolerance(selected)].mean(), minimum)

    @property
    def missing_count(self) -> int:
        """The number of slices missing from an otherwise evenly spaced stack, or 0 if it is uneven in another way."""
        gaps, step = np.diff(self.depths), self.slice_spacing
        counts = np.rint(gaps / step)
        is_on_grid = (counts > 0).all() and (np.abs(gaps - counts * step) <= 2 * _get_tolerance(step)).all()
        return int((counts - 1).sum()) if is_on_grid and (counts > 1).sum() <= max(2, len(gaps) / 4) else 0

    @cached_property
    def grid(self) -> Grid:
        offset, size = self._extent
        origin = self.origins[0] + offset @ self._grid_steps + self._plane_depths[0] * self.normal
        steps = [*self._grid_steps, self.normal * self.slice_spacing]
        return Grid.from_steps((*size.tolist(), len(self._plane_depths)), steps, origin)

    def to_grid(self, array: np.ndarray) -> np.ndarray:
        """Resample (slice, row, column) to the grid. Not for labels, since planes between slices are interpolated."""
        if self.is_regular:
            return array
        result = np.full(self.grid.size[::-1], min(array.min(), 0), array.dtype)
        positions = np.interp(self._plane_depths, self.depths, np.arange(len(array)))
        for plane, depth, position in zip(result, self._plane_depths, positions, strict=True):
            nearest = round(position)
            if abs(depth - self.depths[nearest]) <= _get_tolerance(self.slice_spacing) or position == nearest:
                self._copy_slice(array, nearest, plane)
                continue
            next_plane = plane.copy()
            self._copy_slice(array, int(position), plane)
            self._copy_slice(array, int(position) + 1, next_plane)
            blend = np.subtract(next_plane, plane, dtype=np.float32)
            blend *= np.float32(position % 1)
            blend += plane
            plane[:] = blend if array.dtype.kind == "f" else np.rint(blend, out=blend)
        return result

    def from_grid(self, array: np.ndarray) -> np.ndarray:
        """Return (slice, row, column), with each slice taken from the nearest plane of an ``array`` on the grid."""
        if self.is_regular:
            return array
        result = np.empty((len(self.depths), *self.size[::-1]), array.dtype)
        nearest = np.rint((self.depths - self._plane_depths[0]) / self.slice_spacing).astype(int)
        for index, plane_index in enumerate(nearest.clip(0, len(array) - 1)):
            for rows, box in self._iter_row_bands(index):
                result[index, rows] = array[plane_index][box]
        return result

    @cached_property
    def _plane_depths(self) -> np.ndarray:
        """The depths of the grid's planes. They coincide with the slices that have the grid's spacing."""
        step = self.slice_spacing
        if self.is_evenly_spaced:
            return step * np.arange(len(self.depths))
        errors = np.abs(np.diff(self.depths) - step)
        matching = np.flatnonzero(errors <= errors.min() + _get_tolerance(step))
        anchor = self.depths[matching[len(matching) // 2]]
        first, last = np.rint((self.depths[[0, -1]] - anchor) / step)
        return anchor + step * np.arange(first, last + 1)

    @cached_property
    def _skew(self) -> float:
        """The shift of each row relative to the previous one, in columns."""
        skew = float(self.steps[1] @ self.steps[0] / (self.steps[0] @ self.steps[0]))
        return skew if abs(skew) * self.size[1] > 0.5 else 0.0

    @property
    def _grid_steps(self) -> np.ndarray:
        return np.array([self.steps[0], self.steps[1] - self._skew * self.steps[0]])

    @cached_property
    def _shifts(self) -> np.ndarray:
        """The shift of each slice relative to the first, in (columns, rows) of the grid."""
        return (self.origins - self.origins[0]) @ np.linalg.pinv(self._grid_steps) * bool(self.in_plane_shift)

    @cached_property
    def _extent(self) -> tuple[np.ndarray, np.ndarray]:
        """The offset of the grid's first pixel from that of the first slice, and the grid's in-plane size."""
        last_row_shifts = self._shifts + np.array([self._skew * (self.size[1] - 1), 0])
        shifts = np.rint([*self._shifts, *last_row_shifts]).astype(int)
        return shifts.min(axis=0), np.ptp(shifts, axis=0) + self.size

    def _iter_row_bands(self, index: int) -> Iterator[tuple[slice, tuple[slice, slice]]]:
        """Yield the ranges of rows of slice ``index`` that have one shift, each with its box in a plane of the grid."""
        (width, height), (right, down), offset = self.size, self._shifts[index], self._extent[0]
        lefts, top = np.rint(right + self._skew * np.arange(height)).astype(int) - offset[0], round(down) - offset[1]
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(lefts)) + 1, height]):
            yield slice(start, stop), (slice(top + start, top + stop), slice(lefts[start], lefts[start] + width))

    def _copy_slice(self, array: np.ndarray, index: int, plane: np.ndarray) -> None:
        for rows, box in self._iter_row_bands(index):
            plane[box] = array[index, rows]


def remove_shear(image: sitk.Image, name: object) -> sitk.Image:
    """Return a scan or mask on perpendicular axes, in the same axis order. One that has them is returned unchanged."""
    grid = Grid.from_image(image)
    if grid.shear <= MAX_SHEAR or len(grid.size) != 3:
        return image
    stack, axes = _split_into_slices(grid)
    check_size(stack.grid.size, name)
    inverse_axes = np.argsort(axes)
    with translate_memory_errors(name):
        array = stack.to_grid(sitk.GetArrayViewFromImage(image).T.transpose(axes).T)
        return stack.grid.permute_axes(inverse_axes).create_image(array.T.transpose(inverse_axes).T)


def restore_shear(array: np.ndarray, grid: Grid) -> np.ndarray:
    """Invert ``remove_shear`` for an image that was on ``grid``."""
    if grid.shear <= MAX_SHEAR or len(grid.size) != 3:
        return array
    stack, axes = _split_into_slices(grid)
    return stack.from_grid(array.T.transpose(axes).T).T.transpose(np.argsort(axes)).T


def _split_into_slices(grid: Grid) -> tuple[SliceStack, np.ndarray]:
    """Return the slices along the coarsest axis, so that voxels move only along the finer ones, and the axis order."""
    axes = np.argsort(grid.spacing.round(2), kind="stable")
    permuted = grid.permute_axes(axes)
    steps = permuted.affine[:3, :3].T
    origins = permuted.origin + np.outer(np.arange(permuted.size[2]), steps[2])
    return SliceStack(permuted.size[:2], steps[:2], origins, permuted.spacing[2]), axes


def _get_tolerance(step: float) -> float:
    """Return the error in mm that rounding may cause in the position of slices that are ``step`` mm apart."""
    return max(min(_ROUNDING_ERROR_MM, step / 5), step / 50)
