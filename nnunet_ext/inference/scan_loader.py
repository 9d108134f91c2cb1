"""Reads a case as a model's reader would, and maps the model's mask back to the scan's own grid. Imports no torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
from nibabel.nifti1 import Nifti1Header

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import Grid, align_to_reference, get_nnunet_properties, reorient_array
from nnunet_ext.imaging.input_validation import make_corrupt_file_error, zero_nonfinite
from nnunet_ext.imaging.reading import convert_to_mask, is_nifti, read_stored, read_stored_channels, write_image
from nnunet_ext.imaging.reading.nifti import read_geometry_header
from nnunet_ext.imaging.reading.raster import find_spacing_file, read_raster
from nnunet_ext.imaging.slice_stack import remove_shear, restore_shear
from nnunet_ext.inference.jobs.cases import Case
from nnunet_ext.inference.modality_validation import validate_channel
from nnunet_ext.inference.settings import AS_STORED, Settings
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import atomic_write

if TYPE_CHECKING:
    from nnunet_ext.imaging.dicom.series import Series
    from nnunet_ext.inference.model import Model

_MIN_ORIENTATION_FRACTION = 0.1  # of the training cases


@dataclass(frozen=True)
class Channel:
    """An image, its name in messages, and the metadata of its source."""

    image: sitk.Image
    name: object
    geometry_header: Nifti1Header | None = None  # of a NIfTI file
    modality: str | None = None  # of a DICOM series
    note: str | None = None


@dataclass(frozen=True)
class Scan:
    channels: list[sitk.Image]
    grid: Grid
    """The grid of every channel."""
    spacing: tuple[float, ...]
    stored: Grid
    """The grid of the first file. It differs from ``grid`` only if the file is sheared and was resampled."""
    name: object
    geometry_header: Nifti1Header | None = None
    is_dicom: bool = False
    note: str | None = None
    as_nibabel: bool = False
    has_scale: bool = True
    raster_reader: Any = None
    raster_properties: dict[str, Any] | None = None

    def get_network_grid(self, model: "Model", settings: Settings) -> Grid:
        """Return the grid of the same voxels in the order in which the model's network takes them."""
        if model.reorients or self.raster_reader or len(self.grid.size) == 2 or settings.orientation == AS_STORED:
            return self.get_reader_grid(model)
        if settings.orientation:
            return self.grid.reorient_axes(settings.orientation)
        header = self.geometry_header
        if 1 in self.grid.size or (header and not header["qform_code"] + header["sform_code"]):
            return self.grid
        if model.orientations:
            return self.grid.reorient_axes(select_orientation(self.grid.orientation, model.orientations))
        # Files are nearly always stored as left-right, front-back and then slices. Only their directions vary.
        is_axial = self.grid.orientation[0] in "LR" and self.grid.orientation[2] in "SI"
        if self.is_dicom and not (model.mirrors_every_axis and is_axial):
            raise UserError(
                f"{self.name} is DICOM, which has no axis order of its own, and the orientation of the training files "
                f"of {model.name} is unknown. Specify it, such as RAS or LPS (--orientation)."
            )
        return self.grid

    def get_reader_grid(self, model: "Model") -> Grid:
        """Return the grid in the order of the model's reader, in which nnU-Net also saves probabilities."""
        return self.grid.reorient_axes("RAS") if model.reorients else self.grid

    def get_properties(self, model: "Model", grid: Grid) -> dict[str, Any]:
        """Return what nnU-Net's reader records of a scan on ``grid``, including what its writer needs."""
        if self.raster_properties:
            return self.raster_properties
        is_3d = len(grid.size) == 3
        header = grid.apply_to_image(sitk.Image([1] * len(grid.size), sitk.sitkUInt8))
        # The resampled size often rounds a half, so a spacing must match the file's to the last bit.
        header.SetSpacing([self.spacing[np.abs(np.subtract(self.spacing, step)).argmin()] for step in grid.spacing])
        properties = get_nnunet_properties(header, self.grid.orientation if is_3d and model.reorients else None)
        if model.dataset.file_ending.startswith(".nii"):
            properties["spacing"] = np.array(properties["spacing"], np.float32).tolist()
        if is_3d and model.reads_as_nibabel:
            original, reoriented = (np.diag([-1, -1, 1, 1]) @ each.affine for each in (self.grid, grid))
            affines = {"original_affine": original, "reoriented_affine": reoriented}
            return {"spacing": properties["spacing"], "nibabel_stuff": affines}
        return properties

    def get_channel_views(self, grid: Grid) -> list[np.ndarray]:
        """Return each channel (z, y, x) in the order of ``grid``. The views are valid while this scan exists."""
        return [reorient_view(sitk.GetArrayViewFromImage(channel), self.grid, grid) for channel in self.channels]

    def read_mask(self, path: Path) -> np.ndarray:
        """Return the mask at ``path`` as (z, y, x) on ``grid``. Raise a UserError for the mask of another scan."""
        if self.raster_reader:
            mask = _call_raster_reader(self.raster_reader.read_seg, str(path), path)[0][0]
            if mask.shape != self.grid.size[::-1]:
                raise UserError(f"{path} has the shape {mask.shape}, expected {self.grid.size[::-1]} of {self.name}.")
            return mask
        image = convert_to_mask(read_stored(FileEntry(path), self.as_nibabel), path)
        array = reorient_array(sitk.GetArrayViewFromImage(image), Grid.from_image(image), self.stored, path)
        if self.stored is not self.grid:
            array = sitk.GetArrayViewFromImage(image := remove_shear(self.stored.create_image(array), path))
        return np.array(array, ndmin=3)

    def create_mask_image(self, mask: np.ndarray) -> sitk.Image:
        """Return ``mask`` (z, y, x) as an image on the grid of the file."""
        mask = mask.reshape(self.grid.size[::-1])
        return self.stored.create_image(mask if self.stored is self.grid else restore_shear(mask, self.stored))

    def write_mask(self, mask: np.ndarray, path: Path) -> None:
        if not self.raster_reader:
            write_image(self.create_mask_image(mask), path, self.geometry_header)
            return
        with atomic_write(path) as staging_path:
            self.raster_reader.write_seg(mask, str(staging_path), self.raster_properties)
            for spacing_file in staging_path.parent.glob("*.json"):
                spacing_file.replace(path.with_name(spacing_file.name))


