"""Reading of the named structures of a DICOM SEG or RTSTRUCT onto the grid of a scan."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.contour_interpolation import SliceAxis, find_skipped_gaps, interpolate_sections
from nnunet_ext.imaging.dicom.bit_unpacking import iter_one_bit_frames
from nnunet_ext.imaging.dicom.files import (
    get_frame_plane,
    get_frame_value,
    get_nested_items,
    iter_stored_frames,
    read_dataset,
    translate_parse_errors,
)
from nnunet_ext.imaging.geometry import GRID_TOLERANCE, Grid
from nnunet_ext.imaging.mask_crops import MaskCrop, align_to_lattice, shift_array
from nnunet_ext.imaging.polygons import fill_polygons
from nnunet_ext.utils.errors import UserError, format_truncated_list

# All other contour types are closed, including nonstandard ones such as INTERPOLATED_PLANAR.
_OPEN_CONTOUR_TYPES = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
_REFERENCE_SEQUENCES = {
    "SEG": ("PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"),
    "RTSTRUCT": ("ROIContourSequence", "ContourSequence", "ContourImageSequence"),
}
_MAX_INDEX = 100_000  # A coordinate with a larger voxel index is corrupt.

logger = logging.getLogger(__name__)


class _Section(NamedTuple):
    structure_number: int
    axis: int  # the grid's axis that is perpendicular to the section
    depth: float
    mask: np.ndarray  # has the shape of the grid's slices


def read_structure_names(entry: FileEntry) -> list[str]:
    """Return the names of the structures. In an RTSTRUCT, those without a contour are omitted: templates have many."""
    with translate_parse_errors(entry):
        dataset = read_dataset(entry, with_pixels=False)
        names = _get_names_by_number(dataset)
        if dataset.Modality != "SEG":
            contours = {
                int(item.ReferencedROINumber): item.get_item("ContourSequence") for item in dataset.ROIContourSequence
            }
            drawn = {number for number, unparsed in contours.items() if unparsed is not None and unparsed.value}
            names = {number: name for number, name in names.items() if number in drawn}
        return list(dict.fromkeys(names.values()))


def read_referenced_uids(entry: FileEntry) -> set[str]:
    """Return the instance UIDs that the frames or contours refer to. They distinguish the phases of one series."""
    with translate_parse_errors(entry):
        dataset = read_dataset(entry, with_pixels=False)
        items = get_nested_items([dataset], *_REFERENCE_SEQUENCES[dataset.Modality])
        return {str(item.ReferencedSOPInstanceUID) for item in items if item.get("ReferencedSOPInstanceUID")}


def read_structures(
    entry: FileEntry, grid: Grid, names: Collection[str], slice_origins: np.ndarray | None = None
) -> list[MaskCrop]:
    """Return one crop per slice of each structure in ``names``, clipped to ``grid``.

    ``slice_origins`` (slices, 3) are the world positions of the acquired slices, if ``grid`` was resampled from them.
    """
    origins = None if slice_origins is None else grid.to_indices(slice_origins)
    axes = [_create_slice_axis(grid, axis, origins if axis == 2 else None) for axis in range(3)]
    is_tilted = origins is not None and np.ptp(origins[:, :2], axis=0).max() > GRID_TOLERANCE
    structures: dict[tuple[int, int], dict[float, MaskCrop]] = defaultdict(dict)
    with translate_parse_errors(entry):
        dataset = read_dataset(entry)
        is_seg = dataset.Modality == "SEG"
        selected = {number: name for number, name in _get_names_by_number(dataset).items() if name in names}
        for number, axis, depth, mask in (
            _iter_seg_sections(dataset, selected, grid, is_tilted, entry)
            if is_seg
            else _iter_contour_sections(dataset, selected, grid, axes, origins, entry)
        ):
            sections, depth = structures[number, axis], axes[axis].round_depth(depth)
            if previous := sections.get(depth):
                mask[previous.box] |= previous.mask
            if mask.any():
                sections[depth] = MaskCrop.from_mask(selected[number], mask)

    crops, interpolated, clipped = [], [], []
    for (number, axis), sections in structures.items():
        if not sections:
            continue
        if gaps := find_skipped_gaps(sections, axes[axis], requires_all_isolated=is_seg):
            interpolated.append(repr(selected[number]))
        if min(sections) < -1 + GRID_TOLERANCE or max(sections) > grid.size[axis] - GRID_TOLERANCE:
            clipped.append(repr(selected[number]))
        for index, (name, box, mask) in interpolate_sections(sections, axes[axis], gaps).items():
            box = (*box[: 2 - axis], slice(index, index + 1), *box[2 - axis :])
            crops.append(MaskCrop(name, box, np.expand_dims(mask, 2 - axis)))
    if not crops and (structures or (selected and not is_seg)):
        raise UserError(
            f"{entry} marks no voxel of its scan. Check that the series is complete and that the two belong together."
        )
    if interpolated:
        logger.info("%s: interpolated the skipped slices of %s.", entry, format_truncated_list(interpolated))
    if clipped:
        logger.info("%s: clipped %s to the scan.", entry, format_truncated_list(clipped))
    return crops


def _create_slice_axis(grid: Grid, axis: int, origins: np.ndarray | None) -> SliceAxis:
    depths = np.arange(grid.size[axis]) if origins is None else np.sort(origins[:, axis].round(3))
    return SliceAxis(grid.size[axis], grid.spacing[axis], np.delete(grid.spacing, axis)[::-1], depths)


def _get_names_by_number(dataset: Dataset) -> dict[int, str]:
    if dataset.Modality == "SEG":
        names = {int(item.SegmentNumber): item.get("SegmentLabel") for item in dataset.SegmentSequence}
        names.pop(0, None)  # the background of a label map
    else:
        names = {int(item.ROINumber): item.get("ROIName") for item in dataset.StructureSetROISequence}
    return {number: str(name or f"unnamed {number}") for number, name in names.items()}


def _iter_seg_sections(
    dataset: Dataset, numbers: Collection[int], grid: Grid, is_tilted: bool, entry: FileEntry
) -> Iterator[_Section]:
    segmentation_type = dataset.SegmentationType
    iter_frames = iter_one_bit_frames if dataset.BitsAllocated == 1 else iter_stored_frames
    for frame, stored in enumerate(iter_frames(dataset, entry)):
        if segmentation_type == "LABELMAP":
            masks = {int(number): stored == number for number in np.unique(stored) if number in numbers}
        else:
            number = int(get_frame_value(dataset, frame, "SegmentIdentificationSequence", "ReferencedSegmentNumber"))
            masks = {number: stored > (dataset.MaximumFractionalValue / 2 if segmentation_type == "FRACTIONAL" else 0)}
        for number, mask in masks.items():
            if number in numbers and mask.any():
                yield _Section(number, *_align_frame(mask, get_frame_plane(dataset, frame), grid, is_tilted, entry))


def _align_frame(
    mask: np.ndarray, plane: np.ndarray | None, grid: Grid, is_tilted: bool, entry: FileEntry
) -> tuple[int, float, np.ndarray]:
    """Return a frame's axis, depth and mask on ``grid``. It may be cropped, flipped, or normal to any axis."""
    if plane is None:
        raise ValueError("The frame has no valid position, orientation or pixel spacing.")
    first, *neighbors = _convert_to_indices(np.array([plane[2], plane[2] + plane[0], plane[2] + plane[1]]), grid)
    axis = int(np.abs(np.cross(*(neighbors - first))).argmax())
    # A frame may be between the grid's slices. After a gantry tilt, its pixels are between the grid's pixels too.
    start = np.where(is_tilted | (np.arange(3) == axis), np.rint(first), first)
    steps = [plane[0], plane[1], grid.affine[:3, axis]]
    frame_grid = Grid.from_steps((*mask.shape[::-1], 1), steps, grid.affine[:3] @ [*start, 1])
    crop, offset = align_to_lattice(mask[None], frame_grid, grid, entry)
    shape = tuple(np.delete(grid.size, axis)[::-1])
    return axis, first[axis], shift_array(crop.squeeze(2 - axis), np.delete(offset, 2 - axis), shape)


