"""The network that nnU-Net's rules give for a patch: its depth, strides and kernels."""

import itertools
import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from nnunet_ext.upstream.preprocessing_components import MIN_FEATURE_MAP_SIZE, compute_topology
from nnunet_ext.utils.errors import UserError

Configuration = dict[str, Any]
_MIN_STAGE_COUNT = 3  # With two, nnU-Net's deep supervision gives its only output a weight of 0.
_MAX_WIDTH = {2: 512, 3: 320}  # nnU-Net's limit on the channels of a stage, by the number of axes
_SMALL_PATCH_FRACTION = 0.25  # Below this fraction of the median image, nnU-Net takes Dice over the batch.


def replace_patch_size(
    configuration: Configuration, patch: Sequence[int], max_stage_count: int | None = None
) -> Configuration:
    """Return a copy with ``patch`` and the stages that follow from it. Added stages repeat the last blocks."""
    spacing, result = configuration["spacing"], deepcopy(configuration)
    if not is_valid_patch(spacing, patch):
        nearest = " ".join(map(str, find_nearest_patch(spacing, patch)))
        raise UserError(
            f"nnU-Net cannot halve a patch of {' '.join(map(str, patch))} evenly down to its bottleneck, in "
            f"{_MIN_STAGE_COUNT} stages or more. The nearest that it can is --patch {nearest}."
        )
    strides, kernels, _ = compute_topology(spacing, patch)
    stage_count, network = min(len(strides), max_stage_count or len(strides)), result["architecture"]["arch_kwargs"]
    network |= {
        "n_stages": stage_count,
        "kernel_sizes": [*map(list, kernels[: stage_count - 1]), [3] * len(patch)],
        "strides": [*map(list, strides[:stage_count])],
    }
    for key in network.keys() & {"n_conv_per_stage", "n_blocks_per_stage", "n_conv_per_stage_decoder"}:
        count = stage_count - 1 if key.endswith("decoder") else stage_count
        network[key] = [*network[key], *network[key][-1:] * count][:count]
    result["patch_size"] = list(patch)
    # A small patch often contains no foreground, which leaves a sample's own Dice undefined.
    result["batch_dice"] |= math.prod(patch) < _SMALL_PATCH_FRACTION * math.prod(result["median_image_size_in_voxels"])
    return replace_width(result, network["features_per_stage"][0])


def replace_width(configuration: Configuration, width: int) -> Configuration:
    """Return a copy with ``width`` channels in the first stage, doubled in each further one up to nnU-Net's limit."""
    result, max_width = deepcopy(configuration), max(width, _MAX_WIDTH[len(configuration["patch_size"])])
    network = result["architecture"]["arch_kwargs"]
    network["features_per_stage"] = [min(width * 2**stage, max_width) for stage in range(network["n_stages"])]
    return result


def is_valid_patch(spacing: Sequence[float], patch: Sequence[int]) -> bool:
    strides, _, padded = compute_topology(spacing, patch)
    return len(strides) >= _MIN_STAGE_COUNT and padded == list(patch)


def find_nearest_patch(spacing: Sequence[float], patch: Sequence[int]) -> list[int]:
    """Return the valid patch size with the smallest relative difference from ``patch``."""

    def list_nearby_sizes(length: int) -> set[int]:
        steps = [2**exponent for exponent in range(12)]
        return {max(1, round_size(length / step)) * step for step in steps for round_size in (math.floor, math.ceil)}

    def compute_distance(other: Sequence[int]) -> tuple[float, Sequence[int]]:
        return sum(abs(math.log(a / b)) for a, b in zip(other, patch, strict=True)), other

    candidates = sorted(itertools.product(*map(list_nearby_sizes, patch)), key=compute_distance)
    return list(next(candidate for candidate in candidates if is_valid_patch(spacing, candidate)))


def find_smaller_patch(configuration: Configuration) -> list[int] | None:
    """Return the next valid patch, shorter on the axis that covers most of the median image, or None."""
    patch, image = list(configuration["patch_size"]), configuration["median_image_size_in_voxels"]
    for axis in sorted(range(len(patch)), key=lambda axis: -patch[axis] / image[axis]):
        for length in range(patch[axis] - 1, MIN_FEATURE_MAP_SIZE - 1, -1):
            shorter = [*patch[:axis], length, *patch[axis + 1 :]]
            if is_valid_patch(configuration["spacing"], shorter):
                return shorter
    return None
