"""Computes the mask of one scan that is in memory."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from nnunet_ext.acceleration.allocator import retain_heap_memory
from nnunet_ext.acceleration.devices import select_device
from nnunet_ext.inference.backends.runtimes import CPU
from nnunet_ext.inference.backends.selection import get_backend
from nnunet_ext.inference.model import Model
from nnunet_ext.inference.postprocessing import fill_holes, keep_largest_component
from nnunet_ext.inference.settings import Settings
from nnunet_ext.inference.sliding_window.agreement import PassAgreement
from nnunet_ext.inference.sliding_window.input_resampling import PreparedScan, prepare_scan
from nnunet_ext.inference.sliding_window.logit_resampling import convert_logits_to_mask
from nnunet_ext.inference.sliding_window.slab_stream import SlabStream
from nnunet_ext.inference.sliding_window.tiles import Tiling
from nnunet_ext.inference.sliding_window.window import SlidingWindow
from nnunet_ext.utils.progress import track_progress

logger = logging.getLogger(__name__)

HEAP_REUSE_VOXELS = 2**18  # For fewer, returning the memory after each case costs more than reusing it saves.
PROGRESS_VOXELS = 2**24
_DEVICE_LIMIT_PATTERN = re.compile("out of memory|ALLOC_FAILED|not supported on MPS")


class _Placement(NamedTuple):
    """Where the network and the other steps run. Without a ``batch_size``, the backend selects one."""

    network_device: torch.device
    accumulator_device: torch.device
    batch_size: int | None = None

    def __str__(self) -> str:
        batch_size = self.batch_size or "auto"
        return f"device={self.network_device}, accumulator_device={self.accumulator_device}, batch_size={batch_size}"


class Predictor:
    """Segments arrays (channel, z, y, x) that are ordered as the model's reader returns them.

    Args:
        model: The result of ``load_model``.
        settings: How to predict.

    Raises:
        UserError: ``settings.device`` is not available.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.device = model, settings, select_device(settings.device)
        self._mirror_axes = model.mirror_axes if settings.mirror and not settings.fast else ()

    def prepare(
        self,
        data: np.ndarray | Sequence[np.ndarray],
        properties: Mapping[str, Any],
        previous: np.ndarray | None = None,
    ) -> PreparedScan:
        """Crop a scan and compute its normalization constants. This may run in another thread than ``segment``.

        Args:
            data: The channels (z, y, x). They are not copied, so they must not change before ``segment`` returns.
            properties: nnU-Net's properties of the scan, with at least its ``spacing`` (z, y, x) in millimeters.
            previous: For a cascade, the mask (z, y, x) of the previous stage.

        Returns:
            The argument of ``segment``.

        Raises:
            UserError: The scan would be too large at the model's spacing.
        """
        return prepare_scan(data, properties, previous, self.model.plans.plans, self.model.configuration.configuration)

    def segment(
        self,
        prepared: PreparedScan,
        probabilities: Sequence[np.ndarray] | None = None,
        temp_directory: Path | None = None,
    ) -> np.ndarray:
        """Run the network over a scan.

        Args:
            prepared: The result of ``prepare``.
            probabilities: Arrays of zeros (z, y, x), one for each class, that receive its probabilities.
            temp_directory: For sums that do not fit in memory. By default the system's.

        Returns:
            The mask (z, y, x), before post-processing.

        Raises:
            UserError: The weights do not fit the network, or its output is not finite.
        """
        return segment_jointly([(self, prepared)], probabilities, temp_directory)[0]

    def postprocess(self, mask: np.ndarray, include_model_steps: bool = True) -> None:
        """Apply the model's own steps, and then those of the settings, to ``mask`` (z, y, x) in place."""
        if include_model_steps and self.settings.model_postprocessing:
            for labels in self.model.largest_only:
                keep_largest_component(mask, labels, connectivity=26)
        if self.settings.largest_component:
            keep_largest_component(mask, self.model.labels.foreground_labels, connectivity=6)
        if self.settings.fill_holes:
            fill_holes(mask)

    def warm_up(self) -> None:
        """Build the backend, and on CUDA run one batch, which loads the libraries and kernels."""
        try:
            backend = get_backend(self.model, self.device)
            if self.device.type == "cuda":
                shape = (backend.select_batch_size(), backend.shape.channel_count, *backend.shape.patch_size)
                with torch.inference_mode():
                    next(backend(torch.zeros(shape, device=self.device)))
        except RuntimeError as error:
            if not _is_device_limit(error):  # Otherwise the first case finds a placement that works.
                raise

    def _create_tiling(self, prepared: PreparedScan) -> Tiling:
        patch_size = self.model.configuration.patch_size
        return Tiling(prepared.resampler.shape, patch_size, self.settings.step_size, self.settings.fast)

    def _count_voxels(self, tiling: Tiling) -> int:
        """Return the number of voxels that each fold must process."""
        return 2 ** len(self._mirror_axes) * tiling.required_count * math.prod(tiling.tile)

    def _create_window(
        self, prepared: PreparedScan, tiling: Tiling, placement: _Placement, remaining_case_count: int
    ) -> SlidingWindow:
        backend = get_backend(self.model, placement.network_device, self._count_voxels(tiling) * remaining_case_count)
        labels, pass_count = self.model.labels, backend.output_count * 2 ** len(self._mirror_axes)

        def run_cascade(tiles: torch.Tensor) -> Iterator[torch.Tensor]:
            one_hot = [tiles[:, -1:] == label for label in labels.foreground_labels]
            return backend(torch.cat([tiles[:, :-1], *one_hot], 1))

        return SlidingWindow(
            prepared.stream_input(placement.accumulator_device),
            run_cascade if self.model.configuration.previous_stage_name else backend,
            placement.batch_size or backend.select_batch_size(),
            tiling,
            self._mirror_axes,
            labels.has_regions,
            backend.head,
            PassAgreement(pass_count, labels.has_regions) if pass_count > 1 else None,
        )


