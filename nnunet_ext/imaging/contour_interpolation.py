"""Interpolation from the sections of a structure, wherever they were drawn, to every slice of a grid.

A depth is a continuous index along the slice axis. Gaps are filled by shape-based interpolation (Raya and Udupa 1990),
which blends the signed distances to the contours on either side.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nnunet_ext.imaging.geometry import GRID_TOLERANCE
from nnunet_ext.imaging.mask_crops import MaskCrop, shift_array

NEIGHBOR_DISTANCE_MM = 10.0  # Sections this close may be one object, even if no others show the drawing interval.
MAX_GAP_MM = 30.0


@dataclass(frozen=True)
class SliceAxis:
    """One axis of a grid, with the slices perpendicular to it."""

    slice_count: int
    slice_spacing: float  # mm
    pixel_spacing: np.ndarray  # mm between rows, and between columns
    acquired_depths: np.ndarray  # of the scanner's slices, ascending; integers unless the scan was resampled

    def round_depth(self, depth: float) -> float:
        """Return a depth that is equal for all contours of one slice, however their coordinates were rounded."""
        nearest = self.acquired_depths[np.abs(self.acquired_depths - depth).argmin()]
        return float(nearest if abs(nearest - depth) <= GRID_TOLERANCE else round(depth * 4) / 4)


def find_skipped_gaps(
    sections: Mapping[float, MaskCrop], axis: SliceAxis, *, requires_all_isolated: bool
) -> set[float]:
    """Return the depths after which slices were skipped in drawing. Other gaps separate two lesions, and must remain.

    Skipping leaves isolated sections, with both adjacent slices empty: half of all sections, or several consecutive
    ones. Use ``requires_all_isolated`` for a mask that a program may have made, since that has isolated specks too.
    """
    depths = np.array(sorted(sections))
    is_gap = _count_slices_between(depths, axis) > 0
    is_isolated = np.append(True, is_gap) & np.append(is_gap, True)
    if not is_gap.any() or (requires_all_isolated and not (is_isolated.all() and len(depths) > 2)):
        return set()
    if is_isolated.mean() < 0.5:  # Only consecutive ones count, and neither the first nor the last section.
        is_isolated[[0, -1]] = False
        is_isolated &= np.roll(is_isolated, 1) | np.roll(is_isolated, -1)
    is_skipped = is_gap & (is_isolated[:-1] | is_isolated[1:])  # Gap n is between the sections n and n + 1.
    lengths = np.diff(depths) * axis.slice_spacing
    median_length = np.quantile(lengths[is_skipped], 0.5, method="lower") if is_skipped.sum() > 1 else 0
    is_skipped &= lengths <= np.clip(3 * median_length, NEIGHBOR_DISTANCE_MM, MAX_GAP_MM) + 1e-3
    gaps = {depths[gap]: (sections[depths[gap]], sections[depths[gap + 1]]) for gap in np.flatnonzero(is_skipped)}
    if len(gaps) == 1:  # Two sections alone may be two small lesions, so they must overlap.
        return {depth for depth, pair in gaps.items() if np.logical_and(*_pad_to_common_box(*pair)[1]).any()}
    return {depth for depth, pair in gaps.items() if _compute_box_distance(*pair, axis) <= NEIGHBOR_DISTANCE_MM}


def interpolate_sections(
    sections: Mapping[float, MaskCrop], axis: SliceAxis, skipped_gaps: set[float]
) -> dict[int, MaskCrop]:
    """Return the content of each slice by index: a section on it, a blend of two sections, or the end of an object."""
    depths = np.array(sorted(sections))
    slices = {}
    for index in range(axis.slice_count):
        depth = index + 0.01  # A slice midway goes to one side only, which preserves the volume.
        nearest = depths[np.abs(depths - depth).argmin()]
        if abs(nearest - depth) <= max(0.5, np.abs(axis.acquired_depths - depth).min()):
            slices[index] = sections[nearest]
    for (below, above), between_count in zip(pairwise(depths), _count_slices_between(depths, axis), strict=True):
        indices = np.arange(max(0, np.floor(below + GRID_TOLERANCE) + 1), min(axis.slice_count, above - GRID_TOLERANCE))
        if len(indices) and (below in skipped_gaps or not between_count):
            blends = _blend_sections(sections[below], sections[above], (indices - below) / (above - below), axis)
            slices.update(zip(indices.astype(int), blends, strict=True))
    return slices


def _count_slices_between(depths: np.ndarray, axis: SliceAxis) -> np.ndarray:
    """Count the acquired slices between each depth and the next. Outside the scan, the grid's spacing applies."""
    before = np.arange(np.floor(depths[0]), axis.acquired_depths[0] - 0.5)
    after = np.arange(np.ceil(axis.acquired_depths[-1] + 0.5), depths[-1])
    slices = np.concatenate([before, axis.acquired_depths, after])
    return np.searchsorted(slices, depths[1:], "left") - np.searchsorted(slices, depths[:-1], "right")


def _compute_box_distance(first: MaskCrop, second: MaskCrop, axis: SliceAxis) -> float:
    """Return the in-plane distance between two bounding boxes, in mm."""
    pixel_counts = np.maximum(first.bounds[0] - second.bounds[1], second.bounds[0] - first.bounds[1]).clip(0)
    return float(np.linalg.norm(pixel_counts * axis.pixel_spacing))


def _pad_to_common_box(*crops: MaskCrop) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the offset of a box around ``crops`` with a margin of one pixel, and each mask padded to that box."""
    bounds = np.concatenate([crop.bounds for crop in crops])
    offset, shape = bounds.min(axis=0) - 1, tuple(np.ptp(bounds, axis=0) + 2)
    return offset, [shift_array(crop.mask, crop.bounds[0] - offset, shape) for crop in crops]


def _blend_sections(below: MaskCrop, above: MaskCrop, weights: np.ndarray, axis: SliceAxis) -> Iterator[MaskCrop]:
    """Yield a section for each weight of ``above``. A component that overlaps nothing opposite it extends halfway."""
    from scipy import ndimage  # slow to import, and most structures have no gap

    offset, (lower, upper) = _pad_to_common_box(below, above)
    components, _ = ndimage.label(lower | upper)
    is_continuous = np.isin(components, components[lower & upper])
    start, end = (
        ndimage.distance_transform_edt(side, axis.pixel_spacing)
        - ndimage.distance_transform_edt(~side, axis.pixel_spacing)
        for side in (lower, upper)
    )
    for weight in weights:
        mask = np.where(is_continuous, (1 - weight) * start + weight * end > 0, lower if weight < 0.5 else upper)
        yield MaskCrop.from_mask(below.name, mask, offset)
