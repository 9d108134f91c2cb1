"""nnU-Net's preprocessing as a stream: the scan's own voxels go to the device, which normalizes and resamples them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from nnunet_ext.datasets.case_preprocessing import find_nonzero_box, preprocess_case
from nnunet_ext.formats.plans import compute_resampled_shape, get_intensity_properties, get_resampling_spacings
from nnunet_ext.imaging.input_validation import MAX_VOXELS
from nnunet_ext.imaging.resampling import Resampler, create_planned_resampler
from nnunet_ext.inference.sliding_window.slab_stream import SlabStream, get_slab_elements
from nnunet_ext.utils.errors import UserError

_MIN_STD = 1e-8
_MIN_SLAB_VOXELS = 2**23  # A cubic slab reads 28 additional slices, so thin slabs would repeat much work.
_UPLOADED_DTYPES = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.float32)


class Normalization(NamedTuple):
    """Clips to ``low``..``high``, subtracts ``mean`` and divides by ``std``."""

    mean: float = 0.0
    std: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    def normalize_values(self, values: torch.Tensor) -> torch.Tensor:
        """Normalize float32 ``values`` in place."""
        return values.clamp_(self.low, self.high).sub_(self.mean).div_(max(self.std, _MIN_STD))


@dataclass(frozen=True)
class PreparedScan:
    """A transposed and cropped scan, with the constants of the preprocessing that remains."""

    channels: list[np.ndarray]
    """(z, y, x) each. For a cascade, the last one is the mask of the previous stage."""
    normalizations: list[Normalization]
    resampler: Resampler
    bounds: list[np.ndarray]
    """``Resampler.compute_bounds`` of each channel before normalization. Empty unless the resampling is cubic."""
    properties: dict[str, Any]
    """nnU-Net's properties of the case."""

    def stream_input(self, device: torch.device) -> SlabStream:
        """Return the network's input (channel, z, y, x)."""
        return SlabStream(self._iter_slabs(device), (len(self.channels), *self.resampler.shape), device)

    def _iter_slabs(self, device: torch.device) -> Iterator[torch.Tensor]:
        voxel_count = max(get_slab_elements(device) // (2 * len(self.channels)), _MIN_SLAB_VOXELS)
        for rows in self.resampler.split_rows(voxel_count):
            yield torch.stack([self._compute_slab(index, rows, device) for index in range(len(self.channels))])

    def _compute_slab(self, index: int, rows: slice, device: torch.device) -> torch.Tensor:
        normalize = self.normalizations[index].normalize_values
        source = normalize(_copy_to_device(self.channels[index][self.resampler.get_source_rows(rows)], device))
        slab = self.resampler.resample_slab(source, rows, torch)
        return slab.clamp_(*normalize(_copy_to_device(self.bounds[index][:, rows], device))) if self.bounds else slab


def prepare_scan(
    channels: Sequence[np.ndarray] | np.ndarray,
    properties: Mapping[str, Any],
    previous: np.ndarray | None,
    plans: Mapping[str, Any],
    configuration: Mapping[str, Any],
) -> PreparedScan:
    """Do the part of the preprocessing that needs the complete scan. The result keeps views of ``channels``.

    Cascades, masked normalization and unusual resamplers are preprocessed completely on the host.
    """
    old_spacing, new_spacing = get_resampling_spacings(properties, plans, configuration)
    if channels[0].size * math.prod(old_spacing) / math.prod(new_spacing) > MAX_VOXELS:
        raise UserError(
            f"With spacing={np.round(old_spacing, 4)} mm, the scan would exceed the limit of {MAX_VOXELS:,} voxels at "
            f"the model's {np.round(new_spacing, 4)} mm. Check that the spacing is in millimeters, or crop the scan."
        )
    arrays = [
        (channel if channel.dtype in _UPLOADED_DTYPES else channel.astype(np.float32)).transpose(
            plans["transpose_forward"]
        )
        for channel in channels
    ]
    box = find_nonzero_box(arrays)[0]
    properties = {
        **properties,
        "shape_before_cropping": arrays[0].shape,
        "bbox_used_for_cropping": [[side.start, side.stop] for side in box],
        "shape_after_cropping_and_before_resampling": arrays[0][box].shape,
    }
    arrays, shape = [array[box] for array in arrays], compute_resampled_shape(properties, plans, configuration)
    resampler = create_planned_resampler(configuration, "data", arrays[0].shape, shape, old_spacing, new_spacing)
    if previous is None and resampler and min(shape) > 0:
        normalizations = [_get_normalization(array, index, plans, configuration) for index, array in enumerate(arrays)]
        if all(normalizations):
            bounds = [resampler.compute_bounds(array) for array in arrays if resampler.order > 1]
            return PreparedScan(arrays, list(filter(None, normalizations)), resampler, bounds, properties)
    data, seg = np.stack(list(channels), dtype=np.float32), None if previous is None else previous[None]
    data, seg, properties = preprocess_case(data, seg, properties, plans, configuration, overwrite=True)
    arrays = [*data, *([] if seg is None else seg)]
    return PreparedScan(arrays, [Normalization()] * len(arrays), Resampler(shape, shape, 0), [], properties)


def _get_normalization(
    array: np.ndarray, index: int, plans: Mapping[str, Any], configuration: Mapping[str, Any]
) -> Normalization | None:
    """Return the constants for the channel ``index``, or None if its scheme is not a clip and an affine map."""
    match configuration["normalization_schemes"][index]:
        case "CTNormalization":
            statistics = get_intensity_properties(plans)[str(index)]
            return Normalization(*(statistics[key] for key in ("mean", "std", "percentile_00_5", "percentile_99_5")))
        case "ZScoreNormalization" if not configuration["use_mask_for_norm"][index]:
            mean = array.mean(dtype=np.float64)
            variance = sum(np.square(plane - mean).sum() for plane in array) / array.size
            return Normalization(float(mean), math.sqrt(variance))
        case "NoNormalization":
            return Normalization()
    return None


def _copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy ``array`` to ``device`` in its own dtype and axis directions, and convert it there to contiguous float32."""
    reversed_axes = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    tensor = torch.tensor(np.flip(array, reversed_axes), device=device).float()
    return (tensor.flip(reversed_axes) if reversed_axes else tensor).contiguous()
