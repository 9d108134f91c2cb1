"""Times a few steps of one trainer. It runs in its own process, which isolates its peak memory and its crashes."""

import contextlib
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.inference_check import find_logit_mismatch
from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.acceleration.verdict import create_test_input
from nnunet_ext.trainers.callbacks.run_metadata import get_peak_memory
from nnunet_ext.trainers.registry import find_trainer
from nnunet_ext.upstream.training import unwrap_module
from nnunet_ext.utils.cpu_count import get_thread_limit


@dataclass(frozen=True)
class TimingConfig:
    """With ``has_data``, the dataset of the plans is preprocessed, and the data loader is timed too."""

    trainer: str
    plans: dict[str, Any]
    configuration: str
    dataset_json: dict[str, Any]
    device: str
    has_data: bool


@dataclass(frozen=True)
class Timing:
    """The measurements of one trainer.

    Attributes:
        step_seconds: A training step on a batch that is already on the device.
        tile_seconds: One tile, as ``nnUNetv2_predict`` runs it.
        peak_bytes: The peak memory in training.
        mismatch: How the logits deviate more from float32 than those of torch's own layers do, or None.
        loader_step_seconds: A training step that waits for the data loader, or None without a dataset.
        step_count: The length of the trainer's complete run.
        verdict: The result of the check before training on a GPU, or None.
    """

    step_seconds: float
    tile_seconds: float
    peak_bytes: int
    mismatch: str | None
    loader_step_seconds: float | None
    step_count: int
    verdict: str | None


def time_trainer(config: TimingConfig) -> Timing:
    device = torch.device(config.device)
    torch.set_num_threads(get_thread_limit() if device.type == "cpu" else 1)
    torch.backends.cudnn.benchmark = True  # as in nnUNetv2_train
    with tempfile.TemporaryDirectory() as temp_directory, contextlib.redirect_stdout(io.StringIO()):
        trainer = _initialize_trainer(config, device, Path(temp_directory))
        with getattr(trainer, "retain_memory", contextlib.nullcontext)():
            batch = _create_batch(trainer)
            if device.type == "cuda":  # The first step's peak is cuDNN's search for algorithms.
                trainer.train_step(batch)
                torch.cuda.reset_peak_memory_stats()
            step_seconds = _measure_seconds(lambda: trainer.train_step(batch), device)
            peak_bytes = get_peak_memory(device)
            loader_step_seconds = _measure_loader_step_seconds(trainer) if config.has_data else None
    trainer.set_deep_supervision_enabled(False)
    trainer.optimizer.zero_grad()
    network, tile = unwrap_module(trainer.network).eval(), batch["data"][:1]
    with torch.inference_mode(), torch.autocast("cuda") if device.type == "cuda" else contextlib.nullcontext():
        tile_seconds = _measure_seconds(lambda: network(tile), device)
        mismatch = _find_mismatch(network, trainer.acceleration, tile) if hasattr(trainer, "acceleration") else None
    step_count = getattr(trainer, "steps", None) or trainer.num_epochs * trainer.num_iterations_per_epoch
    verdict = trainer.verdict.describe() if device.type == "cuda" and getattr(trainer, "verdict", None) else None
    return Timing(step_seconds, tile_seconds, peak_bytes, mismatch, loader_step_seconds, step_count, verdict)


def _initialize_trainer(config: TimingConfig, device: torch.device, temp_directory: Path) -> Any:
    os.environ["nnUNet_results"] = str(temp_directory)
    if not config.has_data:
        os.environ["nnUNet_preprocessed"] = str(temp_directory)
    plans = config.plans | {"continue_training": False}
    trainer = find_trainer(config.trainer)(plans, config.configuration, "all", config.dataset_json, device)
    if not config.has_data:
        Path(trainer.preprocessed_dataset_folder).mkdir(parents=True)
        Path(trainer.preprocessed_dataset_folder, "unused.b2nd").touch()  # nnU-Net infers the format from the files.
    trainer.initialize()
    return trainer


def _create_batch(trainer: Any) -> dict[str, Any]:
    patch_size, labels, device = trainer.configuration_manager.patch_size, trainer.label_manager, trainer.device
    images = create_test_input((trainer.batch_size, trainer.num_input_channels, *patch_size), device)
    channel_count = labels.num_segmentation_heads + labels.has_ignore_label if labels.has_regions else 1

    def create_target(scale: list[float]) -> Tensor:
        size = [round(length * factor) for length, factor in zip(patch_size, scale, strict=True)]
        values = torch.randint(2, (len(images), channel_count, *size), dtype=torch.int16, device=device)
        return values.bool() if labels.has_regions else values

    scales = trainer._get_deep_supervision_scales()
    return {
        "data": images,
        "target": list(map(create_target, scales)) if scales else create_target([1] * len(patch_size)),
    }


def _measure_loader_step_seconds(trainer: Any) -> float:
    """Return the mean step with the trainer's own loader, after its prefetched batches are consumed."""
    loader = trainer.get_dataloaders()[0]
    warmup_count, call_count = (30, 60) if trainer.device.type == "cuda" else (0, 2)
    next(loader)
    for count in warmup_count, call_count:
        seconds = _time_calls(lambda: trainer.train_step(next(loader)), count, trainer.device)
    return seconds / call_count


def _find_mismatch(network: nn.Module, config: AccelerationConfig, tile: Tensor) -> str | None:
    return find_logit_mismatch(config, tile, lambda candidate, x: accelerate_network(network, candidate)(x))


def _measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the median time of a call. A GPU runs several calls between synchronizations, as it does in training."""
    call_count, repeat_count = (1, 2) if device.type == "cpu" else (6, 5)
    times = [_time_calls(function, call_count, device) for _ in range(1 + repeat_count)]
    return statistics.median(times[1:]) / call_count


def _time_calls(function: Callable[[], object], call_count: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start
