"""Checkpoints at any step, in nnU-Net's format with one more key."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.trainers.callbacks.interface import Callback
from nnunet_ext.trainers.distributed import run_on_rank_zero
from nnunet_ext.trainers.safeguards import lock_directory
from nnunet_ext.upstream.checkpoint_files import (
    BEST_CHECKPOINT,
    FINAL_CHECKPOINT,
    LATEST_CHECKPOINT,
    find_checkpoint,
    get_checkpoint_name,
    get_checkpoint_path,
    list_checkpoints,
)
from nnunet_ext.upstream.checkpoints import save_checkpoint_data
from nnunet_ext.upstream.training import collect_trainer_state, is_resume_requested, restore_trainer_state
from nnunet_ext.utils.errors import UserError

_STATE_KEY, _STATE_FORMAT = "nnunet_ext", 1


@dataclass
class TrainingProgress:
    """The state that a checkpoint stores under these names, with the step and the seed."""

    epoch_losses: list[float] = field(default_factory=list)
    training_seconds: float = 0.0
    peak_memory_bytes: int = 0
    skipped_steps: int = 0
    scheduler_epoch: int = -1  # the last epoch for which a user's scheduler has been stepped


class CheckpointCallback(Callback):
    """Saves every ``trainer.seconds_between_checkpoints``, and protects the fold's existing checkpoints."""

    def __init__(self) -> None:
        self._last_save_time = time.monotonic()

    @contextmanager
    def acquire_fold(self, trainer: nnUNetTrainer) -> Iterator[None]:
        """Lock the fold on rank 0, and reject a run that would overwrite a checkpoint. Is a collective."""
        directory = Path(trainer.output_folder)

        def find_unloaded_checkpoint() -> Path | None:
            exit_stack.enter_context(lock_directory(directory))
            for leftover in directory.glob(".partial-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            if trainer.provenance.is_resumed or not list_checkpoints(directory):
                return None
            # With --c, nnU-Net 2.8 overlooks the checkpoints of 2.9.
            for name in (FINAL_CHECKPOINT, LATEST_CHECKPOINT, BEST_CHECKPOINT) if is_resume_requested(trainer) else ():
                if path := find_checkpoint(directory, name):
                    return path
            raise UserError(
                f"{directory} already contains a checkpoint, which a new run would overwrite. Add --c to resume, or "
                "--val to validate. To train again, use another name (such as ..._seed1), or delete that directory."
            )

        with ExitStack() as exit_stack:
            if path := run_on_rank_zero(find_unloaded_checkpoint):
                trainer.load_checkpoint(str(path))
            yield

    def on_train_start(self, trainer: nnUNetTrainer) -> None:
        self._last_save_time = time.monotonic()
        if trainer.provenance.has_weights and not trainer.provenance.is_resumed:
            self.save_latest(trainer)  # Otherwise --c after an early kill would lose the pretrained weights.

    def on_step_end(self, trainer: nnUNetTrainer) -> None:
        if time.monotonic() - self._last_save_time >= trainer.seconds_between_checkpoints:
            self.save_latest(trainer)

    def save_latest(self, trainer: nnUNetTrainer) -> None:
        """Save through ``trainer.save_checkpoint``, which a subclass may extend."""
        trainer.save_checkpoint(str(get_checkpoint_path(Path(trainer.output_folder), LATEST_CHECKPOINT)))

    def save_state(self, trainer: nnUNetTrainer, path: Path) -> None:
        """Write a checkpoint on rank 0. It replaces the previous file only once it is complete."""
        if get_checkpoint_name(path.name) == LATEST_CHECKPOINT:
            self._last_save_time = time.monotonic()
        if trainer.rank != 0 or trainer.disable_checkpointing:
            return
        state = {"format": _STATE_FORMAT, "step": trainer.step, "seed": trainer.seed, **asdict(trainer.progress)}
        try:
            save_checkpoint_data({**collect_trainer_state(trainer), _STATE_KEY: state}, path)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError.
            raise UserError(
                f"Could not write {path}: {error.__context__ or error}. The previous checkpoints are intact. "
                "Free some disk space, and add --c to the same command."
            ) from error

    def restore_state(self, trainer: nnUNetTrainer, checkpoint: dict[str, Any]) -> None:
        """Load what ``save_state`` wrote."""
        if _STATE_KEY not in checkpoint:
            raise UserError(
                f"The checkpoint for {trainer.output_folder} has no key {_STATE_KEY!r}, so another trainer wrote it. "
                "To start from its weights, use -pretrained_weights."
            )
        state = dict(checkpoint[_STATE_KEY])
        if (version := state.pop("format")) > _STATE_FORMAT:
            raise UserError(
                f"The checkpoint in {trainer.output_folder} has format {version}, expected at most {_STATE_FORMAT}. "
                "Upgrade nnunet-ext."
            )
        restore_trainer_state(trainer, checkpoint)
        trainer.step, trainer.seed = state.pop("step"), state.pop("seed")
        trainer.progress = TrainingProgress(**state)