def select_orientation(scan_orientation: str, training_orientations: Counter[str]) -> str:
    """Return ``scan_orientation`` if it was frequent enough in training, and otherwise the most frequent one."""
    is_frequent = training_orientations[scan_orientation] >= _MIN_ORIENTATION_FRACTION * training_orientations.total()
    return scan_orientation if is_frequent else training_orientations.most_common(1)[0][0]


def reorient_view(array: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Return a view (z, y, x) of an array on ``source``, in the order of ``target``. A 2D image is a single slice."""
    view = reorient_array(array.reshape(source.size[::-1]), source, target, "The scan")
    return view[None] if view.ndim == 2 else view


def read_case_channels(case: Case, as_nibabel: bool = False) -> list[Channel]:
    """Read the image files or the DICOM series of a case. This needs no model."""
    if case.problem:
        raise UserError(case.problem)
    if case.series:
        return [read_dicom_channel(case.series)]
    return [each for _, path in sorted(case.channels.items()) for each in read_file_channels(path, as_nibabel)]


def read_file_channels(path: Path, as_nibabel: bool = False) -> list[Channel]:
    """Read each channel of an image file. With ``as_nibabel``, the geometry is nibabel's."""
    images = read_stored_channels(FileEntry(path), as_nibabel)
    header = read_geometry_header(FileEntry(path)) if is_nifti(path.name) else None
    return [Channel(image, path, header) for image in images]


def read_dicom_channel(series: "Series") -> Channel:
    from nnunet_ext.imaging.dicom import read_series  # pydicom is slow to import

    return Channel(_round_slice_spacing(read_series(series)), series.source, None, series.modality, series.note)


def read_scan(case: Case, models: Sequence["Model"], check: bool = True, channels: list[Channel] | None = None) -> Scan:
    """Read a case for models that take the same channels. With ``check``, it must resemble their training data.

    ``channels`` is the result of ``read_case_channels(case)``, if the caller has it already.
    """
    if models[0].raster_suffix and not case.problem:
        return _read_raster_scan(case, models, check)
    as_nibabel = any(model.reads_as_nibabel for model in models)
    if channels is None or as_nibabel:
        channels = read_case_channels(case, as_nibabel)
    indices = [0] if case.series else sorted(case.channels)
    if len(channels) > len(indices) and indices == list(range(len(indices))):  # A file has several channels.
        indices = list(range(len(channels)))
    if indices not in _list_channel_choices(models[0]) or len(indices) != len(channels):
        raise _make_channel_error(case, models[0], ", ".join(f"_{index:04d}" for index in indices))
    return build_scan(channels, models, check)


def build_scan(channels: Sequence[Channel], models: Sequence["Model"], check: bool) -> Scan:
    """Validate and align ``channels``, and add a lung mask if the models need one."""
    model, lung_index = models[0], models[0].dataset.lung_mask_channel
    indices = next((choice for choice in _list_channel_choices(model) if len(choice) == len(channels)), None)
    if indices is None:
        names = ", ".join(model.dataset.channels)
        raise UserError(f"The scan has {len(channels)} channel(s), and the model takes {names}. Pass a list of those.")
    first = channels[0]
    if any(first.image.GetDimension() < len(each.configuration.patch_size) for each in models):
        raise UserError(f"{first.name} is a 2D image, and the model is 3D. Pass the complete scan.")
    images = [first.image, *(align_to_reference(channel.image, first.image, channel.name) for channel in channels[1:])]
    for index, channel in zip(indices, channels, strict=True):
        for each in models if check else ():
            validate_channel(channel.image, channel.modality, each, index, channel.name)
    as_nibabel, header = any(each.reads_as_nibabel for each in models), first.geometry_header
    if not (as_nibabel and header):  # That reader passes sheared files to the network unchanged.
        images = [remove_shear(image, first.name) for image in images]
    grid, spacing = Grid.from_image(images[0]), images[0].GetSpacing()
    scan = Scan(images, grid, spacing, grid, first.name, header, bool(first.modality), first.note, as_nibabel)
    if images[0] is not first.image:
        note = "The sheared scan was resampled to perpendicular axes for the network."
        scan = replace(scan, stored=Grid.from_image(first.image), note=note)
    if lung_index is not None and lung_index not in indices:
        from nnunet_ext.imaging.lungs import lung_mask

        images.insert(lung_index, lung_mask(images[0], first.name))
    return scan


def _list_channel_choices(model: "Model") -> tuple[list[int], list[int]]:
    """Return the valid sets of channel indices: all, or all but a lung mask, which can be computed."""
    indices = list(range(len(model.dataset.channels)))
    return indices, [index for index in indices if index != model.dataset.lung_mask_channel]


def _round_slice_spacing(image: sitk.Image) -> sitk.Image:
    """Round a spacing such as 2.499998 mm, from DICOM's rounded positions, if that moves no slice by 0.001 mm."""
    *in_plane, step = image.GetSpacing()
    if abs(round(step, 4) - step) * image.GetDepth() < 1e-3:
        image.SetSpacing((*in_plane, round(step, 4)))
    return image


def _read_raster_scan(case: Case, models: Sequence["Model"], check: bool) -> Scan:
    """Read TIFF volumes with their spacing, or 2D images with the model's own reader. Its writer saves the mask."""
    model = models[0]
    reader = model.plans.image_reader_writer_class()
    paths = [path for _, path in sorted(case.channels.items())]
    if is_volume := model.plans.plans["image_reader_writer"] == "Tiff3DIO":
        images = [image for path in paths for image in read_raster(FileEntry(path))]
        if any(image.GetDimension() < 3 or image.GetSize() != images[0].GetSize() for image in images):
            sizes = [image.GetSize() for image in images]
            raise UserError(f"{case.source} has channels of the sizes {sizes}, expected 3D volumes of equal size.")
        properties = {"spacing": images[0].GetSpacing()[::-1]}
    else:
        data, properties = _call_raster_reader(reader.read_images, list(map(str, paths)), case.source)
        images = [sitk.GetImageFromArray(channel, isVector=False) for channel in zero_nonfinite(data)]
    if len(images) != len(model.dataset.channels):
        raise _make_channel_error(case, model, str(len(images)))
    for index, image in enumerate(images):
        image.SetSpacing([float(step) for step in properties["spacing"][::-1]])
        for each in models if check else ():
            validate_channel(image, None, each, index, case.source)
    grid, has_scale = Grid.from_image(images[0]), is_volume and bool(find_spacing_file(FileEntry(paths[0])))
    note = "The scan has no spacing file, so its spacing is taken as 1." if is_volume and not has_scale else None
    scan = Scan(images, grid, images[0].GetSpacing(), grid, case.source, note=note)
    return replace(scan, has_scale=has_scale, raster_reader=reader, raster_properties=properties)


def _call_raster_reader(read: Any, argument: object, name: object) -> tuple[np.ndarray, dict[str, Any]]:
    try:
        return read(argument)
    except (OSError, ValueError, RuntimeError, AssertionError, SyntaxError) as error:
        raise make_corrupt_file_error(name) from error


def _make_channel_error(case: Case, model: "Model", provided: str) -> UserError:
    expected = ", ".join(f"_{index:04d} ({name})" for index, name in enumerate(model.dataset.channels))
    return UserError(
        f"{case.source} has the wrong channels: {provided}. The model takes {expected}. "
        "Provide one file for each, with that number at the end of its name."
    )
