"""nnU-Net's normalization schemes, resampling functions and rules for a network's topology. Imports no torch."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import nnunetv2
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props
from nnunetv2.preprocessing.normalization import default_normalization_schemes
from nnunetv2.preprocessing.normalization.map_channel_name_to_normalization import get_normalization_scheme
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class

from nnunet_ext.utils.errors import UserError

MIN_FEATURE_MAP_SIZE = 4


def get_default_normalization(channel_name: str) -> str:
    """Return the name of the normalization scheme that nnU-Net's planner gives a channel."""
    return get_normalization_scheme(channel_name).__name__


@cache
def find_preprocessing_component(package: Literal["normalization", "resampling"], name: str) -> Any:
    """Return the normalization class or the resampling function that plans call ``name``."""
    if package == "normalization" and hasattr(default_normalization_schemes, name):
        return getattr(default_normalization_schemes, name)
    directory = Path(nnunetv2.__path__[0], "preprocessing", package)
    component = recursive_find_python_class(str(directory), name, f"nnunetv2.preprocessing.{package}")
    if component is None:
        raise UserError(f"The plans name the {package} {name}, which is not in {directory}. Install it there.")
    return component


def compute_topology(spacing: Sequence[float], patch: Sequence[int]) -> tuple[Any, Any, list[int]]:
    """Return each stage's strides, each stage's kernel size, and ``patch`` padded to a multiple of the strides."""
    _, strides, kernels, padded, _ = get_pool_and_conv_props(spacing, patch, MIN_FEATURE_MAP_SIZE, max_numpool=99)
    return strides, kernels, list(padded)
