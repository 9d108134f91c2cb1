"""The first stage of a batch: nnU-Net's crop and ``SpatialTransform``.

nnU-Net reads a window that is large enough for any rotation. Here the rotation and scale are sampled first, and only
the box that they need is read.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from torch import Tensor

from nnunet_ext.trainers.data.affine import encode_geometry, resample_boxes
from nnunet_ext.trainers.data.transfer import Arguments, LazyArray, encode_indices, stack_lazily
from nnunet_ext.upstream.dataloading import CaseWindow

PADDING_LABEL = -1  # nnU-Net's label outside the case
_COORDINATE_TOLERANCE = 0.01  # voxels; far above the rounding error of float32 coordinates


class Box(NamedTuple):
    """The voxels for one sample: ``start`` (z, y, x) in ``window``, ``shape``, and its affine ``matrix`` if any."""

    window: CaseWindow
    start: list[int]
    shape: list[int]
    matrix: np.ndarray | None


class Crop:
    """Produces patches about the centers of windows.

    Args:
        window_shape: (z, y, x). The first size is 1 in 2D.
        transform: Rotates and scales the last two or three axes. With None, the patch is the window.
        is_2d: Whether to drop the z axis from the results.
    """

    def __init__(self, window_shape: Sequence[int], transform: SpatialTransform | None, is_2d: bool) -> None:
        transformed_shape = [int(size) for size in transform.patch_size] if transform else []
        self._first_axis = 3 - len(transformed_shape)  # Slices along an earlier axis are transformed like channels.
        self._patch_shape = [*window_shape[: self._first_axis], *transformed_shape]
        self.output_shape = self._patch_shape[is_2d:]
        self._placeholder = torch.zeros(()).expand(1, *window_shape[self._first_axis :])
        self._transform = copy.deepcopy(transform)
        if self._transform:  # It also computes a sampling grid, which is not needed.
            self._transform.patch_size = [1] * len(transformed_shape)

    def sample_box(self, window: CaseWindow) -> Box:
        """Sample a rotation and a scale, and return the box of ``window`` that the patch then needs."""
        matrix = self._transform.get_parameters(image=self._placeholder)["affine"] if self._transform else None
        shape = list(self._patch_shape)
        start = [outer // 2 - inner // 2 for outer, inner in zip(window.shape, shape, strict=True)]
        if matrix is not None:
            radii = np.abs(matrix) @ [(size - 1) / 2 for size in shape[self._first_axis :]] + _COORDINATE_TOLERANCE
            for axis, (radius, (low, high)) in enumerate(
                zip(radii.tolist(), _get_case_bounds(window)[self._first_axis :], strict=True), self._first_axis
            ):
                center = (window.shape[axis] - 1) / 2
                # One voxel of padding stands for everything farther outside. Interpolation needs two voxels.
                start[axis] = max(math.floor(center - radius), low - 1)
                shape[axis] = max(2, min(math.ceil(center + radius), high) + 1 - start[axis])
        return Box(window, start, shape, matrix)

    def collate_parameters(self, boxes: Sequence[Box]) -> Arguments:
        """Return the arguments of ``apply``. Their lazy arrays read the cases."""
        direct = {index: box for index, box in enumerate(boxes) if box.matrix is None}
        resampled = {index: box for index, box in enumerate(boxes) if box.matrix is not None}
        shape, axes = _get_common_shape(list(resampled.values())), slice(self._first_axis, None)
        geometries = [
            encode_geometry(matrix, window.shape[axes], start[axes], shape[axes])
            for window, start, _, matrix in boxes
            if matrix is not None
        ]
        sizes = len(boxes), boxes[0].window.image.shape[0], len(boxes[0].window.label_maps)
        return sizes, stack_lazily(geometries) if geometries else None, *_read_lazily(direct), *_read_lazily(resampled)

    def apply(self, sizes: tuple[int, int, int], geometry: Tensor | None, *groups: Any) -> tuple[Tensor, Tensor]:
        """Return the image (batch, channel, *patch) in float32, and the labels (batch, map, *patch) in int16.

        Args:
            sizes: The numbers of samples, channels and label maps.
            geometry: That of the samples to resample, or None if there are none.
            groups: The batch indices, images and labels of the samples to copy, and then of those to resample.
        """
        batch_size, channel_count, map_count = sizes
        results = [] if groups[0] is None else [groups[:3]]
        if geometry is not None:
            image, labels = (boxes.flatten(1, 1 + self._first_axis) for boxes in groups[4:])
            results.append((groups[3], *resample_boxes(image, labels, geometry, self._patch_shape[self._first_axis :])))
        image = results[0][1].new_empty(batch_size, channel_count, *self.output_shape)
        labels = image.new_empty(batch_size, map_count, *self.output_shape, dtype=torch.int16)
        for indices, group_image, group_labels in results:
            image[indices] = group_image.view(-1, *image.shape[1:])
            labels[indices] = group_labels.view(-1, *labels.shape[1:]).short()
        return image, labels


def _get_case_bounds(window: CaseWindow) -> list[tuple[int, int]]:
    """Return, for each axis, the half-open range of window indices that are inside both the window and the case."""
    axes = zip(window.start, window.shape, window.image.shape[1:], strict=True)
    return [(max(0, -start), min(size, case_size - start)) for start, size, case_size in axes]


def _get_common_shape(boxes: Sequence[Box]) -> list[int]:
    return [max(sizes) for sizes in zip(*(box.shape for box in boxes), strict=True)]


def _read_lazily(boxes: dict[int, Box]) -> Arguments:
    """Return the batch indices of ``boxes``, and their images and labels, padded at the end to a common shape."""
    if not boxes:
        return None, None, None
    group = list(boxes.values())
    shape, window = _get_common_shape(group), group[0].window
    label_dtypes = {label_map.dtype for box in group for label_map in box.window.label_maps}
    label_dtype = np.dtype(np.int8 if label_dtypes == {np.dtype(np.int8)} else np.int16)

    def read_images(out: np.ndarray) -> None:
        for box, image in zip(group, out, strict=True):
            _read_box(box.window.image, box, image, 0)

    def read_labels(out: np.ndarray) -> None:
        for box, label_maps in zip(group, out, strict=True):
            for source, label_map in zip(box.window.label_maps, label_maps, strict=True):
                _read_box(source, box, label_map[None], PADDING_LABEL)

    return (
        encode_indices(list(boxes)),
        LazyArray((len(group), window.image.shape[0], *shape), np.dtype(np.float32), read_images),
        LazyArray((len(group), len(window.label_maps), *shape), label_dtype, read_labels),
    )


def _read_box(source: Any, box: Box, out: np.ndarray, padding_value: int) -> None:
    """Read ``box`` of the case array ``source`` into the start of ``out`` (channel, z, y, x), and pad the rest."""
    source_slices = []
    for axis, (low, high) in enumerate(_get_case_bounds(box.window)):
        start = box.start[axis]
        first = max(low - start, 0)
        last = max(first, min(high - start, box.shape[axis]))
        leading_axes = (slice(None),) * (axis + 1)
        out[*leading_axes, :first] = out[*leading_axes, last:] = padding_value
        out = out[*leading_axes, first:last]
        source_slices.append(slice(box.window.start[axis] + start + first, box.window.start[axis] + start + last))
    if out.size:
        out[...] = source[..., *source_slices]
