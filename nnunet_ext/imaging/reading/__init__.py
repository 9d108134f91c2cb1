"""Validated reading and atomic writing of scans and masks."""

import math
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nibabel.nifti1 import Nifti1Header

from nnunet_ext.imaging.archives import FileEntry, extract_temporarily
from nnunet_ext.imaging.geometry import create_image_like
from nnunet_ext.imaging.input_validation import (
    has_nonfinite,
    make_corrupt_file_error,
    to_itk_path,
    translate_memory_errors,
    zero_nonfinite,
)
from nnunet_ext.imaging.reading.itk_files import create_validated_reader, read_with_itk
from nnunet_ext.imaging.reading.nifti import apply_nibabel_geometry, read_geometry_header, read_nifti, write_nifti
from nnunet_ext.imaging.reading.raster import TIFF_EXTENSIONS, get_raster_stem, read_raster, write_tiff
from nnunet_ext.imaging.slice_stack import remove_shear
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, atomic_write, expand_path

IMAGE_EXTENSIONS = (".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd", ".gipl")
MAX_LABEL = 2**16 - 1
_LABEL_TOLERANCE = 0.01


def get_image_stem(name: str) -> str | None:
    """Return a file name without its extension, or None if it is hidden or has none of IMAGE_EXTENSIONS."""
    extension = _get_extension(name)
    return name[: -len(extension)] if extension and not name.startswith(".") else None


def is_nifti(name: str) -> bool:
    return _get_extension(name) in (".nii", ".nii.gz")


def read_channels(path: StrPath) -> list[sitk.Image]:
    """Read an image file, or a directory or zip archive with one DICOM series, as one 2D or 3D image per channel.

    A 4D, vector or color file has several channels. The voxels and geometry are those that nnU-Net reads, and NaN and
    infinities become 0. A sheared NIfTI file, which nnU-Net cannot read, is resampled to perpendicular axes.
    """
    path = expand_path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_dir() or not (_get_extension(path.name) or get_raster_stem(path.name)):
        from nnunet_ext.imaging import dicom  # pydicom is slow to import

        return [dicom.read_series(dicom.only_series(path))]
    channels = _read_file(FileEntry(path))
    return [remove_shear(channel, path) for channel in channels] if is_nifti(path.name) else channels


def read_image(path: StrPath) -> sitk.Image:
    """Read a scan that has a single channel. See ``read_channels``."""
    return get_single_channel(read_channels(path), path)


def read_mask(path: StrPath) -> sitk.Image:
    """Read a label map, whatever type its values are stored in.

    Args:
        path: A NIfTI, NRRD, MetaImage, GIPL, TIFF, PNG or BMP file, or a directory or zip archive with one DICOM
            series. A TIFF volume gets the spacing in nnU-Net's ``CASE.json``.

    Returns:
        A 2D or 3D image of type uint8, or uint16 if a label exceeds 255.

    Raises:
        UserError: The file is missing, corrupt or too large, has several channels, or has values that are not integers
            from 0 to 65535.
    """
    path = expand_path(path)
    is_raster = get_raster_stem(path.name) and path.is_file()  # The indices into a palette are the labels.
    channels = read_raster(FileEntry(path)) if is_raster else read_channels(path)
    return convert_to_mask(get_single_channel(channels, path), path)


def read_stored_channels(entry: FileEntry, as_nibabel: bool = False) -> list[sitk.Image]:
    """Read the channels of a file without resampling, at their true positions. The axes may be sheared.

    With ``as_nibabel``, a NIfTI file has the geometry that nibabel gives it, where that differs from ITK's.
    """
    channels = _read_file(entry)
    if is_nifti(entry.name):
        apply_nibabel_geometry(channels, read_geometry_header(entry), as_nibabel, entry)
    return channels


def read_stored(entry: FileEntry, as_nibabel: bool = False) -> sitk.Image:
    """Read a file that has a single channel. See ``read_stored_channels``."""
    return get_single_channel(read_stored_channels(entry, as_nibabel), entry)


def read_entry(entry: FileEntry) -> sitk.Image:
    """Read a file that has a single channel, and resample it to perpendicular axes if it is sheared."""
    return remove_shear(read_stored(entry), entry)


def count_channels(entry: FileEntry) -> int:
    """Return the number of channels that the header of a file with one of IMAGE_EXTENSIONS declares."""
    if is_nifti(entry.name):
        return math.prod(read_geometry_header(entry).get_data_shape()[3:])
    with extract_temporarily(entry) as path:
        reader = create_validated_reader(path)
    return math.prod(reader.GetSize()[3:]) * reader.GetNumberOfComponents()


