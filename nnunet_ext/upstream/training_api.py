"""nnU-Net's training function, which unlike its command can be called repeatedly and keeps torch's thread counts."""

import sys
import tempfile
from pathlib import Path

import torch
from nnunetv2.run.run_training import run_training

from nnunet_ext.upstream.checkpoint_files import list_checkpoints
from nnunet_ext.upstream.checkpoints import prepare_pretrained_checkpoint
from nnunet_ext.utils.global_state import override_mapping_item


def train_fold(
    fold_directory: Path,
    model_name: tuple[str, str, str],
    device: torch.device,
    gpu_count: int,
    pretrained_weights: Path | None,
    save_probabilities: bool,
) -> None:
    """Train and validate a fold, from its checkpoint if any. ``model_name`` is (trainer, plans, configuration)."""
    trainer, plans, configuration = model_name
    has_checkpoint = bool(list_checkpoints(fold_directory))
    weights = None if has_checkpoint else pretrained_weights
    # A trainer learns the origin of its weights, for the fold's record, only from the command line.
    argv = [*sys.argv[:1], *(["-pretrained_weights", str(weights)] if weights else [])]
    with tempfile.TemporaryDirectory() as temp_directory, override_mapping_item(vars(sys), "argv", argv):
        run_training(
            fold_directory.parents[1].name,
            configuration,
            fold_directory.name.removeprefix("fold_"),
            trainer,
            plans,
            pretrained_weights=weights and str(prepare_pretrained_checkpoint(weights, Path(temp_directory))),
            num_gpus=gpu_count,
            export_validation_probabilities=save_probabilities,
            continue_training=has_checkpoint,
            device=device,
        )
