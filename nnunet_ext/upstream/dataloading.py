"""nnU-Net's preprocessed datasets and its sampling of training patches, under every supported release."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.utils.global_state import override_mapping_item

WORKER_COUNT_ENV_VAR = "nnUNet_n_proc_DA"
# Opening a small case takes longer than cropping it, so each process caches such cases, decompressed.
_MAX_CACHED_CASE_BYTES, _MAX_CACHE_BYTES = 2**21, 2**28


def get_upstream_worker_count() -> int:
    """Return the number of data workers that nnU-Net would start."""
    return get_allowed_n_proc_DA()


def create_upstream_loaders(get_dataloaders: Callable[[], Sequence[Any]]) -> tuple[Any, Any]:
    """Return the training and validation loaders of ``nnUNetTrainer.get_dataloaders``, without its unseeded workers."""
    with override_mapping_item(os.environ, WORKER_COUNT_ENV_VAR, "0"):
        training, validation = get_dataloaders()
    return training.data_loader, validation.data_loader


def is_upstream_loader(loader: object) -> bool:
    """Return whether ``loader`` is nnU-Net's own. A subclass may sample differently."""
    return type(loader) is nnUNetDataLoader


def load_case_arrays(dataset: Any, key: str) -> tuple[Any, Any, Any]:
    """Open a case: its image (channel, z, y, x), labels (1, z, y, x) and previous-stage labels (z, y, x) or None."""
    return dataset.load_case(key)[:3]


class CaseWindow(NamedTuple):
    """The box that nnU-Net would crop from a case. ``start`` (z, y, x) may be outside the case."""

    image: Any  # (channel, z, y, x)
    label_maps: list[Any]  # the labels (1, z, y, x), and in a cascade those of the previous stage (z, y, x)
    start: list[int]
    shape: list[int]


class WindowSampler:
    """Samples cases and windows with the methods, and so with the random numbers, of an ``nnUNetDataLoader``."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._cache: dict[str, Sequence[Any]] = {}
        self._cache_bytes = 0
        self.batch_size: int = loader.batch_size
        self.window_shape = [int(size) for size in loader.patch_size]  # The first size is 1 in 2D.
        self.is_2d: bool = loader.patch_size_was_2d

    def count_channels(self) -> int:
        """Return the number of channels of the preprocessed images."""
        return self._load_case(self._loader.indices[0])[0].shape[0]

    def sample_keys(self) -> Sequence[str]:
        """Sample the case identifiers of a batch."""
        return self._loader.get_indices()

    def sample_window(self, sample_index: int, key: str) -> CaseWindow:
        """Sample a window of the case ``key``. The ``sample_index`` in the batch decides on foreground oversampling."""
        force_foreground = self._loader.get_do_oversample(sample_index)
        image, labels, previous_labels, *properties = self._load_case(key)
        if IS_NNUNET_2_9:
            start, _ = self._loader.get_bbox(key, image.shape[1:], force_foreground)
        else:
            start, _ = self._loader.get_bbox(image.shape[1:], force_foreground, properties[0]["class_locations"])
        label_maps = [labels] if previous_labels is None else [labels, previous_labels]
        return CaseWindow(image, label_maps, [int(index) for index in start], self.window_shape)

    def _load_case(self, key: str) -> Sequence[Any]:
        if key in self._cache:
            return self._cache[key]
        dataset = self._loader._data
        case = dataset.load_case(key)
        if type(dataset) is not nnUNetDatasetBlosc2:  # A subclass may return different values on each call.
            return case
        arrays = [array for array in case[:3] if array is not None]
        locations = [array for properties in case[3:] for array in properties["class_locations"].values()]
        byte_count = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        byte_count += sum(np.asarray(array).nbytes for array in locations)
        if byte_count <= min(_MAX_CACHED_CASE_BYTES, _MAX_CACHE_BYTES - self._cache_bytes):
            case = self._cache[key] = [*(None if array is None else array[:] for array in case[:3]), *case[3:]]
            self._cache_bytes += byte_count
        return case
