"""Reading and validating the cases of a raw dataset, with the result of nnU-Net's readers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunet_ext.formats.digests import read_and_cache_digest
from nnunet_ext.formats.labels import Labels
from nnunet_ext.formats.raw_dataset_index import RawCase, RawDatasetIndex
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import Grid, get_nnunet_properties, get_orientation, reorient_array, reorient_image
from nnunet_ext.imaging.input_validation import to_itk_path, zero_nonfinite
from nnunet_ext.imaging.reading import convert_to_mask, get_image_stem, get_single_channel, is_nifti, read_channels
from nnunet_ext.imaging.reading.nifti import get_nibabel_grid, read_geometry_header
from nnunet_ext.imaging.reading.raster import is_tiff_volume
from nnunet_ext.imaging.slice_stack import MAX_SHEAR
from nnunet_ext.upstream import image_readers
from nnunet_ext.upstream.image_readers import ITK_READER, ITK_READERS, REORIENTING_ITK_READER
from nnunet_ext.utils.errors import UserError


class CaseArrays(NamedTuple):
    """A case as nnU-Net's reader returns it, except that integers may stay integers."""

    image: np.ndarray  # (channel, z, y, x)
    mask: np.ndarray  # (1, z, y, x)
    properties: dict[str, Any]


def select_dataset_reader(raw: RawDatasetIndex, fingerprint: Mapping[str, Any] | None = None) -> str:
    """Return the name of nnU-Net's reader for ``raw``. ``fingerprint`` is its previous one, if it has one."""
    if raw.dataset_json.reader is None and is_tiff_volume(FileEntry(raw.cases[0].mask)):
        return image_readers.TIFF_VOLUME_READER
    return image_readers.select_reader(raw.dataset_json.reader, raw.file_ending, fingerprint)


def read_raw_case(raw: RawDatasetIndex, case: RawCase, reader: str) -> CaseArrays:
    """Read ``case`` as nnU-Net's ``reader`` does, and reject what training would use wrongly."""
    if reader in ITK_READERS and get_image_stem(case.mask.name):
        image, mask, properties = _read_with_itk(case, reader == REORIENTING_ITK_READER)
    else:
        image, properties, mask, mask_properties = image_readers.read_with_upstream(reader, case.images, case.mask)
        zero_nonfinite(image)
        if "nibabel_stuff" in properties:
            grids = _get_affine_grid(mask, mask_properties), _get_affine_grid(image, properties)
            _validate_alignment(*grids, case.mask, case)
    if len(image) != len(raw.channels):
        raise UserError(
            f"{case.images[0]} has {len(image)} channels, expected the {len(raw.channels)} of dataset.json."
        )
    if len(mask) != 1:
        raise UserError(f"{case.mask} is a color image. Save it in grayscale, with each label's value as its level.")
    if mask.shape[1:] != image.shape[1:]:
        raise UserError(f"{case.mask} has the shape {mask.shape[1:]}, expected {image.shape[1:]} like its scan.")
    if undeclared := _find_undeclared_values(mask, raw.labels):
        raise UserError(f"{case.mask} contains {undeclared[:5]}, which dataset.json does not list as labels. Add them.")
    return CaseArrays(image, mask, properties)


def _find_undeclared_values(mask: np.ndarray, labels: Labels) -> list[float]:
    declared = {*labels.values, labels.ignore}
    if mask.dtype.kind == "u" and mask.max() in declared:  # The labels have no gap.
        return []
    return [value for value in np.unique(mask).tolist() if value not in declared]


def _read_with_itk(case: RawCase, reorients: bool) -> CaseArrays:
    sources = [(path, channel) for path in case.images for channel in _read_itk_channels(path)]
    mask = convert_to_mask(get_single_channel(_read_itk_channels(case.mask), case.mask), case.mask)
    paths, images = zip(*sources, (case.mask, mask), strict=True)
    is_volume = images[0].GetDimension() == 3
    if reorients and not is_volume and not image_readers.REORIENTING_READER_ACCEPTS_2D:
        raise UserError(f'{paths[0]} is 2D, which {REORIENTING_ITK_READER} cannot read. Name "{ITK_READER}" instead.')
    original_orientation = get_orientation(images[0]) if is_volume else None
    if reorients:
        del sources, mask  # This frees the stored orientation's voxels.
        images = tuple(map(reorient_image, images))
    for path, image in zip(paths[1:], images[1:], strict=True):
        _validate_alignment(Grid.from_image(image), Grid.from_image(images[0]), path, case)
    properties = get_nnunet_properties(images[0])
    if reorients:
        properties["sitk_stuff"]["original_orientation"] = original_orientation
    *channels, mask_view = (np.array(sitk.GetArrayViewFromImage(image), copy=False, ndmin=4) for image in images)
    return CaseArrays(np.vstack(channels), mask_view.copy(), properties)


def _read_itk_channels(path: Path) -> list[sitk.Image]:
    """Read a file with the geometry that ITK gives it. A sheared file must be one that nnU-Net can read too."""
    grid = get_nibabel_grid(read_geometry_header(FileEntry(path))) if is_nifti(path.name) else None
    if not grid or grid.shear <= MAX_SHEAR:
        return read_and_cache_digest(path)
    reader = sitk.ImageFileReader()
    reader.SetFileName(to_itk_path(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise UserError(
            f"The axes of {path} are not perpendicular, as after a gantry tilt, which SimpleITK cannot read. Create "
            "the dataset with nnunet-ext convert folder, which removes the shear."
        ) from error
    return read_channels(path)


def _validate_alignment(grid: Grid, reference: Grid, path: Path, case: RawCase) -> None:
    """Training pairs voxels by index, so a mask or channel must be read on the grid of the first channel."""
    stored = np.empty(grid.size[::-1], np.uint8)  # It is never filled, so it takes no memory.
    if reorient_array(stored, grid, reference, path).squeeze().strides != stored.squeeze().strides:
        raise UserError(
            f"{path} is stored in another orientation than {case.images[0]}, which the reader ignores. Save both in "
            f'one, or for 3D images add "overwrite_image_reader_writer": "{REORIENTING_ITK_READER}" to dataset.json.'
        )


def _get_affine_grid(array: np.ndarray, properties: dict[str, Any]) -> Grid:
    affines = properties["nibabel_stuff"]
    return Grid(array.shape[:0:-1], affines.get("reoriented_affine", affines["original_affine"]))
