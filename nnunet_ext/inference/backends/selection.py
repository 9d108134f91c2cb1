"""Selects a model's backend, and keeps it for as long as the model exists."""

import importlib.util
import logging
import math
import os
import platform
import threading
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.ops.cpu import winograd
from nnunet_ext.inference.backends.network_builder import build_fold_ensemble, is_convertible
from nnunet_ext.inference.backends.runtimes import CPU, Backend, OpenVinoBackend, TileShape, TorchBackend
from nnunet_ext.inference.model import Model

logger = logging.getLogger(__name__)

# Converting a network takes about as long as OpenVINO saves on this many voxels.
CONVERSION_VOXELS = 2**23


@dataclass
class _CacheEntry:
    backend: Backend
    is_final: bool


class _BackendCache(threading.local):
    """A backend is not thread-safe, so each thread has its own."""

    def __init__(self) -> None:
        self.entries: WeakKeyDictionary[Model, _CacheEntry] = WeakKeyDictionary()


_cache = _BackendCache()


def get_backend(model: Model, device: torch.device, voxel_count: int = 0) -> Backend:
    """Return the backend of ``model`` on ``device``. ``voxel_count`` estimates the input that it will still process."""
    config = AccelerationConfig.resolve(device, training=False)
    shape = TileShape(model.input_channels, model.labels.num_segmentation_heads, model.configuration.patch_size)
    if model not in _cache.entries or _cache.entries[model].backend.config != config:
        _cache.entries.pop(model, None)  # Frees the previous device's memory first.
        _cache.entries[model] = _CacheEntry(TorchBackend(build_fold_ensemble(model), shape, config), device != CPU)
    entry = _cache.entries[model]
    if not entry.is_final and voxel_count >= CONVERSION_VOXELS:
        entry.is_final = True
        if has_openvino() and is_convertible(model) and not is_winograd_preferred(entry.backend):
            try:
                entry.backend = OpenVinoBackend(build_fold_ensemble(model), shape, config)
            except Exception as error:  # The converters have their own exception types, and torch does the same work.
                logger.warning("Using torch, since OpenVINO failed: %s", str(error).strip().partition("\n")[0])
    return entry.backend


def has_openvino() -> bool:
    """Return whether OpenVINO is installed on an x86 CPU, the only architecture on which it was measured."""
    return platform.machine() in ("x86_64", "AMD64") and importlib.util.find_spec("openvino") is not None


def is_winograd_preferred(backend: Backend) -> bool:
    """Return whether the CPU has only AVX2 and Winograd serves a 3D network's finest stage. Then torch is faster."""
    layers = [layer for layer in backend.ensemble.modules() if isinstance(layer, torch.nn.Conv3d)]
    finest = [layer for layer in layers if layer.out_channels == layers[0].out_channels]
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2" or os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"
    return is_avx2 and any(winograd.is_winograd_faster(layer, math.prod(backend.shape.patch_size)) for layer in finest)
