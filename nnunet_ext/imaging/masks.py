"""Selection and location of labels in an integer array."""

from collections.abc import Iterable

import numpy as np


def select_labels(mask: np.ndarray, labels: Iterable[int]) -> np.ndarray:
    """Return where ``mask`` has one of ``labels``. ``np.isin`` would allocate eight bytes per voxel."""
    selected = np.zeros(mask.shape, bool)
    for label in labels:
        selected |= mask == label
    return selected


def find_bounding_box(*masks: np.ndarray) -> tuple[slice, ...] | None:
    """Return the smallest box around the nonzero voxels of ``masks``, which have one shape. None if there are none."""
    box: tuple[slice, ...] = ()
    for axis in range(masks[0].ndim):
        indices = np.flatnonzero(np.any([_project_onto_axis(mask[box], axis) for mask in masks], axis=0))
        if not indices.size:
            return None
        box += (slice(int(indices[0]), int(indices[-1]) + 1),)
    return box


def _project_onto_axis(mask: np.ndarray, axis: int) -> np.ndarray:
    """Return, for each index along ``axis``, whether any voxel with that index is nonzero."""
    other_axes = [other for other in range(mask.ndim) if other != axis]
    for reduced_count, other in enumerate(other_axes):  # several times faster than one reduction over all of them
        mask = np.bitwise_or.reduce(mask, other - reduced_count)
    return mask != 0
