"""Rasterization of polygons."""

from collections.abc import Sequence

import numpy as np

MAX_CROSSINGS = 10_000_000
_SNAP_TOLERANCE = 0.01  # pixels; contours traced through pixel centers are stored with few decimals


def fill_polygons(polygons: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels whose centers are on a polygon or inside an odd number of them, so inner polygons are holes.

    A polygon is an array of (column, row) vertices, closed from the last to the first.
    """
    height, width = shape
    starts = _round_near_integers(np.concatenate(polygons))
    ends = _round_near_integers(np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons]))
    (x0, y0), (x1, y1) = starts.T, ends.T

    # Each edge crosses the rows from its lower end up to, but not including, its upper end.
    first_rows, stop_rows = np.clip(np.ceil(np.sort([y0, y1], axis=0)), 0, height).astype(int)
    crossing_counts = stop_rows - first_rows
    if crossing_counts.sum() > MAX_CROSSINGS:
        raise ValueError(f"The polygons cross pixel rows more than {MAX_CROSSINGS:,} times.")
    edges = np.repeat(np.arange(len(crossing_counts)), crossing_counts)
    rows = np.arange(len(edges)) + (stop_rows - np.cumsum(crossing_counts))[edges]
    columns = _round_near_integers(x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges])
    toggles = np.zeros((height, width + 1), np.uint8)
    np.add.at(toggles, (rows, np.clip(np.ceil(columns), 0, width).astype(int)), 1)
    filled = (np.cumsum(toggles[:, :-1], axis=1, dtype=np.uint8) & 1).view(bool)

    points = np.concatenate([starts, np.column_stack([columns, rows])])
    centers = points[((points % 1 == 0) & (points >= 0) & (points < (width, height))).all(axis=1)].astype(int)
    filled[centers[:, 1], centers[:, 0]] = True
    for edge in np.flatnonzero((y0 == y1) & (y0 % 1 == 0) & (y0 >= 0) & (y0 < height)):
        left, right = sorted((x0[edge], x1[edge]))
        filled[int(y0[edge]), max(0, int(np.ceil(left))) : max(0, int(np.floor(right)) + 1)] = True
    return filled


def _round_near_integers(values: np.ndarray) -> np.ndarray:
    nearest = np.rint(values)
    return np.where(np.abs(values - nearest) < _SNAP_TOLERANCE, nearest, values)
