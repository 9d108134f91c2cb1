"""Preprocessing of one case in memory, with the result of nnU-Net's ``DefaultPreprocessor.run_case_npy``.

Arrays have the axes (channel, z, y, x) of nnU-Net's readers. ``plans`` is the content of a plans file, and
``configuration`` is one of its configurations with inheritance resolved. This module imports no torch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import cc3d
import numpy as np

from nnunet_ext.formats.plans import compute_resampled_shape, get_intensity_properties, get_resampling_spacings
from nnunet_ext.imaging.input_validation import MAX_VOXELS
from nnunet_ext.imaging.masks import find_bounding_box
from nnunet_ext.imaging.resampling import create_planned_resampler
from nnunet_ext.upstream.preprocessing_components import find_preprocessing_component
from nnunet_ext.utils.errors import UserError

OUTSIDE_LABEL = -1  # nnU-Net's label for the zeros around an image


def preprocess_case(
    data: np.ndarray,
    seg: np.ndarray | None,
    properties: Mapping[str, Any],
    plans: Mapping[str, Any],
    configuration: Mapping[str, Any],
    *,
    overwrite: bool = False,
) -> tuple[np.ndarray, np.ndarray | None, dict[str, Any]]:
    """Transpose, crop, normalize and resample. Return the image, the labels if ``seg`` is given, and the properties.

    With ``overwrite``, a float32 ``data`` is normalized in place, which saves a copy of it. The properties lack the
    entries for sampling training patches.
    """
    axes = [0, *(axis + 1 for axis in plans["transpose_forward"])]
    data = data.transpose(axes)
    shape_before_cropping = data.shape[1:]
    box, nonzero = find_nonzero_box(data)
    crop = (slice(None), *box)
    labels = None
    if seg is not None or any(configuration["use_mask_for_norm"]):
        labels = (
            np.zeros((1, *nonzero.shape), np.int8)
            if seg is None
            else _convert_to_small_dtype(seg.transpose(axes)[crop])
        )
        labels[(labels == 0) & _find_outside_zeros(nonzero)] = OUTSIDE_LABEL
    del nonzero
    data = data[crop].astype(np.float32, copy=not overwrite)

    intensities = get_intensity_properties(plans)
    for channel, image in enumerate(data):
        scheme = find_preprocessing_component("normalization", configuration["normalization_schemes"][channel])
        normalizer = scheme(configuration["use_mask_for_norm"][channel], intensities[str(channel)])
        data[channel] = normalizer.run(image, None if labels is None else labels[0])

    properties = {
        **properties,
        "shape_before_cropping": shape_before_cropping,
        "bbox_used_for_cropping": [[extent.start, extent.stop] for extent in box],
        "shape_after_cropping_and_before_resampling": data.shape[1:],
    }
    old_spacing, new_spacing = get_resampling_spacings(properties, plans, configuration)
    shape = compute_resampled_shape(properties, plans, configuration)
    if not 0 < math.prod(shape) <= MAX_VOXELS:
        size = "thinner than a voxel" if min(shape) < 1 else f"more than the limit of {MAX_VOXELS:,} voxels"
        raise UserError(
            f"{data.shape[1:]} voxels of {np.round(old_spacing, 4).tolist()} mm would be {size} at the plans' "
            f"{np.round(new_spacing, 4).tolist()} mm. Check that the image's spacing is in millimeters."
        )
    data = resample_channels(data, configuration, "data", shape, old_spacing, new_spacing)
    if seg is None or labels is None:
        return data, None, properties
    return (
        data,
        _convert_to_small_dtype(resample_channels(labels, configuration, "seg", shape, old_spacing, new_spacing)),
        properties,
    )


def resample_channels(
    array: np.ndarray,
    configuration: Mapping[str, Any],
    kind: Literal["data", "seg", "probabilities"],
    shape: Sequence[int],
    old_spacing: Sequence[float],
    new_spacing: Sequence[float],
) -> np.ndarray:
    """Resample all channels to ``shape``, as the configuration's ``resampling_fn_<kind>`` does."""
    resampler = create_planned_resampler(configuration, kind, array.shape[1:], shape, old_spacing, new_spacing)
    if resampler is None:
        name, options = configuration[f"resampling_fn_{kind}"], configuration[f"resampling_fn_{kind}_kwargs"]
        function = find_preprocessing_component("resampling", name)
        return np.asarray(function(array, shape, old_spacing, new_spacing, **options))
    if array.shape[1:] == resampler.shape:
        return array
    result = np.empty((len(array), *resampler.shape), array.dtype if kind == "seg" else np.float32)
    for channel, out in zip(array, result, strict=True):
        if kind == "seg":
            out[:] = resampler.resample_labels(channel)
        else:
            resampler.resample_values(np.ascontiguousarray(channel), out)
    return result


def find_nonzero_box(data: Sequence[np.ndarray] | np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return the box around the voxels that are nonzero in any channel (or the full image), and their mask in it."""
    nonzero = data[0] != 0
    for channel in data[1:]:
        nonzero |= channel != 0
    box = find_bounding_box(nonzero) or tuple(slice(0, length) for length in nonzero.shape)
    return box, nonzero[box]


def _find_outside_zeros(nonzero: np.ndarray) -> np.ndarray:
    """Return the mask of the zero voxels that are 6-connected to the border."""
    zero = np.ascontiguousarray(~nonzero)
    faces = [(*[slice(None)] * axis, end) for axis in range(3) for end in (0, -1)]
    if not any(zero[face].any() for face in faces):
        return np.zeros(zero.shape, bool)
    components, count = cc3d.connected_components(zero, connectivity=6, return_N=True)
    reaches_border = np.zeros(count + 1, bool)
    for face in faces:
        reaches_border[components[face]] = True
    zero[zero] = reaches_border[components[zero]]
    return zero


def _convert_to_small_dtype(labels: np.ndarray) -> np.ndarray:
    return labels.astype(np.int16 if labels.max() > 127 else np.int8, order="C")
