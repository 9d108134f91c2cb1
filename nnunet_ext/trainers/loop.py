"""A training loop that a global step drives, so that it can stop and resume at any step."""

import math
import signal
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.trainers.callbacks.signals import SIGUSR1
from nnunet_ext.trainers.data.seeded_loader import Batch, SeededBatchIterator
from nnunet_ext.trainers.dataloaders import close_dataloaders, list_seeded_dataloaders
from nnunet_ext.trainers.distributed import run_on_rank_zero
from nnunet_ext.trainers.optimizers import apply_rate_suffixes, set_learning_rate
from nnunet_ext.trainers.run_settings import seed_step, shorten_last_epoch
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.upstream.training import convert_outputs_to_numpy

SIGNAL_DELAY_STEPS = 2  # Under DDP, ranks act on the signals of this many steps ago, so that none waits for its GPU.


def run_training_loop(trainer: nnUNetTrainer) -> None:
    """Call nnU-Net's hooks in nnU-Net's order. ``train_step`` returns a non-finite loss for a skipped step."""
    with trainer.checkpoints.acquire_fold(trainer):
        is_finished = trainer.current_epoch >= trainer.num_epochs
        if is_finished and run_on_rank_zero(lambda: find_checkpoint(Path(trainer.output_folder))):
            trainer.print_to_log_file("This fold is already trained.")
            return
        try:
            trainer.on_train_start()
            for loader in list_seeded_dataloaders(trainer):  # A SIGTERM that kills a starting worker loses no step yet.
                loader.start()
            trainer.callbacks.call_hook("on_train_start", trainer)
            while trainer.current_epoch < trainer.num_epochs:
                _run_epoch(trainer)
            trainer.on_train_end()
            if signal_number := trainer.signals.poll_signal(trainer):
                _exit_process(trainer, signal_number)
        finally:
            trainer.callbacks.call_hook("on_run_end", trainer)
            close_dataloaders(trainer)


def schedule_step(trainer: nnUNetTrainer, step: int) -> AbstractContextManager[None]:
    """Return a context in which the optimizer has the learning rates of ``step``."""
    if trainer.uses_scheduler:
        return apply_rate_suffixes(trainer, step)
    set_learning_rate(trainer, trainer.learning_rate(step))
    return nullcontext()


def _run_epoch(trainer: nnUNetTrainer) -> None:
    trainer.on_epoch_start()
    shorten_last_epoch(trainer)
    trainer.on_train_epoch_start()
    while trainer.step < trainer.current_epoch * trainer.epoch_length + trainer.num_iterations_per_epoch:
        batch = _fetch_batch(trainer, trainer.dataloader_train, SIGNAL_DELAY_STEPS)
        seed_step(trainer)
        with schedule_step(trainer, trainer.step):
            learning_rate = trainer.optimizer.param_groups[0]["lr"]
            loss = trainer.train_step(batch)["loss"]
        trainer.callbacks.end_step(trainer, loss, learning_rate)
    trainer.callbacks.flush_results(trainer)
    trainer.on_train_epoch_end([{"loss": loss} for loss in trainer.progress.epoch_losses or [math.nan]])
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        batches = (_fetch_batch(trainer, trainer.dataloader_val) for _ in range(trainer.num_val_iterations_per_epoch))
        trainer.on_validation_epoch_end(convert_outputs_to_numpy([trainer.validation_step(batch) for batch in batches]))
    trainer.progress.epoch_losses = []
    trainer.on_epoch_end()
    trainer.callbacks.call_hook("on_epoch_end", trainer)


def _fetch_batch(trainer: nnUNetTrainer, loader: Any, signal_delay: int = 0) -> Batch:
    """Return the next batch, or save and exit if a rank has received a signal."""
    batch = None
    try:
        if not trainer.signals.signal_number:
            batch = next(loader)
    except Exception:  # The signal also ends the data workers. The exception's type depends on their state.
        if not trainer.signals.signal_number:
            raise
    if signal_number := trainer.signals.poll_signal(trainer, signal_delay):
        trainer.checkpoints.save_latest(trainer)
        _exit_process(trainer, signal_number)
    if batch is None:  # The other ranks learn of the signal only after signal_delay more steps.
        return loader.get_batch(trainer.step) if isinstance(loader, SeededBatchIterator) else next(loader)
    return batch


def _exit_process(trainer: nnUNetTrainer, signal_number: int) -> NoReturn:
    """Exit with status 0 after SIGUSR1, as nnU-Net does, and otherwise with the status of SIGTERM."""
    name = signal.Signals(signal_number).name
    message = f"Stopped by {name} after step {trainer.step}. Add --c to the same command to resume."
    # This is also a barrier: the launcher kills all ranks once one has exited, even while rank 0 is saving.
    run_on_rank_zero(lambda: trainer.print_to_log_file(message))
    raise SystemExit(0 if signal_number == SIGUSR1 else 128 + signal.SIGTERM)
