"""Reading of a scan from DICOM files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, pixels

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.dicom.discovery import find_series
from nnunet_ext.imaging.dicom.files import get_frame_value, iter_stored_frames, read_dataset, translate_parse_errors
from nnunet_ext.imaging.dicom.series import Series
from nnunet_ext.imaging.input_validation import make_corrupt_file_error, translate_memory_errors, zero_nonfinite
from nnunet_ext.utils.errors import UserError, format_truncated_list


def only_series(source: Path | Iterable[FileEntry]) -> Series:
    """Find the single DICOM series in ``source``. Only headers are read.

    Args:
        source: A directory, zip archive or multi-frame file, or the files to search. Scouts, screenshots, reports and
            annotations are skipped.

    Returns:
        The series, for ``read_series`` and ``write_seg``.

    Raises:
        UserError: ``source`` does not exist, or contains no scan or several.
    """
    series = find_series(source)
    name = source if isinstance(source, Path) else "The directory"
    if not series:
        raise UserError(f"{name} contains no readable scan. Pass a NIfTI, NRRD or MHA file, or a DICOM series.")
    if len(series) > 1:
        listing = format_truncated_list(series)
        raise UserError(f"{name} contains {len(series)} DICOM series, expected 1: {listing}. Pass just one of them.")
    return series[0]


def read_series(series: Series) -> sitk.Image:
    """Read a DICOM series onto a regular grid. A gantry tilt, uneven spacing and missing slices are resampled.

    Args:
        series: A series from ``only_series``.

    Returns:
        A 3D image with the rescale slope and intercept applied: int16 or uint8 if its values fit, and else float32.

    Raises:
        UserError: A file is corrupt or cannot be decoded, the slices form no single volume, or it is too large.
    """
    stack, volume = series.create_stack(), np.empty(0)
    with translate_memory_errors(series):
        for index, plane in _iter_planes(series):
            if not volume.size:  # Allocate only after a decoded frame has confirmed the size in the header.
                volume = np.zeros((len(series.slices), *stack.size[::-1]), plane.dtype)
            volume = volume.astype(np.result_type(volume, plane), copy=False)
            volume[index] = plane
        volume = stack.to_grid(volume)
        return stack.grid.create_image(volume)


def _iter_planes(series: Series) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and values of each slice, in the order of the files."""
    indices_by_file: dict[FileEntry, dict[int, int]] = defaultdict(dict)
    for index, dicom_slice in enumerate(series.slices):
        indices_by_file[dicom_slice.entry][dicom_slice.frame] = index
    for entry, indices in indices_by_file.items():
        with translate_parse_errors(entry):
            dataset = read_dataset(entry)
            for frame, stored in enumerate(iter_stored_frames(dataset, entry)):
                if frame in indices:
                    yield indices.pop(frame), _rescale_frame(zero_nonfinite(stored), dataset, frame, entry)
        if indices:
            raise make_corrupt_file_error(entry)


def _rescale_frame(stored: np.ndarray, dataset: Dataset, frame: int, entry: FileEntry) -> np.ndarray:
    if "ModalityLUTSequence" in dataset:
        return pixels.apply_modality_lut(stored, dataset).astype(np.float32)
    slope = float(get_frame_value(dataset, frame, "PixelValueTransformationSequence", "RescaleSlope") or 1)
    intercept = float(get_frame_value(dataset, frame, "PixelValueTransformationSequence", "RescaleIntercept") or 0)
    if stored.dtype == np.uint8 and (slope, intercept) == (1, 0):
        return stored
    low, high = limits = np.array([stored.min(), stored.max()], float) * slope + intercept
    if not np.abs(limits).max() < np.finfo(np.float32).max:
        raise UserError(f"{entry} has a rescale slope or intercept that makes its values infinite. Export it again.")
    if stored.dtype.kind != "f" and slope == 1 and intercept.is_integer() and low >= -(2**15) and high < 2**15:
        return stored.astype(np.int16) + np.array(int(intercept)).astype(np.int16)  # Any overflows cancel.
    return (stored.astype(np.float64) * slope + intercept).astype(np.float32)
