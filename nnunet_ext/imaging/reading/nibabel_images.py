"""Conversion between in-memory nibabel images and SimpleITK images."""

from typing import Any

import numpy as np
import SimpleITK as sitk
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.spatialimages import SpatialImage

from nnunet_ext.imaging.input_validation import check_size, translate_memory_errors
from nnunet_ext.imaging.reading.nifti import apply_nibabel_geometry, copy_geometry_fields, create_channels
from nnunet_ext.utils.errors import UserError


def convert_from_nibabel(image: SpatialImage, name: object, as_nibabel: bool = False) -> list[sitk.Image]:
    """Return one image per channel, as ``read_stored_channels`` would read ``image`` from a NIfTI file.

    ``image`` is not modified. The voxels keep their indices, so ``image.dataobj[i, j, k]`` is ``channel[i, j, k]``.
    """
    check_size(image.shape, name)
    if len(image.shape) < 2:
        raise UserError(f"{name} has the shape {image.shape}, expected a 2D or 3D image.")
    header = get_geometry_header(image)
    with translate_memory_errors(name):
        channels = create_channels(np.asanyarray(image.dataobj).T.copy(), header, name)
    apply_nibabel_geometry(channels, header, as_nibabel, name)
    return channels


def convert_to_nibabel(mask: sitk.Image, scan: SpatialImage) -> Nifti1Image:
    """Return ``mask``, which has the voxels of a channel of ``scan`` index for index, with the geometry of ``scan``."""
    array = sitk.GetArrayFromImage(mask).T.reshape(scan.shape[:3])
    return Nifti1Image(array, scan.affine, get_geometry_header(scan), dtype=array.dtype)


def get_geometry_header(image: Any) -> Nifti1Header:
    """Return the geometry fields that ``image`` would be saved with. Its affine takes precedence over its header."""
    header = copy_geometry_fields(image.header) if isinstance(image.header, Nifti1Header) else None
    return Nifti1Image(image.dataobj, image.affine, header, dtype=np.float32).header
