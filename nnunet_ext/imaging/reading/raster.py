"""TIFF, PNG and BMP files. They have no origin or direction, and only a TIFF volume has a spacing.

nnU-Net stores that spacing in ``CASE.json``, in the directory of ``CASE.tif`` or ``CASE_0000.tif``, in the order of the
array's axes: ``{"spacing": [2.0, 0.5, 0.5]}``. Like nnU-Net, this module ignores TIFF's resolution tags.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from nnunet_ext.imaging.archives import FileEntry, extract_temporarily
from nnunet_ext.imaging.input_validation import check_size, make_corrupt_file_error, zero_nonfinite
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import atomic_write, read_json, write_json

TIFF_EXTENSIONS = (".tif", ".tiff")
RASTER_EXTENSIONS = (".png", ".bmp", *TIFF_EXTENSIONS)


def get_raster_stem(name: str) -> str | None:
    """Return a file name without its extension, or None if it is hidden or has none of RASTER_EXTENSIONS."""
    return name.rpartition(".")[0] if name.lower().endswith(RASTER_EXTENSIONS) and not name.startswith(".") else None


def is_tiff_volume(entry: FileEntry) -> bool:
    """Return whether a file is a 3D TIFF, as opposed to a 2D grayscale or color image. Only the header is read."""
    if not entry.name.lower().endswith(TIFF_EXTENSIONS):
        return False
    with _open_tiff(entry) as series:
        return len(series.shape) - (_find_channel_axis(series, entry) is not None) == 3


def find_spacing_file(entry: FileEntry) -> FileEntry | None:
    """Return the spacing file of a TIFF volume, or None if it has none and thus no physical scale."""
    if not entry.name.lower().endswith(TIFF_EXTENSIONS):
        return None
    stems = entry.path.stem, re.sub(r"_\d{4}$", "", entry.path.stem)
    candidates = (entry.find_sibling(stem + extension) for stem in stems for extension in (".json", ".JSON"))
    return next(filter(None, candidates), None)


def read_raster(entry: FileEntry, apply_palette: bool = False) -> list[sitk.Image]:
    """Read one 2D or 3D image per color sample, including alpha. A volume without a spacing file has a spacing of 1.

    Without ``apply_palette``, a PNG or BMP file with a palette yields its indices.
    """
    if entry.name.lower().endswith(TIFF_EXTENSIONS):
        with _open_tiff(entry) as series:
            array, channel_axis = series.asarray(), _find_channel_axis(series, entry)
    else:
        from PIL import Image

        with _translate_decoder_errors(entry), entry.open() as stream, Image.open(stream) as raster:
            array = np.array(raster.convert("RGB") if apply_palette and raster.mode == "P" else raster)
        channel_axis = 2 if array.ndim == 3 else None
    channels = array[None] if channel_axis is None else np.moveaxis(array, channel_axis, 0)
    if channels.ndim not in (3, 4):
        raise UserError(f"{entry} has the shape {array.shape}, expected 2D or 3D. Save each time point separately.")
    images = [create_scalar_image(channel, entry) for channel in channels]
    if channels.ndim == 4 and (spacing_file := find_spacing_file(entry)):
        spacing = _read_spacing(spacing_file)
        for image in images:
            image.SetSpacing(spacing[::-1])
    return images


def create_scalar_image(array: np.ndarray, name: object) -> sitk.Image:
    """Copy an array of any real type and byte order to an image. NaN and infinities in ``array`` are set to 0."""
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} has the data type {array.dtype}, expected real numbers. Save one file per channel.")
    dtype = {"?": np.uint8, "e": np.float32}.get(array.dtype.char, array.dtype.newbyteorder("="))
    return sitk.GetImageFromArray(zero_nonfinite(array.astype(dtype, copy=False)), isVector=False)


def write_tiff(image: sitk.Image, path: Path, spacing_path: Path | None) -> None:
    """Write a compressed TIFF file atomically. The spacing of a volume is written first, to ``spacing_path``."""
    import tifffile

    with atomic_write(path) as staging_path:
        tifffile.imwrite(staging_path, sitk.GetArrayViewFromImage(image), photometric="minisblack", compression="zlib")
        if spacing_path and image.GetDimension() == 3:
            write_json(spacing_path, {"spacing": image.GetSpacing()[::-1]})


def _read_spacing(entry: FileEntry) -> list[float]:
    with extract_temporarily(entry) as path:
        data = read_json(path)
    spacing = data.get("spacing") if isinstance(data, dict) else None
    is_vector = isinstance(spacing, list) and len(spacing) == 3
    if not is_vector or not all(type(step) in (int, float) and 0 < step < 1e30 for step in data["spacing"]):
        raise UserError(
            f'{entry}: "spacing" is {spacing!r:.80}, expected three positive numbers in the order of the axes, as in '
            '{"spacing": [2.0, 0.5, 0.5]}.'
        )
    return [float(step) for step in data["spacing"]]


def _find_channel_axis(series: Any, entry: FileEntry) -> int | None:
    """Return the axis of color samples or channels in a ``tifffile`` series, or None if it has none.

    tifffile stores a volume with an axis of length 3 or 4 as color by default, and in ImageJ's format it labels the
    first of three axes as channels. So a 3D array is a volume if it has a spacing file or is too long for color.
    """
    axis = next((series.axes.index(code) for code in "SC" if code in series.axes), None)
    is_volume = axis is not None and len(series.shape) == 3 and (series.shape[axis] > 4 or find_spacing_file(entry))
    return None if is_volume else axis


@contextmanager
def _open_tiff(entry: FileEntry) -> Iterator[Any]:
    """Yield the first series of a TIFF file, after checking its declared size and that it is complete."""
    import tifffile

    with extract_temporarily(entry) as path, _translate_decoder_errors(entry), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        check_size(series.shape, entry)
        # Of a truncated file, tifffile returns the remaining pages. A complete list of pages ends with an offset of 0.
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        is_terminated = tiff.filehandle.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
        if not is_terminated or (tiff.imagej_metadata or {}).get("images", 1) * series.keyframe.size > series.size:
            raise make_corrupt_file_error(entry)
        yield series


@contextmanager
def _translate_decoder_errors(entry: FileEntry) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # Each decoder has its own exception types.
        raise make_corrupt_file_error(entry) from error
