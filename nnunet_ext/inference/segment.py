"""``segment``: the mask of one scan, in memory."""

import os
from collections.abc import Sequence

import SimpleITK as sitk
from nibabel.nifti1 import Nifti1Image
from nibabel.spatialimages import SpatialImage

from nnunet_ext.imaging.reading import get_image_stem
from nnunet_ext.imaging.reading.nibabel_images import convert_to_nibabel, get_geometry_header
from nnunet_ext.inference.ensemble_predictor import EnsemblePredictor
from nnunet_ext.inference.jobs.cases import find_single_case
from nnunet_ext.inference.measurement.mask_loader import ImageSource, convert_channels
from nnunet_ext.inference.model import Model, Models, resolve_models
from nnunet_ext.inference.scan_loader import Channel, build_scan, read_case_channels, read_file_channels, read_scan
from nnunet_ext.inference.settings import Settings
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import expand_path


def segment(
    scan: ImageSource | Sequence[ImageSource], model: Models, settings: Settings | None = None
) -> sitk.Image | Nifti1Image:
    """Return the mask that ``predict`` would write for one scan, including post-processing, without writing a file.

    Args:
        scan: A SimpleITK image, a nibabel image, the path of a file or of one DICOM series, or a list with one for each
            channel. It is not modified.
        model: A results directory, a zip or, for repeated calls, the result of ``load_model``. A list of them is an
            ensemble.
        settings: The prediction settings. The defaults are nnU-Net's.

    Returns:
        The mask on the grid of the scan's first channel: a nibabel image if that is one, and else a SimpleITK image.

    Raises:
        UserError: ``settings.save_probabilities`` is set, the scan cannot be read, or its channels, dimensions or
            intensities do not match the model.
    """
    if (settings := settings or Settings()).save_probabilities:
        raise UserError("settings.save_probabilities is True, but segment writes no file. Use predict to save them.")
    models = resolve_models(model)
    sources = list(scan) if isinstance(scan, Sequence) and not isinstance(scan, str) else [scan]
    if isinstance(scan, str | os.PathLike):
        loaded = read_scan(
            find_single_case(expand_path(scan), models[0].raster_suffix), models, settings.check_hounsfield
        )
    else:
        names = ["scan"] if len(sources) == 1 else [f"Channel {index} of the scan" for index in range(len(sources))]
        channels = [each for pair in zip(sources, names, strict=True) for each in _read_source(*pair, models)]
        loaded = build_scan(channels, models, settings.check_hounsfield)

    ensemble = EnsemblePredictor(models, settings)
    image = loaded.create_mask_image(ensemble.predict_case(ensemble.prepare_case(loaded)).mask)
    if isinstance(sources[0], SpatialImage):
        return convert_to_nibabel(image, sources[0])
    if loaded.stored is loaded.grid:
        image.CopyInformation(loaded.channels[0])  # exactly, whereas a ``Grid`` rounds
    return image[:, :, 0] if models[0].raster_suffix and image.GetDepth() == 1 else image


def _read_source(source: object, name: str, models: Sequence[Model]) -> list[Channel]:
    if suffix := models[0].raster_suffix:
        raise UserError(f"{models[0].directory} reads {suffix} files, so scan must be the path of one.")
    as_nibabel = any(model.reads_as_nibabel for model in models)
    if not isinstance(source, str | os.PathLike):
        header = get_geometry_header(source) if isinstance(source, SpatialImage) else None
        return [Channel(image, name, header) for image in convert_channels(source, name, as_nibabel)]
    if (path := expand_path(source)).is_file() and get_image_stem(path.name):
        return read_file_channels(path, as_nibabel)
    return read_case_channels(find_single_case(path), as_nibabel)
