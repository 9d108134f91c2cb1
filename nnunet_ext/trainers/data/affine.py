"""nnU-Net's rotation and scaling of images and label maps, for a batch on any device.

nnU-Net interpolates one indicator map for each label. Here the corners of each output voxel's cell vote instead, so the
cost does not depend on the number of labels. Coordinates are computed with nnU-Net's float32 operations, in its order,
so that ties between labels are resolved as they are there.

Coordinates are in the window that nnU-Net would crop, with the last axis first. Integer arithmetic replaces masked
operations in a few places, because torch does not vectorize those on a CPU.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_CPU_CHUNK_VOXELS, _GPU_CHUNK_VOXELS = 2**17, 2**21  # to stay in the cache, and to bound the temporary memory
_SCORE_SCALE = 1000  # nnU-Net scales the indicators by this, and then rounds their interpolation to float16.


def encode_geometry(
    matrix: np.ndarray, window_shape: Sequence[int], box_start: Sequence[int], box_shape: Sequence[int]
) -> np.ndarray:
    """Return one sample's ``geometry`` for ``resample_boxes``.

    Args:
        matrix: Maps an offset from the center of the patch to an offset from the center of the window.
        window_shape: The shape of nnU-Net's window.
        box_start: The index in the window of the first voxel of the box that was read.
        box_shape: The shape of that box.
    """
    rows = [
        [*row, window_size / 2, start, start + size - 1, start + size - 2]
        for row, window_size, start, size in zip(matrix.tolist(), window_shape, box_start, box_shape, strict=True)
    ]
    return np.array(rows[::-1], np.float32)


def resample_boxes(
    image: Tensor, labels: Tensor, geometry: Tensor, patch_shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Interpolate the image linearly, and assign each voxel the label whose interpolated indicator is largest.

    Args:
        image: (sample, channel, *box), contiguous. Its border voxels extend outside the box.
        labels: (sample, map, *box), likewise.
        geometry: The stacked results of ``encode_geometry``.
        patch_shape: The spatial shape of the results.

    Returns:
        The image (sample, channel, voxel) and the labels (sample, map, voxel) of the flattened patch.
    """
    singletons = [1] * len(patch_shape)
    *columns, half_window, first_index, last_index, last_cell = geometry.permute(2, 1, 0)[..., None, None]
    columns = [column.view(*column.shape[:2], *singletons) for column in columns]
    offsets = [
        torch.linspace((1 - size) / 2, (size - 1) / 2, size, device=image.device).view(-1, *singletons[axis + 1 :])
        for axis, size in enumerate(patch_shape)
    ]
    strides = [math.prod(image.shape[3 + axis :]) for axis in range(len(patch_shape))]
    image, labels = image.flatten(2), labels.flatten(2)
    # Selecting the few voxels between labels saves most of the vote on a CPU, but a GPU would have to synchronize.
    is_boundary = _find_boundary_cells(labels, strides) if image.is_cpu else None
    chunk_voxels = _GPU_CHUNK_VOXELS if is_boundary is None else _CPU_CHUNK_VOXELS
    chunk_length = max(1, chunk_voxels // math.prod([*labels.shape[:2], *patch_shape[1:]]))

    image_chunks, label_chunks = [], []
    for first_offsets in offsets[0].split(chunk_length):
        points = columns[0] * first_offsets  # A matrix product might use TF32.
        for column, axis_offsets in zip(columns[1:], offsets[1:], strict=True):
            points = torch.broadcast_tensors(points, axis_offsets)[0].contiguous().addcmul_(column, axis_offsets)
        points = points.flatten(2)[:, :, None]  # (axis, sample, 1, voxel)
        points.div_(half_window).add_(1).mul_(half_window).sub_(0.5).clamp_min_(first_index).clamp_max_(last_index)
        floors = points.floor().clamp_max_(last_cell)
        cells = _flatten_indices(floors - first_index, strides)

        values = _gather_corners(image, strides, cells)
        for fractions in reversed((points - floors).unbind()):
            values = torch.lerp(values[0], values[1], fractions)
        image_chunks.append(values)
        if is_boundary is None:
            label_chunks.append(_select_majority_labels(labels, strides, cells, points, floors))
            continue
        cells = cells.expand(*labels.shape[:2], -1)
        chunk, selected = labels.gather(2, cells), is_boundary.gather(2, cells).nonzero(as_tuple=True)
        samples, maps, voxels = selected
        flat_cells = cells[selected] + (samples * labels.shape[1] + maps) * labels.shape[2]
        points, floors = (tensor[:, samples, 0, voxels] for tensor in (points, floors))
        chunk[selected] = _select_majority_labels(labels.view(-1), strides, flat_cells, points, floors)
        label_chunks.append(chunk)
    return torch.cat(image_chunks, 2), torch.cat(label_chunks, 2)


def _flatten_indices(indices: Tensor, strides: Sequence[int]) -> Tensor:
    """Return the flat index in a box of ``indices`` (axis, ...), whose first row belongs to the last of ``strides``."""
    flat, *others = indices.int()
    for axis_indices, stride in zip(others, strides[-2::-1], strict=True):
        flat.add_(axis_indices, alpha=stride)
    return flat.long()


def _gather_corners(maps: Tensor, strides: Sequence[int], cells: Tensor) -> Tensor:
    """Return the values of flattened ``maps`` (..., voxel) at the corners of ``cells``: (2, ..., 2, ..., cell)."""
    shape = [2] * len(strides) + list(maps.shape[:-1])
    corners = maps.as_strided([*shape, maps.shape[-1] - sum(strides)], [*strides, *maps.stride()])
    return corners.gather(-1, cells.expand(*shape, -1))


def _find_boundary_cells(labels: Tensor, strides: Sequence[int]) -> Tensor:
    """Return a tensor that is nonzero at the first corner of each cell whose corners have different ``labels``."""
    differences = torch.zeros_like(labels)
    for stride in strides:
        lower, upper = (..., slice(-stride)), (..., slice(stride, None))
        differences[lower].bitwise_or_((labels[lower] ^ labels[upper]).bitwise_or_(differences[upper]))
    return differences


def _select_majority_labels(
    labels: Tensor, strides: Sequence[int], cells: Tensor, points: Tensor, floors: Tensor
) -> Tensor:
    """Return the label at each of ``points`` (axis, ..., cell), whose cells begin at the coordinates ``floors``.

    Among tied labels the nearest neighbor's wins, and otherwise the lowest.
    """
    corner_labels = _gather_corners(labels, strides, cells).flatten(0, len(strides) - 1)
    weights, *other_weights = torch.stack([floors + 1 - points, points - floors], 1)
    for axis_weights in other_weights:
        weights = (axis_weights[:, None] * weights).flatten(0, 1)
    scores = weights.new_zeros(corner_labels.shape)
    for label, weight in zip(corner_labels, weights.mul_(_SCORE_SCALE), strict=True):
        scores.addcmul_((corner_labels == label).view(torch.int8), weight)
    ranks = scores.half().view(torch.int16)  # Positive floats are ordered as their bit patterns are.
    is_tied, max_label = (ranks == ranks.amax(0)).view(torch.int8), torch.iinfo(labels.dtype).max
    lowest = (corner_labels - max_label).mul_(is_tied).add_(max_label).amin(0)
    nearest_indices = cells + _flatten_indices(points.round().sub_(floors), strides)
    nearest = labels.gather(-1, nearest_indices.expand_as(lowest))
    return torch.where((is_tied & (corner_labels == nearest).view(torch.int8)).amax(0).bool(), nearest, lowest)
