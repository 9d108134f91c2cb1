"""Plans that follow a paper's recipe and name only nnU-Net's components."""

import logging
from copy import deepcopy
from typing import Any

import numpy as np

from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY, Plans, resolve_configuration
from nnunet_ext.preprocessing.topology import replace_patch_size
from nnunet_ext.trainers.papers import Recipe
from nnunet_ext.utils.errors import UserError

RECIPE_STAGE_COUNT = 5

logger = logging.getLogger(__name__)


def create_recipe_plans(recipe: Recipe, name: str, default: Plans, fingerprint: dict[str, Any]) -> Plans:
    """Return plans with one configuration. Entries that the recipe does not set come from the ``default`` plans."""
    if recipe.configuration not in default["configurations"]:
        raise UserError(f"This recipe is for {recipe.configuration}, which {default['dataset_name']} does not have.")
    axes, dimensions = _order_axes_slices_first(fingerprint), len(recipe.patch)
    spacings, shapes = (np.array(fingerprint[key])[:, axes] for key in ("spacings", "shapes_after_crop"))
    spacing = np.array(recipe.spacing or np.median(spacings, 0) * [1, recipe.pixel_scale, recipe.pixel_scale])
    if recipe.whole_slices:
        spacing[1:] = ((spacings * shapes)[:, 1:] / recipe.patch[-2:]).max()

    configuration = deepcopy(resolve_configuration(default, recipe.configuration))
    configuration |= {
        "data_identifier": f"{name}_{recipe.configuration}",
        "batch_size": recipe.batch,
        "spacing": spacing[-dimensions:].tolist(),
        "median_image_size_in_voxels": np.median(np.round(spacings * shapes / spacing), 0)[-dimensions:].tolist(),
        "batch_dice": True,  # a small patch often contains no foreground, which leaves a sample's own Dice undefined
    }
    architecture = configuration["architecture"]  # The default plans may have been edited.
    architecture["network_class_name"] = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
    architecture["arch_kwargs"].pop("n_blocks_per_stage", None)
    architecture["arch_kwargs"] |= {
        "features_per_stage": [32],
        "n_conv_per_stage": [2],
        "n_conv_per_stage_decoder": [2],
    }
    configuration = replace_patch_size(configuration, recipe.patch, RECIPE_STAGE_COUNT)
    if recipe.nearest:
        configuration["resampling_fn_data_kwargs"]["force_separate_z"] = True
        configuration["resampling_fn_seg_kwargs"]["order"] = 0
    return default | {
        "plans_name": name,
        "original_median_spacing_after_transp": np.median(spacings, 0).tolist(),
        "original_median_shape_after_transp": [round(size) for size in np.median(shapes, 0)],
        "transpose_forward": axes,
        "transpose_backward": np.argsort(axes).tolist(),
        "configurations": {recipe.configuration: configuration},
        INTENSITY_PROPERTIES_KEY: _apply_window(
            default[INTENSITY_PROPERTIES_KEY], configuration["normalization_schemes"], recipe.window
        ),
    }


def _order_axes_slices_first(fingerprint: dict[str, Any]) -> list[int]:
    """Return the axes, starting with the one whose spacing differs most. Slices may be thinner than pixels."""
    spacings = np.array(fingerprint["spacings"])
    anisotropy = np.abs(np.log(spacings / np.median(spacings, 1, keepdims=True))).mean(0)
    slice_axis = int(anisotropy.round(3).argmax())
    return [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]


def _apply_window(
    intensities: dict[str, Any], schemes: list[str], window: tuple[float, float] | None
) -> dict[str, Any]:
    """CTNormalization clips to the two percentiles, subtracts the mean and divides by the standard deviation."""
    if window is None:
        return intensities
    low, high = map(float, window)
    ct_channels = [str(channel) for channel, scheme in enumerate(schemes) if scheme == "CTNormalization"]
    if not ct_channels:
        logger.warning("No channel is named CT in dataset.json, so the recipe's window is not applied.")
    for channel in ct_channels:
        if not low <= (median := intensities[channel]["median"]) <= high:
            raise UserError(
                f"The foreground of channel {channel} has a median of {median:g}, so the recipe's window of {low:g} "
                f"to {high:g} HU would erase it. Convert the scans to Hounsfield units, or omit --recipe."
            )
    scaling = {"percentile_00_5": low, "percentile_99_5": high, "mean": low, "std": high - low}
    return intensities | {channel: intensities[channel] | scaling for channel in ct_channels}
