"""Reads the masks to score and the scans to show behind them, including raster images."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import align_to_reference, create_image_like
from nnunet_ext.imaging.reading import convert_to_mask, read_channels, read_mask
from nnunet_ext.imaging.reading.raster import find_spacing_file, get_raster_stem, read_raster
from nnunet_ext.utils.errors import UserError

_WHITE = 255


def read_label_image(path: Path, labels: Labels | None, reference: sitk.Image | None = None) -> sitk.Image:
    """Read a mask. A raster image has no position in world space, so it takes the geometry of its ``reference``.

    In a black-and-white raster image, white is label 1, unless ``labels`` has the value 255.
    """
    if not get_raster_stem(path.name):
        return read_mask(path)
    channels = read_raster(FileEntry(path))
    array, *others = _get_color_arrays(channels)
    if any((other != array).any() for other in others):
        raise UserError(f"{path} is a color image, expected a grayscale image whose levels are the label values.")
    if ((array == 0) | (array == _WHITE)).all() and not (labels and _WHITE in (*labels.values, labels.ignore)):
        array = (array == _WHITE).astype(np.uint8)
    return convert_to_mask(_attach_geometry(array, path, channels[0] if reference is None else reference), path)


def read_background_scan(path: Path, reference: sitk.Image) -> sitk.Image:
    """Read the first channel of a scan, or a color raster image as grayscale, on the grid of ``reference``."""
    if not get_raster_stem(path.name):
        return align_to_reference(read_channels(path)[0], reference, path)
    arrays = _get_color_arrays(read_raster(FileEntry(path), apply_palette=True))
    return _attach_geometry(np.mean(arrays, axis=0, dtype=np.float32), path, reference)


def has_physical_scale(path: Path) -> bool:
    return not get_raster_stem(path.name) or bool(find_spacing_file(FileEntry(path)))


def _get_color_arrays(channels: list[sitk.Image]) -> list[np.ndarray]:
    """Return the gray channel or the three color channels, without alpha."""
    return [sitk.GetArrayFromImage(channel) for channel in channels[: 3 if len(channels) > 2 else 1]]


def _attach_geometry(array: np.ndarray, path: Path, reference: sitk.Image) -> sitk.Image:
    shape = reference.GetSize()[::-1]
    if array.squeeze().shape != tuple(length for length in shape if length > 1):
        raise UserError(f"{path} has shape {array.shape}, expected that of its reference, {shape}.")
    return create_image_like(array.reshape(shape), reference)
