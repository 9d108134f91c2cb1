"""Resampling that gives the values of nnU-Net's default resampler, one axis and one slab at a time.

A spline on a grid is separable, so each axis needs only a banded matrix. The last three axes of a volume are spatial.
The matrices apply to NumPy arrays and to torch tensors on any device: the caller passes the array module as ``xp``.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import product
from types import ModuleType
from typing import Any, Literal

import numpy as np

BAND_ROWS = 32  # output positions per matrix product: more waste work on zeros, fewer on call overhead
SLAB_VOXELS = 2**22
_CUBIC_POLE = 3**0.5 - 2
_CUBIC_RADIUS = 14  # the pole to this power is below float32's resolution


@dataclass(frozen=True)
class AxisOperator:
    """Interpolation of order 0, 1 or 3 from ``old`` to ``new`` samples that span the same length, edges repeated."""

    old: int
    new: int
    order: int
    _matrices: dict[tuple[int, int, object], Any] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def positions(self) -> np.ndarray:
        """The coordinate of each new sample, in old indices."""
        return (np.arange(self.new) + 0.5) * (self.old / self.new) - 0.5

    @cached_property
    def nearest(self) -> np.ndarray:
        return np.floor(self.positions + 0.5).astype(np.intp).clip(0, self.old - 1)

    @property
    def interpolates(self) -> bool:
        """Whether a new sample can depend on more than one old sample."""
        return self.order > 0 and self.old != self.new

    @property
    def radius(self) -> int:
        return 1 if self.order == 1 else _CUBIC_RADIUS

    def get_source_range(self, target: slice) -> slice:
        """Return the range of old samples on which the new samples in ``target`` depend."""
        if not self.interpolates:
            return slice(int(self.nearest[target.start]), int(self.nearest[target.stop - 1]) + 1)
        first, last = math.floor(self.positions[target.start]), math.floor(self.positions[target.stop - 1])
        return slice(max(first + 1 - self.radius, 0), min(last + 1 + self.radius, self.old))

    def compute_matrix(self, target: slice) -> np.ndarray:
        """Return the float32 matrix for which ``new[target] = matrix @ old[get_source_range(target)]``."""
        positions, radius = self.positions[target, None], self.radius
        taps = np.floor(positions).astype(np.intp) + np.arange(1 - radius, radius + 1)
        if self.order == 1:
            weights = 1 - np.abs(positions - taps)
        else:
            # Four B-splines overlap a position, and a sample's weight in the coefficient of each decays geometrically.
            distance = np.abs(positions - taps[:, radius - 2 : radius + 2])
            splines = ((2 - distance) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
            lags = np.abs(np.arange(radius - 2, radius + 2)[:, None] - np.arange(2 * radius))
            weights = splines @ (3**0.5 * _CUBIC_POLE**lags)
        source = self.get_source_range(target)
        matrix = np.zeros((len(positions), source.stop - source.start))
        np.add.at(matrix, (np.arange(len(positions))[:, None], taps.clip(0, self.old - 1) - source.start), weights)
        return matrix.astype(np.float32)

    def resample_axis(self, volume: Any, axis: int, target: slice, offset: int, xp: ModuleType) -> Any:
        """Return the new samples in ``target`` along ``axis`` (negative) of a float32 ``volume``.

        Along that axis, ``volume`` starts at the old index ``offset`` and contains the source range of ``target``.
        """
        if self.old == self.new:
            return volume
        if not self.interpolates:
            indices = xp.asarray(self.nearest[target] - offset, device=volume.device)
            return volume.take(indices, axis) if xp is np else volume.index_select(axis, indices)
        outer, inner = volume.shape[:axis], volume.shape[axis:][1:]
        old = volume.reshape(math.prod(outer), -1, math.prod(inner))
        new = xp.empty((len(old), target.stop - target.start, old.shape[2]), dtype=volume.dtype, device=volume.device)
        for band in _split_range(target, BAND_ROWS):
            if (key := (band.start, band.stop, volume.device)) not in self._matrices:
                self._matrices[key] = xp.asarray(self.compute_matrix(band), device=volume.device)
            source, matrix = self.get_source_range(band), self._matrices[key]
            old_band = old[:, source.start - offset : source.stop - offset]
            new_band = new[:, band.start - target.start : band.stop - target.start]
            if axis == -1:
                xp.matmul(old_band[..., 0], matrix.T, out=new_band[..., 0])
            else:
                xp.matmul(matrix, old_band, out=new_band)
        return new.reshape(*outer, -1, *inner)


class Resampler:
    """Resamples from one shape to another by a spline of ``order``, and along ``thick_axis`` by the nearest slice."""

    def __init__(self, old_shape: Sequence[int], new_shape: Sequence[int], order: int, thick_axis: int | None = None):
        self.shape = tuple(int(size) for size in new_shape)
        self.order, self.thick_axis = order, thick_axis
        self.axes = [
            AxisOperator(int(old), new, 0 if axis == thick_axis else order)
            for axis, (old, new) in enumerate(zip(old_shape, self.shape, strict=True))
        ]

    def split_rows(self, voxel_count: int = SLAB_VOXELS) -> list[slice]:
        """Partition the new first axis into slabs of a single slice or about ``voxel_count`` voxels, old or new."""
        row_voxels = max(math.prod(self.shape), math.prod(axis.old for axis in self.axes)) // self.shape[0]
        return list(_split_range(slice(0, self.shape[0]), max(voxel_count // row_voxels, 1)))

    def get_source_rows(self, rows: slice) -> slice:
        """Return the range of the old first axis that ``resample_slab`` needs for the new ``rows``."""
        return self.axes[0].get_source_range(rows)

    def resample_slab(self, source: Any, rows: slice, xp: ModuleType = np) -> Any:
        """Return the new ``rows`` from ``source``, the float32 values (..., z, y, x) of ``get_source_rows(rows)``.

        Cubic overshoot is not clipped; orders 0 and 1 have none. The result may be ``source`` itself.
        """
        first, offset = self.axes[0], self.get_source_rows(rows).start
        repeats_slices = not first.interpolates and first.new > first.old
        slab = source if repeats_slices else first.resample_axis(source, -3, rows, offset, xp)
        for axis in (-2, -1):
            slab = self.axes[axis].resample_axis(slab, axis, slice(0, self.shape[axis]), 0, xp)
        return first.resample_axis(slab, -3, rows, offset, xp) if repeats_slices else slab

    def compute_bounds(self, volume: np.ndarray) -> np.ndarray:
        """Return the limits (2, z, y, x) of cubic values: the range of ``volume``, or that of each thick slice.

        The last two axes broadcast against the new shape.
        """
        reduced = tuple(axis for axis in range(3) if axis != self.thick_axis)
        bounds = np.array([volume.min(reduced, keepdims=True), volume.max(reduced, keepdims=True)], np.float32)
        if self.thick_axis is not None:
            bounds = bounds.take(self.axes[self.thick_axis].nearest, 1 + self.thick_axis)
        return np.broadcast_to(bounds, (2, self.shape[0], *bounds.shape[2:]))

    def resample_values(self, volume: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Resample intensities or logits (z, y, x) to float32, clipped to ``compute_bounds``."""
        out = np.empty(self.shape, np.float32) if out is None else out
        bounds = self.compute_bounds(volume) if self.order > 1 else None
        for rows in self.split_rows():
            slab = self.resample_slab(np.ascontiguousarray(volume[self.get_source_rows(rows)], np.float32), rows)
            if bounds is None:
                out[rows] = slab
            else:
                np.clip(slab, bounds[0, rows], bounds[1, rows], out=out[rows])
        return out

    def resample_labels(self, volume: np.ndarray) -> np.ndarray:
        """Resample a label map by order 0 or 1. With order 1, the label with the largest interpolated indicator wins.

        Only voxels between different labels are interpolated, so the time does not depend on the number of labels.
        """
        out = np.empty(self.shape, volume.dtype)
        for rows in self.split_rows():
            window = (rows, slice(None), slice(None))
            out[rows] = _take_grid(volume, [axis.nearest[part] for axis, part in zip(self.axes, window, strict=True)])
            if any(axis.interpolates for axis in self.axes):
                self._resolve_boundaries(volume, window, out[rows])
        return out

    def _resolve_boundaries(self, volume: np.ndarray, window: tuple[slice, ...], nearest: np.ndarray) -> None:
        """Correct the ``nearest`` labels of one window of the result, in place."""
        corners = []  # for each axis, the (old index, weight) on either side of each new sample
        for axis, part in zip(self.axes, window, strict=True):
            if axis.interpolates:
                positions = axis.positions[part]
                below = np.floor(positions).astype(np.intp)
                weight = 1 - (positions - below)
                corners.append([(below.clip(0), weight), ((below + 1).clip(max=axis.old - 1), 1 - weight)])
            else:
                corners.append([(axis.nearest[part], np.ones(len(axis.nearest[part])))])

        first = corners[0][0][0][0]
        low = high = volume[first : corners[0][-1][0][-1] + 1]
        for index in (index for index, axis in enumerate(self.axes) if axis.interpolates):
            low, high = _combine_with_next(np.minimum, low, index), _combine_with_next(np.maximum, high, index)
        mixed = _take_grid(low != high, [corners[0][0][0] - first, corners[1][0][0], corners[2][0][0]])
        z, y, x = voxels = np.unravel_index(np.flatnonzero(mixed), mixed.shape)

        # Ties are exact in float64, so the products and sums keep the order that scipy gives them.
        cell = list(product(*corners))
        candidates = np.array([volume[i[z], j[y], k[x]] for (i, _), (j, _), (k, _) in cell])
        scores = np.zeros(candidates.shape)
        for label, ((_, u), (_, v), (_, w)) in zip(candidates, cell, strict=True):
            scores += (candidates == label) * (u[z] * v[y] * w[x])
        best = scores == scores.max(0)
        lowest = np.where(best, candidates, candidates.max(0)).min(0)
        nearest[voxels] = np.where((best & (candidates == nearest[voxels])).any(0), nearest[voxels], lowest)