def segment_jointly(
    members: Sequence[tuple[Predictor, PreparedScan]],
    probabilities: Sequence[np.ndarray] | None = None,
    temp_directory: Path | None = None,
    remaining_case_count: int = 1,
) -> tuple[np.ndarray, list[dict[str, float]]]:
    """Return the mask for the members' mean probabilities, and each member's agreement between passes by label name.

    The members advance together slab by slab, so their scans must have the same order of axes. A GPU that runs out of
    memory is retried with a smaller load, and then replaced by the CPU.
    """
    device, settings = members[0][0].device, members[0][0].settings
    tilings = [predictor._create_tiling(prepared) for predictor, prepared in members]
    voxel_count = sum(predictor._count_voxels(tiling) for (predictor, _), tiling in zip(members, tilings, strict=True))

    def run_windows(placement: _Placement) -> tuple[np.ndarray, list[dict[str, float]]]:
        tile_count = sum(tiling.tile_count for tiling in tilings)
        on_tile = _create_progress_callback(tile_count) if voxel_count >= PROGRESS_VOXELS else lambda: None
        windows, streams = [], []
        for (predictor, prepared), tiling in zip(members, tilings, strict=True):
            windows.append(window := predictor._create_window(prepared, tiling, placement, remaining_case_count))
            window.temp_directory, window.member_count, window.on_tile = temp_directory, len(members), on_tile
            shape = (predictor.model.labels.num_segmentation_heads, *prepared.resampler.shape)
            streams.append((predictor.model, SlabStream(window.iter_logits(), shape, placement.accumulator_device)))
        reuses_heap = placement.network_device == CPU and voxel_count >= HEAP_REUSE_VOXELS
        with torch.inference_mode(), retain_heap_memory() if reuses_heap else nullcontext():
            mask = convert_logits_to_mask(streams, members[0][1].properties, probabilities)
        if skipped_count := sum(window.skipped_count for window in windows):
            logger.info("Skipped %d of %d tiles.", skipped_count, tile_count)
        return mask, [
            _map_scores_to_labels(model, each.agreement) for (model, _), each in zip(streams, windows, strict=True)
        ]

    placements = [_Placement(CPU, CPU)]
    if device != CPU:
        placements[:0] = [_Placement(device, device if settings.sums_on_device else CPU), _Placement(device, CPU, 1)]
    for placement, fallback in pairwise(placements):
        try:
            return run_windows(placement)
        except RuntimeError as error:
            if not _is_device_limit(error):
                raise
            reason = str(error).partition("\n")[0]
            logger.warning("Inference failed with %s: %s Retrying with %s.", placement, reason, fallback)
        torch.cuda.empty_cache()
    return run_windows(placements[-1])


def _map_scores_to_labels(model: Model, agreement: PassAgreement | None) -> dict[str, float]:
    scores, labels = agreement.compute_dice() if agreement else {}, model.dataset.labels
    channels = {
        name: index if labels.has_regions else values[0]
        for index, (name, values) in enumerate(labels.structures.items())
    }
    return {name: scores[channel] for name, channel in channels.items() if channel in scores}


def _is_device_limit(error: RuntimeError) -> bool:
    return isinstance(error, NotImplementedError) or bool(_DEVICE_LIMIT_PATTERN.search(str(error)))


def _create_progress_callback(tile_count: int) -> Callable[[], object]:
    steps = track_progress(range(tile_count), "Tiles", tile_count)
    next(steps)
    return lambda: next(steps, None)
