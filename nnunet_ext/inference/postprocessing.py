"""Post-processing by connected components. Masks are (slice, row, column) arrays, modified in place."""

from collections.abc import Sequence
from typing import Literal

import cc3d
import numpy as np

from nnunet_ext.imaging.masks import find_bounding_box, select_labels

MAX_HOLE_PIXELS = 50_000


def keep_largest_component(mask: np.ndarray, labels: Sequence[int], connectivity: Literal[6, 26]) -> None:
    """Of the union of ``labels``, keep the largest component, or all that tie for it as nnU-Net does.

    ``connectivity`` is 6 for voxels that share a face, or 26 for those that share a corner.
    """
    selected = select_labels(mask, labels)
    if box := find_bounding_box(selected):
        components = cc3d.connected_components(selected[box].view(np.uint8), connectivity=connectivity)
        sizes = cc3d.statistics(components, no_slice_conversion=True)["voxel_counts"]
        is_removed = sizes < sizes[1:].max()
        is_removed[0] = False
        mask[box][is_removed[components]] = 0


def fill_holes(mask: np.ndarray) -> None:
    """In each slice, fill a hole of up to ``MAX_HOLE_PIXELS`` with its most frequent neighboring label."""
    from scipy import ndimage

    for plane in mask:
        if not (box := find_bounding_box(plane)):
            continue
        cropped = plane[box]
        holes = ndimage.label(np.pad(cropped == 0, 1, constant_values=True))[0][1:-1, 1:-1]
        for hole_id, extent in enumerate(ndimage.find_objects(holes)[1:], 2):  # ID 1 is the exterior.
            neighborhood = tuple(slice(side.start - 1, side.stop + 1) for side in extent)
            hole = holes[neighborhood] == hole_id
            if hole.sum() <= MAX_HOLE_PIXELS:
                border = cropped[neighborhood][ndimage.binary_dilation(hole) & ~hole]
                cropped[neighborhood][hole] = np.bincount(border).argmax()