def create_planned_resampler(
    configuration: Mapping[str, Any],
    kind: Literal["data", "seg", "probabilities"],
    old_shape: Sequence[int],
    new_shape: Sequence[int],
    old_spacing: Sequence[float],
    new_spacing: Sequence[float],
) -> Resampler | None:
    """Return the equivalent of a configuration's ``resampling_fn_<kind>``, or None if nnU-Net's own must be called."""
    function, options = configuration[f"resampling_fn_{kind}"], configuration[f"resampling_fn_{kind}_kwargs"]
    is_torch = function == "resample_torch_fornnunet" and kind == "probabilities"
    is_trilinear = is_torch and options.get("mode", "linear") == "linear"
    order = 1 if is_trilinear else options.get("order", 3)
    if (
        not (is_trilinear or function == "resample_data_or_seg_to_shape")
        or options.get("is_seg", False) != (kind == "seg")
        or order not in ((0, 1) if kind == "seg" else (0, 1, 3))
        or options.get("seg_tiebreak", "nearest") != "nearest"
    ):
        return None
    forced = options.get("force_separate_z", None if is_torch else False)
    if forced is None:
        threshold = options.get("separate_z_anisotropy_threshold", 3)
        anisotropic = [spacing for spacing in (old_spacing, new_spacing) if max(spacing) / min(spacing) > threshold]
    else:
        anisotropic = [old_spacing] if forced else []
    coarsest = [axis for spacing in anisotropic[:1] for axis in range(3) if spacing[axis] == max(spacing)]
    if len(coarsest) != 1:
        return Resampler(old_shape, new_shape, order)
    # torch finds the nearest slice in float32, and so breaks ties differently.
    is_nearest = not is_torch and options.get("order_z", 0) == 0
    return Resampler(old_shape, new_shape, order, coarsest[0]) if is_nearest else None


def _split_range(whole: slice, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step))


def _take_grid(volume: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    return reduce(lambda part, axis: part.take(indices[axis], axis), (1, 2), volume[indices[0]])


def _combine_with_next(combine: np.ufunc, volume: np.ndarray, axis: int) -> np.ndarray:
    """Combine each voxel with its successor along ``axis``. The last one is copied."""
    result = volume.copy()
    before = (slice(None),) * axis
    combine(volume[(*before, slice(-1))], volume[(*before, slice(1, None))], out=result[(*before, slice(-1))])
    return result
