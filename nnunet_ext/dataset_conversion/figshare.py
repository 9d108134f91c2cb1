"""The brain tumor slices that Cheng et al. (2015) published on Figshare, as a 2D dataset."""

import hashlib
import io
import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import h5py
import numpy as np
import SimpleITK as sitk

from nnunet_ext.dataset_conversion.downloads import build_file_index, list_files, make_not_found_error, report_missing
from nnunet_ext.dataset_conversion.writer import CaseData, DatasetMetadata, SourceCase, write_dataset
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import create_image_like
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, expand_paths

FigshareLabels = Literal["types", "tumour"]
SLICES = range(1, 3065)
TUMOR_TYPES = {"meningioma": 1, "glioma": 2, "pituitary": 3}
PIXEL_SPACING_MM = 0.49
MAX_MAT_BYTES = 64 * 2**20
MAX_ARRAY_SIZE = 2048**2


def convert_figshare(
    sources: StrPath | Sequence[StrPath],
    number: int = 120,
    labels: FigshareLabels = "types",
    published_folds: bool = False,
    threads: int | None = None,
) -> Path:
    """Convert the Figshare brain tumor download to ``Dataset<number>_Figshare`` in ``nnUNet_raw``.

    Args:
        sources: The directories, zip archives or ``.mat`` files of doi:10.6084/m9.figshare.1512427.
        number: The ID of the new dataset, from 1 to 999.
        labels: ``"types"`` for meningioma, glioma and pituitary tumor, or ``"tumour"`` for one class.
        published_folds: Use the folds in ``cvind.mat``, which separate some probable visits of one patient.
        threads: The number of cases converted concurrently. Default: one per CPU core, up to 4.

    Returns:
        The directory of the new dataset.

    Raises:
        UserError: ``number`` is in use, no slice is found, or a file is invalid. Nothing is written in that case.
    """
    if labels not in ("types", "tumour"):
        raise UserError(f"labels is {labels!r}, expected types or tumour.")
    sources = expand_paths(sources)
    entries = list_files(sources)
    files = build_file_index(entries, _parse_slice_number)
    if not files:
        if any(entry.name.lower().endswith((".jpg", ".jpeg", ".png")) for entry in entries):
            raise UserError(
                f"{', '.join(map(str, sources))}: found JPEG or PNG files but no .mat files. Kaggle's JPEG copy has no "
                "tumor masks. Download the original, doi:10.6084/m9.figshare.1512427."
            )
        raise make_not_found_error(sources, entries, "files named 1.mat to 3064.mat")
    folds = _read_published_folds(entries, max(files)) if published_folds else {}
    report_missing("slices", SLICES, files)
    cases = [
        SourceCase(f"figshare_{index}", partial(_load_case, entry, labels), folds.get(index))
        for index, entry in sorted(files.items())
    ]
    label_values = TUMOR_TYPES if labels == "types" else {"tumour": 1}
    metadata = DatasetMetadata(number, "Figshare", "figshare", ["T1ce"], label_values, dimension=2)
    return write_dataset(metadata, cases, sources, threads)


def _parse_slice_number(entry: FileEntry) -> int | None:
    match = re.fullmatch(r"(\d+)\.mat", entry.name.lower())
    return int(match[1]) if match else None


def _read_published_folds(entries: Sequence[FileEntry], last_slice: int) -> dict[int, int]:
    entry = build_file_index(entries, lambda entry: entry.name.lower() == "cvind.mat" or None).get(True)
    if entry is None:
        raise UserError("The published folds are in cvind.mat, which no source contains. Pass it as another source.")
    folds = _read_arrays(entry, "cvind")[0].ravel()
    if len(folds) < last_slice or not np.isin(folds, range(1, 6)).all():
        raise UserError(f"{entry} does not assign a fold from 1 to 5 to slices 1 to {last_slice}. Download it again.")
    return {number: int(fold) - 1 for number, fold in enumerate(folds, 1)}


def _load_case(entry: FileEntry, labels: FigshareLabels) -> CaseData:
    names = (f"cjdata/{name}" for name in ("image", "tumorMask", "label", "PID"))
    pixels, tumor, tumor_type, patient_id = _read_arrays(entry, *names)
    if pixels.ndim != 2 or pixels.shape != tumor.shape or not np.isfinite(pixels).all():
        raise UserError(f"{entry} does not contain one slice of numbers with a mask of its size. Download it again.")
    if tumor_type.size != 1 or tumor_type.item() not in TUMOR_TYPES.values():
        raise UserError(f"{entry} has the tumor type {tumor_type.ravel()[:3]}, expected 1, 2 or 3. Download it again.")
    image = sitk.GetImageFromArray(pixels if pixels.dtype == np.int16 else pixels.astype(np.float32))
    # The few slices of 256 x 256 pixels have the same field of view, at half the resolution.
    image.SetSpacing([PIXEL_SPACING_MM * (2 if pixels.shape == (256, 256) else 1)] * 2)
    mask = (tumor > 0) * np.uint8(tumor_type.item() if labels == "types" else 1)
    # IDs that differ only in a final letter may be visits of one patient.
    patient = re.sub(rb"(?<=\d)[A-Z]$", b"", patient_id.astype(np.uint8).tobytes().strip().upper())
    return CaseData(
        [image], create_image_like(mask, image), hashlib.sha256(patient).hexdigest()[:12], tumor_type.item()
    )


def _read_arrays(entry: FileEntry, *names: str) -> list[np.ndarray]:
    """Read arrays from a MATLAB v7.3 file, with MATLAB's order of rows and columns."""
    buffer = io.BytesIO(entry.read_bytes(MAX_MAT_BYTES))
    try:
        with h5py.File(buffer) as file:
            datasets = [file[name] for name in names]
            for dataset in datasets:
                if (size := max(dataset.size, math.prod(dataset.chunks or ()))) > MAX_ARRAY_SIZE:
                    raise UserError(f"{entry} declares {size:,} values, more than the limit of {MAX_ARRAY_SIZE:,}.")
                if dataset.dtype.kind not in "biuf" or not dataset.size or dataset.external or dataset.is_virtual:
                    raise TypeError
            return [np.ascontiguousarray(np.asarray(dataset).T) for dataset in datasets]
    except (OSError, KeyError, ValueError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise UserError(
            f"{entry} is truncated, or is not a MATLAB v7.3 file with {', '.join(names)}. Download it again."
        ) from error
