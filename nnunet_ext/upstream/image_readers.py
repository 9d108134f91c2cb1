"""nnU-Net's image readers: which one it chooses for a dataset, and calling one by name. Imports nnU-Net lazily."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.utils.errors import UserError

ITK_READER, REORIENTING_ITK_READER, TIFF_VOLUME_READER = "SimpleITKIO", "SimpleITKIOWithReorient", "Tiff3DIO"
ITK_READERS = (ITK_READER, REORIENTING_ITK_READER)
REORIENTING_READER_ACCEPTS_2D = IS_NNUNET_2_9
_DEFAULT_ITK_READER = REORIENTING_ITK_READER if IS_NNUNET_2_9 else ITK_READER
_ITK_FILE_ENDINGS = (".nii.gz", ".nrrd", ".mha", ".gipl")
_FINGERPRINT_KEY = "image_reader_writer"


def select_reader(requested: str | None, file_ending: str, fingerprint: Mapping[str, Any] | None) -> str:
    """Return the name of the reader that nnU-Net's planner chooses, except for a TIFF volume.

    ``requested`` is the reader in ``dataset.json``. The default changed in 2.9, so a dataset that has a
    ``fingerprint`` keeps the reader with which that was extracted.
    """
    if requested is not None:
        return requested if requested in ITK_READERS else _find_reader_class(requested).__name__
    if file_ending.lower() in _ITK_FILE_ENDINGS:
        previous = fingerprint.get(_FINGERPRINT_KEY, ITK_READER) if fingerprint else None
        return previous if previous in ITK_READERS else _DEFAULT_ITK_READER
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_file_ending

    try:
        return determine_reader_writer_from_file_ending(file_ending, verbose=False).__name__
    except RuntimeError as error:
        raise UserError(f"nnU-Net has no reader for the file_ending {file_ending}. Use .nii.gz.") from error


def get_fingerprint_reader_entry(reader: str, requested: str | None) -> dict[str, str]:
    """Return the entry that names ``reader`` in a fingerprint. Its absence means the default of releases before 2.9."""
    is_named = reader == REORIENTING_ITK_READER if requested is None and reader in ITK_READERS else IS_NNUNET_2_9
    return {_FINGERPRINT_KEY: reader} if is_named else {}


def read_with_upstream(
    reader_name: str, images: Sequence[Path], mask: Path
) -> tuple[np.ndarray, dict[str, Any], np.ndarray, dict[str, Any]]:
    """Return the image (channel, z, y, x) and its properties, and then the mask (1, z, y, x) and its properties."""
    reader = _find_reader_class(reader_name)()
    try:
        return (*reader.read_images([str(path) for path in images]), *reader.read_seg(str(mask)))
    except Exception as error:  # Each reader's library has its own exception types.
        raise UserError(f"{reader_name} cannot read {images[0]} or its mask ({error}). Export them again.") from error


def _find_reader_class(name: str) -> Any:
    from nnunetv2.imageio import reader_writer_registry as registry

    try:
        return getattr(registry, name, None) or registry.recursive_find_reader_writer_by_name(name)
    except RuntimeError as error:
        raise UserError(f"nnU-Net has no reader {name}. Correct that name in dataset.json or the plans.") from error
