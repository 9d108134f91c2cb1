"""Validation and errors that all readers share. A size is checked from the header, before memory is allocated."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nnunet_ext.utils.errors import UserError

MAX_VOXELS = 2**31


class CorruptFileError(UserError):
    """A file is truncated or corrupt, as opposed to being in an unsupported format."""


def make_corrupt_file_error(name: object) -> UserError:
    return CorruptFileError(f"{name} is truncated or corrupt. Copy, download or export it again.")


def check_size(size: Sequence[int], name: object) -> None:
    """Raise a UserError unless every length in ``size`` is positive and their product is at most MAX_VOXELS."""
    lengths = [int(length) for length in size]
    shape = " x ".join(map(str, lengths))
    if min(lengths, default=0) < 1:
        raise UserError(f"{name} declares a size of {shape} voxels, expected positive lengths. Export it again.")
    if math.prod(lengths) > MAX_VOXELS:
        raise UserError(
            f"{name} declares {shape} voxels, more than the limit of {MAX_VOXELS:,}. "
            "Crop it or, if its header is corrupt, export it again."
        )


def has_nonfinite(array: np.ndarray) -> bool:
    """Return whether ``array`` contains NaN or an infinity, without allocating an array of its size."""
    return array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all()


def zero_nonfinite(array: np.ndarray) -> np.ndarray:
    """Set NaN and infinities to 0 in place, as nnU-Net's default NIfTI reader does, and return ``array``."""
    if has_nonfinite(array):
        array[~np.isfinite(array)] = 0
    return array


@contextmanager
def translate_memory_errors(name: object) -> Iterator[None]:
    """Convert a failed allocation in NumPy or ITK to a UserError that names the scan."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "Failed to allocate memory" not in str(error):
            raise
        raise UserError(f"{name} does not fit in the free memory. Crop it, or close other programs.") from error


def to_itk_path(path: Path) -> str:
    """Return ``path`` as a string for SimpleITK, which aborts the process on a path that is not valid Unicode."""
    if re.search("[\\ud800-\\udfff]", str(path)):
        raise UserError(f"The path {str(path)!a} is not valid UTF-8. Rename the file or directory.")
    return str(path)
