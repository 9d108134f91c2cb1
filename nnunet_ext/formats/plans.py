"""Plans as plain dictionaries: nnU-Net's ``PlansManager`` imports torch."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json

Plans = dict[str, Any]
INTENSITY_PROPERTIES_KEY = "foreground_intensity_properties_per_channel"
RESAMPLING_TARGETS = ("data", "seg", "probabilities")
MAX_TILE_VOXELS = 2**27
_DATA_KEYS = ["spacing", "normalization_schemes", "use_mask_for_norm", "preprocessor_name"]
_DATA_KEYS += [f"resampling_fn_{kind}{suffix}" for kind in ("data", "seg") for suffix in ("", "_kwargs")]


def resolve_configuration(plans: Plans, name: str) -> dict[str, Any]:
    """Return the configuration ``name`` with all entries that it inherits."""
    lineage = [name]
    while parent := plans["configurations"][lineage[-1]].get("inherits_from"):
        if parent in lineage:
            raise ValueError(f"{name} inherits from itself")
        lineage.append(parent)
    return {key: value for member in reversed(lineage) for key, value in plans["configurations"][member].items()}


def get_intensity_properties(plans: Mapping[str, Any]) -> dict[str, Any]:
    """Return the statistics of each channel, keyed by its index as text. Early releases had another key for them."""
    return plans.get(INTENSITY_PROPERTIES_KEY) or plans["foreground_intensity_properties_by_modality"]


def list_plans_files(directory: Path) -> dict[Path, Plans]:
    """Return the content of each plans file in a preprocessed dataset. It is not validated."""
    files = {}
    for file in sorted(directory.glob("[!.]*.json")):
        with suppress(UserError):
            if isinstance(json_data := read_json(file), dict) and "configurations" in json_data:
                files[file] = json_data
    return files


def read_plans(file: Path, channel_count: int) -> Plans:
    return validate_plans(read_json(file), file, channel_count)


def validate_plans(plans: Any, file: Path, channel_count: int) -> Plans:
    """Return ``plans``, which a user may have edited, after checking the entries that preprocessing reads."""
    try:
        if sorted(plans["transpose_forward"]) != [0, 1, 2] or not plans["image_reader_writer"]:
            raise ValueError("transpose_forward must order 0, 1 and 2, and a reader must be named")
        data_by_identifier: dict[str, list[Any]] = {}
        for name in plans["configurations"]:
            configuration = resolve_configuration(plans, name)
            identifier = configuration["data_identifier"]
            _validate_spacing(configuration, name)
            if {len(configuration[key]) for key in ("normalization_schemes", "use_mask_for_norm")} != {channel_count}:
                raise ValueError(f"{name} is not for the {channel_count} channel(s) of dataset.json")
            if Path(identifier).name != identifier or identifier in ("", "..", "gt_segmentations"):
                raise ValueError(f"the data_identifier of {name} must name a directory of its own")
            data = [configuration[key] for key in _DATA_KEYS]
            if data_by_identifier.setdefault(identifier, data) != data:
                raise ValueError(f"{name} needs other data than the rest of {identifier}, so its own data_identifier")
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        reason = error if isinstance(error, ValueError) else f"an entry is missing or of the wrong type: {error}"
        raise UserError(f"{file} cannot be used: {reason}. Correct it, or delete it to plan from scratch.") from error
    return plans


def validate_prediction_plans(plans: Plans, name: str, channel_count: int) -> None:
    """Detect what would fail on every scan. Raises ValueError, or the error of a missing entry."""
    configuration = resolve_configuration(plans, name)
    required = {"dataset_name", "plans_name", *(f"resampling_fn_{kind}_kwargs" for kind in RESAMPLING_TARGETS)}
    if missing := required - plans.keys() - configuration.keys():
        raise ValueError(f"the plans lack {', '.join(sorted(missing))}")
    per_channel = (
        configuration["normalization_schemes"],
        configuration["use_mask_for_norm"],
        get_intensity_properties(plans),
    )
    if channel_count > min(map(len, per_channel)):
        raise ValueError("dataset.json has more channels than the plans")
    if [plans["transpose_forward"][axis] for axis in plans["transpose_backward"]] != [0, 1, 2]:
        raise ValueError("transpose_backward must undo transpose_forward")
    _validate_spacing(configuration, name)
    if not 0 < math.prod(configuration["patch_size"]) <= MAX_TILE_VOXELS:
        raise ValueError(f"a patch must have between 1 and {MAX_TILE_VOXELS:,} voxels")


def _validate_spacing(configuration: dict[str, Any], name: str) -> None:
    spacing = configuration["spacing"]
    # From nnU-Net 2.9, None keeps each scan's own spacing along that axis.
    is_positive = all(step is None or (isinstance(step, int | float) and step > 0) for step in spacing)
    if len(spacing) != len(configuration["patch_size"]) or len(spacing) not in (2, 3) or not is_positive:
        raise ValueError(f"{name} has the spacing {spacing}, expected a positive spacing for each axis of its patch")


def get_resampling_spacings(
    properties: Mapping[str, Any], plans: Mapping[str, Any], configuration: Mapping[str, Any]
) -> tuple[list[float], list[float]]:
    """Return the image's and the network's spacing on the transposed axes. 2D plans keep the slice spacing."""
    original = [properties["spacing"][axis] for axis in plans["transpose_forward"]]
    target = [None, *configuration["spacing"]][-3:]
    return original, [old if new is None else new for old, new in zip(original, target, strict=True)]


def compute_resampled_shape(
    properties: Mapping[str, Any], plans: Mapping[str, Any], configuration: Mapping[str, Any]
) -> list[int]:
    """Return the shape after resampling of a case that has been transposed and cropped."""
    shape = properties["shape_after_cropping_and_before_resampling"]
    old, new = get_resampling_spacings(properties, plans, configuration)
    return [round(before / after * size) for before, after, size in zip(old, new, shape, strict=True)]


def get_data_settings(plans: Plans, name: str) -> dict[str, Any]:
    """Return the entries that determine the values of a configuration's preprocessed data."""
    configuration = resolve_configuration(plans, name)
    return {key: configuration.get(key) for key in _DATA_KEYS} | _get_shared_settings(plans)


def get_model_settings(plans: Plans, name: str) -> dict[str, Any]:
    """Return the entries that training and prediction read for the configuration ``name``."""
    configuration = {"previous_stage": None} | resolve_configuration(plans, name)
    unused = ("inherits_from", "next_stage", "median_image_size_in_voxels")
    return {key: value for key, value in configuration.items() if key not in unused} | _get_shared_settings(plans)


def _get_shared_settings(plans: Plans) -> dict[str, Any]:
    shared = {key: plans.get(key) for key in ("transpose_forward", "image_reader_writer")}
    return shared | {"intensities": get_intensity_properties(plans)}


def get_windowed_channels(plans: Plans, name: str) -> list[int]:
    """Return the channels that the configuration ``name`` scales to 0..1, as a recipe does."""
    channels = []
    for channel, scheme in enumerate(resolve_configuration(plans, name)["normalization_schemes"]):
        planned = get_intensity_properties(plans)[str(channel)]
        if scheme == "CTNormalization" and planned["mean"] == planned["percentile_00_5"] and planned["std"]:
            channels.append(channel)
    return channels