def _iter_contour_sections(
    dataset: Dataset,
    numbers: Collection[int],
    grid: Grid,
    axes: list[SliceAxis],
    origins: np.ndarray | None,
    entry: FileEntry,
) -> Iterator[_Section]:
    for structure in dataset.ROIContourSequence:
        if (number := int(structure.ReferencedROINumber)) not in numbers:
            continue
        polygons: dict[tuple[int, float], dict[bytes, np.ndarray]] = defaultdict(dict)
        for contour in structure.get("ContourSequence") or []:
            if contour.ContourGeometricType in _OPEN_CONTOUR_TYPES:
                continue
            text: Any = contour.get_item("ContourData").value  # pydicom would create an object for every number.
            points = _convert_to_indices(np.array(text.rstrip(b" \0").split(b"\\"), float).reshape(-1, 3), grid)
            normal_axes = np.flatnonzero(np.ptp(points, axis=0) <= 2 * GRID_TOLERANCE)
            if not len(normal_axes):
                raise UserError(f"{entry} has contours oblique to its scan's slices. Pass the series it was drawn on.")
            axis = int(normal_axes[-1])
            depth = axes[axis].round_depth(points[:, axis].mean())
            if axis == 2 and origins is not None:  # The slice was shifted onto the grid by an integer offset.
                origin = origins[np.abs(origins[:, 2] - depth).argmin(), :2]
                points[:, :2] += np.rint(origin) - origin
            polygons[axis, depth][points.tobytes()] = np.delete(points, axis, axis=1)  # Duplicates would cancel out.
        for (axis, depth), unique in polygons.items():
            shape = tuple(np.delete(grid.size, axis)[::-1])
            yield _Section(number, axis, depth, fill_polygons(list(unique.values()), shape))


def _convert_to_indices(points: np.ndarray, grid: Grid) -> np.ndarray:
    indices = grid.to_indices(points)
    if not np.abs(indices).max() < _MAX_INDEX:
        raise ValueError(f"A voxel index exceeds {_MAX_INDEX}.")
    return indices
