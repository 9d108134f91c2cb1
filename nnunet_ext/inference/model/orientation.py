"""The orientation of a model's training files, for a model that has not recorded it."""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from nnunet_ext.formats.case_files import MASKS_DIRECTORY
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.plans import get_intensity_properties
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.input_validation import to_itk_path
from nnunet_ext.imaging.reading.nifti import get_nibabel_grid, read_geometry_header
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json

_MAX_HEADER_COUNT = 50


def find_local_orientations(plans: Mapping[str, Any], dataset: DatasetJson) -> Counter[str]:
    """Count the orientations in the headers of the training data, if nnU-Net's directories on this host contain it."""
    raw, preprocessed = (
        Path(os.environ[root], Path(plans["dataset_name"]).name) if os.environ.get(root) else None
        for root in ("nnUNet_raw", "nnUNet_preprocessed")
    )
    with suppress(UserError, OSError, RuntimeError, LookupError, TypeError):  # The orientation is then unknown.
        if preprocessed and (file := preprocessed / f"{Path(plans['plans_name']).name}.json").exists():
            current = {"intensities": get_intensity_properties(read_json(file))}
            if Provenance({"intensities": get_intensity_properties(plans)}).find_changes(current):
                return Counter()  # Another dataset has the same name on this host.
        for directory, pattern in ((raw, "imagesTr/[!.]*_0000"), (preprocessed, f"{MASKS_DIRECTORY}/[!.]*")):
            is_match = directory and _matches_dataset(directory, dataset)
            if directory and is_match and (files := sorted(directory.glob(pattern + dataset.file_ending))):
                sample = files[:: 1 + len(files) // _MAX_HEADER_COUNT]
                grids = [_read_grid(file, plans["image_reader_writer"]) for file in sample]
                return Counter(grid.orientation for grid in grids if grid and len(grid.size) == 3)
    return Counter()


def _matches_dataset(directory: Path, dataset: DatasetJson) -> bool:
    if not (directory / "dataset.json").exists():
        return False
    local = DatasetJson.read(directory / "dataset.json")
    return local.reader == dataset.reader and not Provenance(dataset.get_sources()).find_changes(local.get_sources())


def _read_grid(file: Path, reader: str) -> Grid | None:
    if reader.startswith("Nibabel"):
        return get_nibabel_grid(read_geometry_header(FileEntry(file)))
    header = sitk.ImageFileReader()
    header.SetFileName(to_itk_path(file))
    header.ReadImageInformation()
    return Grid.from_image(header)
