"""Distances between the surfaces of two masks, in millimeters.

As in the LiTS challenge, a surface is the mask minus its erosion by the 18 neighbors (in 2D, the 8 neighbors), and
distances run between voxel centers. Masks are 2D or 3D, and ``spacing`` follows the array's axes.
"""

from collections.abc import Sequence

import numpy as np

DISTANCE_METRICS = ("assd", "rmsd", "mssd", "hd95")
SEARCH_RADIUS = 16  # voxels of the finest axis; beyond this a k-d tree is faster than a search of the neighborhood
_MAX_GAP = 254


def compute_surface_metrics(
    reference: np.ndarray, prediction: np.ndarray, spacing: Sequence[float], tolerance: float
) -> dict[str, float]:
    """Compute ASSD, RMSD, MSSD, HD95 and surface Dice of two nonempty boolean masks."""
    surfaces = extract_surface(reference), extract_surface(prediction)
    directed = compute_nearest_distances(*surfaces, spacing), compute_nearest_distances(*surfaces[::-1], spacing)
    pooled = np.concatenate(directed)
    return {
        "assd": float(pooled.mean()),
        "rmsd": float(np.sqrt(np.square(pooled).mean())),
        "mssd": float(pooled.max()),
        "hd95": max(float(np.percentile(distances, 95)) for distances in directed),
        # Headers store the spacing in single precision, which must not decide whether two voxels of 1 mm are 2 mm.
        "surface_dice": float(np.mean(pooled <= tolerance * (1 + 1e-6))),
    }


def extract_surface(mask: np.ndarray) -> np.ndarray:
    """Return the voxels of a boolean mask that have a neighbor outside the mask or outside the array."""
    last = _erode_axis(mask, mask.ndim - 1)
    # The 18 neighbors are three 3x3 squares, and eroding by a square is eroding along its two axes in turn.
    inside = (
        _erode_axis(last, 0) if mask.ndim == 2 else _erode_axis(last & _erode_axis(mask, 1), 0) & _erode_axis(last, 1)
    )
    return np.logical_xor(mask, inside, out=inside)


def _erode_axis(mask: np.ndarray, axis: int) -> np.ndarray:
    eroded = np.zeros(mask.shape, bool)
    source, inner = mask.swapaxes(0, axis), eroded.swapaxes(0, axis)[1:-1]
    np.logical_and(source[:-2], source[2:], out=inner)
    inner &= source[1:-1]
    return eroded


def compute_nearest_distances(source: np.ndarray, target: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Return the exact distance from each voxel of ``source``, in array order, to the nearest voxel of ``target``.

    Most distances are small. So this computes the distance to the target along one axis for all voxels, and then,
    for the source voxels only, searches neighboring lines in order of their offset until none can be closer.
    """
    steps = np.asarray(spacing, float)
    axis = int(np.argmin(steps[:-1]))  # the last axis is contiguous in memory, and slow to iterate over
    margins = np.minimum((SEARCH_RADIUS * steps.min() / steps).astype(int), np.array(source.shape) - 1)
    margins[axis] = 0
    gaps = _compute_axis_gaps(target, axis, margins)
    squared_gap = np.append(np.square(np.arange(_MAX_GAP) * steps[axis]), np.inf)
    strides = np.array(gaps.strides)

    offsets = np.indices(2 * margins + 1).reshape(source.ndim, -1).T - margins
    lengths = np.square(offsets * steps).sum(axis=1)
    limit = (SEARCH_RADIUS * steps.min()) ** 2
    points = _get_coordinates(source)
    squared = np.empty(len(points))
    pending, best = np.arange(len(points)), np.full(len(points), np.inf)
    # Positions are counted from the corner of the margin, so that each offset is a view of the gaps and no addition.
    positions, flat = points @ strides, gaps.ravel()
    for length in np.unique(lengths[lengths < limit]):
        is_final = best <= length
        if 4 * np.count_nonzero(is_final) >= len(best):
            squared[pending[is_final]] = best[is_final]
            pending, positions, best = pending[~is_final], positions[~is_final], best[~is_final]
            if not len(best):
                break
        ring = [flat[start:].take(positions) for start in (offsets[lengths == length] + margins) @ strides]
        np.minimum(best, squared_gap.take(np.minimum.reduce(ring)) + length, out=best)
    squared[pending] = best

    distances, far = np.sqrt(squared), pending[best > limit]
    if len(far):
        from scipy.spatial import KDTree  # slow to import, and good predictions never need it

        tree = KDTree(_get_coordinates(target) * steps, leafsize=32, balanced_tree=False)
        distances[far] = tree.query(points[far] * steps)[0]
    return distances


def _get_coordinates(mask: np.ndarray) -> np.ndarray:
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))


def _compute_axis_gaps(target: np.ndarray, axis: int, margins: np.ndarray) -> np.ndarray:
    """Return the distance in voxels along ``axis`` to ``target``, clipped to ``_MAX_GAP`` and padded by ``margins``."""
    gaps = np.full(target.shape + 2 * margins, _MAX_GAP, np.uint8)
    inner = gaps[tuple(slice(margin, margin + size) for margin, size in zip(margins, target.shape, strict=True))]
    np.multiply(~target, np.uint8(_MAX_GAP), out=inner)
    for planes in (inner.swapaxes(0, axis), inner.swapaxes(0, axis)[::-1]):
        for index in range(1, len(planes)):
            np.minimum(planes[index], planes[index - 1] + 1, out=planes[index])
    return gaps