def get_single_channel(channels: list[sitk.Image], name: object) -> sitk.Image:
    if len(channels) > 1:
        raise UserError(
            f"{name} has {len(channels)} channels or time points (a 4D, vector or color image), expected 1. Save each "
            "as a separate file: CASE_0000, CASE_0001 and so on."
        )
    return channels[0]


def split_channels(image: sitk.Image, name: object) -> list[sitk.Image]:
    """Return one 2D or 3D image of finite real numbers per component and time point. ``image`` is not modified."""
    if (component_count := image.GetNumberOfComponentsPerPixel()) > 1 and "vector" in image.GetPixelIDTypeAsString():
        parts = (sitk.VectorIndexSelectionCast(image, index) for index in range(component_count))
        return [channel for part in parts for channel in split_channels(part, name)]
    if image.GetDimension() > 3:
        parts = (image[..., index] for index in range(image.GetSize()[-1]))
        return [channel for part in parts for channel in split_channels(part, name)]
    if not np.isfinite([*image.GetOrigin(), *image.GetSpacing(), *image.GetDirection()]).all():
        raise make_corrupt_file_error(name)
    array = sitk.GetArrayViewFromImage(image)
    if array.dtype.kind == "c":
        raise UserError(f"{name} contains complex numbers, expected real ones. Save their magnitude.")
    return [create_image_like(zero_nonfinite(array.copy()), image) if has_nonfinite(array) else image]


def convert_to_mask(image: sitk.Image, name: object) -> sitk.Image:
    """Return ``image`` as uint8, or uint16 if needed. Raise a UserError unless its values are integer labels."""
    if image.GetPixelID() == sitk.sitkUInt8:
        return image
    array = sitk.GetArrayViewFromImage(image)
    if array.dtype.kind == "f":
        stored, array = array, np.rint(array)
        for plane, rounded in zip(stored, array, strict=True):
            if (is_fractional := np.abs(plane - rounded) > _LABEL_TOLERANCE).any():
                raise UserError(
                    f"{name} is not a mask: it contains values such as {plane[is_fractional][0]:.4g} that are not "
                    "integers. Threshold probabilities, and resample masks with nearest-neighbor interpolation."
                )
    low, high = array.min(), array.max()
    if low < 0 or high > MAX_LABEL:
        raise UserError(
            f"{name} is not a mask: its values run from {low:g} to {high:g}, expected labels from 0 to {MAX_LABEL}. "
            "Is it a scan?"
        )
    return create_image_like(array.astype(np.uint8 if high < 256 else np.uint16), image)


def write_image(image: sitk.Image, path: Path, geometry_header: Nifti1Header | None = None) -> None:
    """Write one file atomically, compressed unless its extension is ``.nii``.

    A NIfTI file can take the ``geometry_header`` of the scan that it belongs to. A TIFF volume gets a spacing file.
    """
    if path.suffix.lower() in TIFF_EXTENSIONS:
        write_tiff(image, path, path.with_suffix(".json"))
        return
    extension = _get_extension(path.name)
    if extension is None or extension in (".mhd", ".nhdr"):
        raise UserError(f"Cannot write {path}: expected the extension .nii.gz, .nii, .nrrd, .mha or .tif.")
    with atomic_write(path) as staging_path:
        itk_path = Path(to_itk_path(staging_path.with_name(f"image{extension}")))  # ITK fails on some file names
        try:
            if is_nifti(path.name):
                write_nifti(image, itk_path, geometry_header)
            else:
                sitk.WriteImage(image, str(itk_path), useCompression=True, compressionLevel=1)
                create_validated_reader(itk_path)  # ITK does not always detect a full disk
        except (RuntimeError, UserError) as error:
            raise UserError(f"Could not write {path}. Check that the disk has free space.") from error
        itk_path.replace(staging_path)


def _read_file(entry: FileEntry) -> list[sitk.Image]:
    with translate_memory_errors(entry):
        if get_raster_stem(entry.name):
            return read_raster(entry, apply_palette=True)
        images = read_nifti(entry) if is_nifti(entry.name) else [read_with_itk(entry)]
        return [channel for image in images for channel in split_channels(image, entry)]


def _get_extension(name: str) -> str | None:
    return next((extension for extension in IMAGE_EXTENSIONS if name.lower().endswith(extension)), None)
