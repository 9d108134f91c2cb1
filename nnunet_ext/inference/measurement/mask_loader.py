"""Reading a scan, and a mask from any program, for ``measure``."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.spatialimages import SpatialImage

from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.mask_alignment import ScanSpace
from nnunet_ext.imaging.mask_crops import MaskCrop
from nnunet_ext.imaging.palette import get_display_value
from nnunet_ext.imaging.reading import (
    convert_to_mask,
    get_image_stem,
    get_single_channel,
    read_mask,
    read_stored,
    read_stored_channels,
    split_channels,
)
from nnunet_ext.imaging.reading.nibabel_images import convert_from_nibabel
from nnunet_ext.imaging.reading.raster import find_spacing_file, get_raster_stem
from nnunet_ext.imaging.slice_stack import remove_shear
from nnunet_ext.imaging.slicer_segmentation import list_slicer_segments, read_slicer_segments
from nnunet_ext.inference.jobs.cases import Case, find_single_case
from nnunet_ext.inference.measurement.labeled_scan import LabeledScan
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import StrPath, expand_path

ImageSource = sitk.Image | SpatialImage | StrPath
LabelEntries = dict[str, int]


def load_labeled_scan(
    scan: ImageSource | Case, mask: ImageSource, labels: Labels | None, inferred: LabelEntries
) -> LabeledScan:
    """Align ``mask``, which may be cropped or in another axis order, with the first channel of ``scan``.

    Without ``labels``, the mask's values and segments that are not yet in ``inferred`` are added to it.
    """
    image, space, has_scale = _load_scan(scan)
    path = expand_path(mask) if isinstance(mask, str | os.PathLike) else None
    if path and not path.is_file():
        raise UserError(f"mask={path} is not a file. Check the path.")
    if path and (segments := _read_segments(path, space)) is not None:
        return LabeledScan.from_image(image, _merge_segments(segments, path, space.grid, labels, inferred), has_scale)

    name = path or "mask"
    if path:
        stored = read_mask(path) if get_raster_stem(path.name) else convert_to_mask(read_stored(FileEntry(path)), path)
    else:
        stored = convert_to_mask(get_single_channel(convert_channels(mask, "mask"), name), name)
    array = np.array(space.align_mask(sitk.GetArrayViewFromImage(stored), Grid.from_image(stored), name))
    flat = array.ravel()
    values = set(np.unique(flat[np.append(True, flat[1:] != flat[:-1])]).tolist()) - {0}  # at the start of each run
    if labels is None:
        renumbered = {value: _assign_value(_format_label(value), inferred, value) for value in sorted(values)}
        if any(old != new for old, new in renumbered.items()):
            table = np.zeros(max(values) + 1, np.uint16)
            table[list(renumbered)] = list(renumbered.values())
            array = table[array]
    elif unknown := values - {*labels.values, labels.ignore}:
        raise UserError(
            f"{name} has the values {format_truncated_list(sorted(unknown))}, and {labels.file} lists only "
            f"{format_truncated_list(labels.values)}. Give the labels of this mask (-djfile)."
        )
    return LabeledScan.from_image(image, array, has_scale)


def convert_channels(image: object, name: str, as_nibabel: bool = False) -> list[sitk.Image]:
    """Return the channels of a SimpleITK or nibabel image that was passed as the argument ``name``."""
    if isinstance(image, sitk.Image):
        return split_channels(image, name)
    if isinstance(image, SpatialImage):
        return convert_from_nibabel(image, name, as_nibabel)
    raise UserError(
        f"{name} has the type {type(image).__name__}. Expected a SimpleITK image, a nibabel image or a path."
    )


def _load_scan(scan: ImageSource | Case) -> tuple[sitk.Image, ScanSpace, bool]:
    """Return the first channel on perpendicular axes, its space, and whether its spacing is in millimeters."""
    if isinstance(scan, str | os.PathLike):
        path = expand_path(scan)
        is_image = path.is_file() and (get_image_stem(path.name) or get_raster_stem(path.name))
        scan = Case(path.name, path) if is_image else find_single_case(path)
    if not isinstance(scan, Case):
        stored, name, has_scale = convert_channels(scan, "scan")[0], "scan", True
    elif scan.problem:
        raise UserError(scan.problem)
    elif scan.series:
        from nnunet_ext.imaging.dicom import read_series  # pydicom is slow to import

        return read_series(scan.series), ScanSpace.from_stack(scan.series.create_stack()), True
    else:
        stored, name = read_stored_channels(entry := FileEntry(scan.source))[0], str(scan.source)
        has_scale = not get_raster_stem(entry.name) or find_spacing_file(entry) is not None
    image = remove_shear(stored, name)
    return image, ScanSpace.from_file(Grid.from_image(stored), Grid.from_image(image)), has_scale


def _read_segments(path: Path, space: ScanSpace) -> list[MaskCrop] | None:
    """Read a Slicer segmentation, a DICOM SEG or an RTSTRUCT. Return None for a label map."""
    entry = FileEntry(path)
    if not get_image_stem(path.name) and not get_raster_stem(path.name):
        from nnunet_ext.imaging.dicom.structures import read_structure_names, read_structures

        return read_structures(entry, space.grid, read_structure_names(entry), space.slice_origins)
    if not (segments := list_slicer_segments(entry)):
        return None
    # Slicer names the segments of an imported label map after its values, but numbers each further layer from 1.
    named = [s._replace(name=_format_label(int(s.name[len("Segment_") :]))) if s.is_unnamed else s for s in segments]
    return list(read_slicer_segments(entry, named, space))


def _merge_segments(
    segments: Sequence[MaskCrop], path: Path, grid: Grid, labels: Labels | None, inferred: LabelEntries
) -> np.ndarray:
    """Where segments overlap, the smaller one takes the voxel, as a tumor does in the label map of its organ."""
    sizes = dict.fromkeys((segment.name for segment in segments), 0)
    for segment in segments:
        sizes[segment.name] += int(np.count_nonzero(segment.mask))
    values = _match_segments(sizes, path, labels) if labels else {name: _assign_value(name, inferred) for name in sizes}
    array = np.zeros(grid.size[::-1], np.uint8 if max(values.values(), default=0) < 256 else np.uint16)
    for segment in sorted(segments, key=lambda segment: -sizes[segment.name]):
        array[segment.box][segment.mask] = values[segment.name]
    return array


def _match_segments(names: Iterable[str], path: Path, labels: Labels) -> LabelEntries:
    known = {_format_label(value): value for value in labels.values}
    known |= {name.casefold(): get_display_value(name, labels.structures) for name in labels.structures}
    if unknown := [name for name in names if name.casefold() not in known]:
        raise UserError(
            f"{path} has the segment {unknown[0]!r}, expected one of the labels in {labels.file}: "
            f"{format_truncated_list(labels.structures)}. Rename the segment, or give other labels (-djfile)."
        )
    return {name: known[name.casefold()] for name in names}


def _assign_value(name: str, inferred: LabelEntries, preferred: int = 1) -> int:
    """Return the value of ``name`` in ``inferred``. A new name gets ``preferred``, unless another mask's has that."""
    return inferred.setdefault(name, max(inferred.values()) + 1 if preferred in inferred.values() else preferred)


def _format_label(value: int) -> str:
    return f"label {value}"
