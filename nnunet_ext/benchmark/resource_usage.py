"""The resource usage and learning curves of a model, from its fold directories. An unrecorded value is None."""

import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from nnunet_ext.evaluation.report_inputs import Cost, Curve
from nnunet_ext.formats.fold_record import LOSSES_FILE
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.provenance import parse_schema
from nnunet_ext.trainers.name_parser import parse_trainer_name
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.upstream.training_logs import TrainingLog, read_debug_info
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json

if TYPE_CHECKING:
    import torch

_MEMORY_FILE = "peak_memory.json"
_BUFFER_SUFFIXES = ("running_mean", "running_var", "num_batches_tracked")


class RunMetadata(msgspec.Struct, frozen=True):
    """The entries of ``run.json`` that a report uses."""

    steps: int | None = None
    training_seconds: float | None = None
    peak_memory_bytes: int | None = None
    device: str | None = None
    versions: dict[str, str] = {}
    settings: dict[str, Any] = {}


def read_run_metadata(fold_directory: Path) -> RunMetadata:
    """Read ``run.json``. For a trainer that writes none, there is at most the peak memory that a benchmark recorded."""
    path = next((path for name in ("run.json", _MEMORY_FILE) if (path := fold_directory / name).exists()), None)
    return parse_schema(read_json(path), RunMetadata, path) if path else RunMetadata()


def record_peak_memory(fold_directory: Path, device: "torch.device") -> None:
    """Write this process's peak memory to a file until training ends, measured as nnunet-ext's trainers measure it."""
    from nnunet_ext.trainers.callbacks.run_metadata import get_peak_memory

    recorded = read_run_metadata(fold_directory).peak_memory_bytes or 0
    while not find_checkpoint(fold_directory):
        if (peak := get_peak_memory(device)) > recorded:
            write_json(fold_directory / _MEMORY_FILE, {"format": 1, "peak_memory_bytes": (recorded := peak)})
        time.sleep(0.25)


def read_costs(fold_directories: Sequence[Path]) -> tuple[Cost, list[Curve]]:
    """Return the mean times and the maximum memory over the folds, and the curves of each fold."""
    costs, curves = zip(*map(_read_fold, fold_directories), strict=True)
    steps = _reduce_field(costs, "steps", lambda counts: round(statistics.fmean(counts)))
    cost = _combine_costs(costs, statistics.fmean, _count_parameters(fold_directories[0]), steps)
    return cost, [curve for curve in curves if curve.training_loss]


def sum_costs(costs: Sequence[Cost]) -> Cost:
    """Return the cost of an ensemble, whose members are trained and run one after another."""
    return _combine_costs(costs, sum, _reduce_field(costs, "parameters", sum), None)


def _combine_costs(costs: Sequence[Cost], reduce_times: Callable, parameters: int | None, steps: int | None) -> Cost:
    return Cost(
        parameters,
        steps,
        _reduce_field(costs, "training_seconds", reduce_times),
        _reduce_field(costs, "prediction_seconds_per_case", reduce_times),
        _reduce_field(costs, "peak_memory_bytes", max),
        _reduce_field(costs, "device", lambda devices: ", ".join(sorted(set(devices)))),
    )


def _reduce_field(costs: Sequence[Cost], field: str, reduce: Callable) -> Any:
    values = [getattr(cost, field) for cost in costs]
    return None if None in values else reduce(values)


def _read_fold(directory: Path) -> tuple[Cost, Curve]:
    run, debug, log = read_run_metadata(directory), read_debug_info(directory), TrainingLog(directory)
    epochs, epoch_length = log.epochs, debug.num_iterations_per_epoch
    trainer = parse_trainer_name(ModelName.parse(directory.parent.name).trainer)
    steps = run.steps or (trainer.steps if trainer else None) or debug.num_epochs * epoch_length or None
    logged_seconds = sum(epoch.seconds for epoch in epochs.values()) if 0 < debug.num_epochs == len(epochs) else None
    device = run.device or debug.gpu_name or debug.device or None
    cost = Cost(
        None, steps, run.training_seconds or logged_seconds, log.seconds_per_case, run.peak_memory_bytes, device
    )
    by_step = {min((index + 1) * epoch_length, steps): epochs[index] for index in epochs if steps and epoch_length}
    losses = _read_losses(directory / LOSSES_FILE)
    first_step = min(losses, default=math.inf)
    losses |= {step: epoch.training_loss for step, epoch in by_step.items() if step < first_step}
    return cost, Curve(dict(sorted(losses.items())), {step: epoch.pseudo_dice for step, epoch in by_step.items()})


def _count_parameters(fold_directory: Path) -> int | None:
    """nnU-Net's blocks store a tensor under several keys, so each address counts once."""
    from nnunet_ext.upstream.checkpoints import load_checkpoint_data

    with suppress(UserError):
        if checkpoint := find_checkpoint(fold_directory):
            weights = load_checkpoint_data(checkpoint, ["network_weights"])["network_weights"]
            sizes = {w.data_ptr(): w.numel() for key, w in weights.items() if not key.endswith(_BUFFER_SUFFIXES)}
            return sum(sizes.values())
    return None


def _read_losses(path: Path) -> dict[int, float]:
    """Read the loss by step, which is finer than the log's. A step that was repeated after resuming counts once."""
    text = path.read_text(encoding="ascii", errors="replace") if path.exists() else ""
    rows = re.findall(r"^(\d+),(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)\n", text, re.MULTILINE)
    return {int(step): float(loss) for step, loss in rows}
