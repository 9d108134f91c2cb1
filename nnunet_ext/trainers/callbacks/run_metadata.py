"""``run.json``: the resolved settings of a fold's training, and its resource usage."""

import platform
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext import __version__
from nnunet_ext.trainers.callbacks.interface import Callback
from nnunet_ext.trainers.optimizers import get_reference_rate
from nnunet_ext.upstream.training import unwrap_module
from nnunet_ext.utils.files import write_json

RUN_METADATA_FILE = "run.json"
_LOSS_DESCRIPTIONS = {
    "DC_and_CE_loss": "Dice + cross-entropy",
    "DC_and_BCE_loss": "Dice + binary cross-entropy",
    "CrossEntropySquaredDice": "squared Dice + cross-entropy",
    "SmoothDice": "smoothed Dice",
    "FocalDice": "focal + log-cosh Dice",
    "WeightedCrossEntropy": "weighted cross-entropy",
    "WeightedCrossEntropyDice": "Dice + weighted cross-entropy",
    "TrueRatioCrossEntropy": "cross-entropy weighted by the class ratios",
}


class RunMetadataWriter(Callback):
    """Writes the file on rank 0, at the start and with each checkpoint."""

    def __init__(self) -> None:
        self._last_write_time: float | None = None

    def on_checkpoint_save(self, trainer: nnUNetTrainer) -> None:
        if trainer.rank != 0:
            return
        now, progress, device = time.monotonic(), trainer.progress, trainer.device
        progress.training_seconds += now - (self._last_write_time or now)
        progress.peak_memory_bytes = max(progress.peak_memory_bytes, get_peak_memory(device))
        self._last_write_time = now
        packages = {name: version(name) for name in ("nnunetv2", "torch", "numpy", "batchgeneratorsv2")}
        metadata = {
            "format": 1,
            "trainer": type(trainer).__name__,
            "seed": trainer.seed,
            "step": trainer.step,
            "steps": trainer.count_steps(),
            **{name: getattr(progress, name) for name in ("training_seconds", "peak_memory_bytes", "skipped_steps")},
            "settings": _describe_settings(trainer),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": str(trainer.acceleration.dtype).removeprefix("torch."),
            "acceleration": {**trainer.acceleration.to_dict(), "verdict": msgspec.to_builtins(trainer.verdict)},
            "threads": torch.get_num_threads(),
            "versions": {"nnunet-ext": __version__, "python": platform.python_version(), **packages},
        }
        write_json(Path(trainer.output_folder, RUN_METADATA_FILE), metadata)

    on_train_start = on_checkpoint_save


def get_peak_memory(device: torch.device) -> int:
    """Return this process's peak memory in bytes: allocated on a CUDA ``device``, and otherwise resident in RAM."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _describe_settings(trainer: nnUNetTrainer) -> dict[str, Any]:
    """Describe the objects that actually train, whichever hooks built them."""
    loss_name = type(unwrap_module(getattr(trainer.loss, "loss", trainer.loss))).__name__
    decay = "learning_rate(step)" if trainer.overrides_learning_rate else trainer.schedule.decay
    return {
        "loss": _LOSS_DESCRIPTIONS.get(loss_name, loss_name),
        "optimizer": type(trainer.optimizer).__name__,
        "learning_rate": trainer.peak_learning_rate or get_reference_rate(trainer),
        "scheduler": type(trainer.lr_scheduler).__name__ if trainer.uses_scheduler else decay,
        "parameter_groups": [
            {
                key: value
                for key, value in group.items()
                if key in ("initial_lr", "weight_decay", "momentum", "nesterov", "betas") and not torch.is_tensor(value)
            }
            for group in trainer.optimizer.param_groups
        ],
        "batch_size": trainer.configuration_manager.batch_size,
        "deep_supervision": trainer.enable_deep_supervision,
    }
