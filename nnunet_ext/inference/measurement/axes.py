"""The long and short axis of a lesion in the axial plane, as RECIST 1.1 defines them.

A lesion's outline passes through the midpoints of the pixel edges between it and its surroundings (marching squares).
"""

from collections.abc import Iterator
from typing import NamedTuple

import cc3d
import numpy as np

from nnunet_ext.imaging.lesions import label_components

# The longest diameter is within 0.5 degrees of one of these, so the one found is at most 0.004% too short.
_ANGLES = np.radians(np.arange(180))
_DIRECTIONS = np.stack([np.sin(_ANGLES), np.cos(_ANGLES)])
_MAX_CHORD_COUNT = 256


class LesionAxes(NamedTuple):
    """Lengths are in the unit of the spacing. Each pair of ends has two rows of continuous (y, x) indices."""

    slice_index: int
    long_length: float
    short_length: float
    long_ends: np.ndarray
    short_ends: np.ndarray


def measure_axes(lesion: np.ndarray, spacing: np.ndarray, corner: np.ndarray) -> LesionAxes:
    """Find the longest diameter on any slice, and the longest chord perpendicular to it on that slice.

    Parts of the lesion that are not connected within a slice are measured separately. Of equal diameters, that of the
    larger cross-section is taken.

    Args:
        lesion: A boolean array (z, y, x) whose slices along z are axial. It is not empty.
        spacing: The pixel spacing (y, x).
        corner: The index (z, y, x) of the first voxel of ``lesion`` in the image to which the result refers.
    """
    extents = np.stack([lesion.any(axis=2).sum(axis=1), lesion.any(axis=1).sum(axis=1)], axis=1)
    upper_bounds = np.linalg.norm(extents * spacing, axis=1)
    best_key = (0.0, 0)
    for index in np.argsort(-upper_bounds, kind="stable"):
        if upper_bounds[index] < best_key[0]:
            break
        for section, offset in _iter_sections(lesion[index], spacing, best_key[0]):
            ends = _find_longest_diameter(section, spacing)
            key = (round(_compute_length(ends), 6), int(np.count_nonzero(section)))
            if key > best_key:
                best_key, best_section, long_ends, origin = key, section, ends, np.add(corner, (index, *offset))
    short_ends = _find_perpendicular_chord(best_section, spacing, long_ends)
    lengths = _compute_length(long_ends), _compute_length(short_ends)
    return LesionAxes(int(origin[0]), *lengths, long_ends / spacing + origin[1:], short_ends / spacing + origin[1:])


def _iter_sections(
    plane: np.ndarray, spacing: np.ndarray, min_length: float
) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """Yield, with their offsets, the connected components of ``plane`` that may have the longest diameter."""
    components = label_components(plane)
    if components.max() == 1:
        yield plane, (0, 0)
        return
    boxes = cc3d.statistics(components, no_slice_conversion=True)["bounding_boxes"][1:].astype(int)
    starts, stops = boxes[:, 0::2], boxes[:, 1::2] + 1
    sides = (stops - starts) * spacing
    for index in np.flatnonzero(np.linalg.norm(sides, axis=1) >= max(min_length, sides.max())):
        yield components[tuple(map(slice, starts[index], stops[index]))] == index + 1, tuple(starts[index])


def _find_longest_diameter(section: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return its two ends (y, x), scaled by ``spacing``. Only the ends of rows and columns are on the convex hull."""
    points = np.concatenate([_find_row_ends(section), _find_row_ends(section.T)[:, ::-1]]) * spacing
    projections = points @ _DIRECTIONS
    widest = projections[:, np.ptp(projections, axis=0).round(9).argmax()]
    return points[[widest.argmin(), widest.argmax()]]


def _find_row_ends(section: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(section.any(axis=1))
    first, last = section[rows].argmax(axis=1) - 0.5, section.shape[1] - 0.5 - section[rows, ::-1].argmax(axis=1)
    return np.column_stack([np.concatenate([rows, rows]), np.concatenate([first, last])])


def _find_perpendicular_chord(section: np.ndarray, spacing: np.ndarray, long_ends: np.ndarray) -> np.ndarray:
    """Return the two points of the outline that are farthest apart on a line perpendicular to ``long_ends``."""
    from skimage.measure import find_contours  # slow to import, and not needed for a mask without lesions

    y, x = (long_ends[1] - long_ends[0]) / _compute_length(long_ends)
    rotation = np.array([[y, x], [x, -y]])
    outer_contour = find_contours(np.pad(section, 1), 0.5, fully_connected="high")[0] - 1
    along, across = rotation @ (outer_contour * spacing).T
    # A chord's length is piecewise linear in its position, so its maximum is at a vertex.
    positions = np.unique(along)
    positions = positions[:: -(-len(positions) // _MAX_CHORD_COUNT), None]
    with np.errstate(divide="ignore", invalid="ignore"):
        fractions = (positions - along[:-1]) / np.diff(along)
        crossings = np.where(np.abs(fractions - 0.5) <= 0.5 + 1e-9, across[:-1] + fractions * np.diff(across), np.nan)
    low, high = np.fmin.reduce(crossings, axis=1), np.fmax.reduce(crossings, axis=1)
    longest = np.nanargmax(high - low)
    return np.array([[positions[longest, 0], end[longest]] for end in (low, high)]) @ rotation


def _compute_length(ends: np.ndarray) -> float:
    return float(np.hypot(*(ends[1] - ends[0])))
