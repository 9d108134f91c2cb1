"""Lesion-wise detection. As in the LiTS challenge, a lesion is found if its IoU with a predicted one exceeds 0.5."""

import math
from collections.abc import Sequence

import numpy as np

from nnunet_ext.imaging.lesions import label_components

SIZE_CLASSES = ("small", "medium", "large")
SIZE_LIMITS_MM = (10, 20)
_COUNT_TYPES = ("reference", "found", "predicted", "correct")
LESION_COUNTS = tuple(f"lesions_{count_type}_{size}" for size in SIZE_CLASSES for count_type in _COUNT_TYPES)


def count_lesions(reference: np.ndarray, prediction: np.ndarray, spacing: Sequence[float]) -> dict[str, int]:
    """Count by size class: the reference lesions and those found, the predicted lesions and the correct ones."""
    either = reference | prediction
    # A component cannot change along a row while neither mask does, so the start of each run represents all of it.
    starts, ends = either.copy(), either.copy()
    changes = (reference[..., 1:] != reference[..., :-1]) | (prediction[..., 1:] != prediction[..., :-1])
    starts[..., 1:] &= changes
    ends[..., :-1] &= changes
    first = np.flatnonzero(starts)
    lengths = np.flatnonzero(ends) - first + 1
    true_ids, predicted_ids = (label_components(m).ravel()[first].astype(np.int64) for m in (reference, prediction))

    true_sizes, predicted_sizes = np.bincount(true_ids, lengths, 1), np.bincount(predicted_ids, lengths, 1)
    pairs, pair_indices = np.unique(true_ids * len(predicted_sizes) + predicted_ids, return_inverse=True)
    intersections = np.bincount(pair_indices, lengths)
    true_ids, predicted_ids = np.divmod(pairs, len(predicted_sizes))
    sums = true_sizes[true_ids] + predicted_sizes[predicted_ids]
    matched = (true_ids > 0) & (predicted_ids > 0) & (3 * intersections > sums)

    groups = true_sizes[1:], true_sizes[true_ids[matched]], predicted_sizes[1:], predicted_sizes[predicted_ids[matched]]
    return {
        f"lesions_{count_type}_{size}": int(np.count_nonzero(_classify_sizes(voxel_counts, spacing) == index))
        for count_type, voxel_counts in zip(_COUNT_TYPES, groups, strict=True)
        for index, size in enumerate(SIZE_CLASSES)
    }


def _classify_sizes(voxel_counts: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    """Return the index of each size class, by the diameter of a sphere (in 2D, a disk) of equal size."""
    size = voxel_counts * math.prod(spacing)
    diameter = np.cbrt(6 * size / np.pi) if len(spacing) == 3 else np.sqrt(4 * size / np.pi)
    return np.digitize(diameter, SIZE_LIMITS_MM)
