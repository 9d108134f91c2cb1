"""The hooks of a callback, and their dispatch."""

from typing import Any, NamedTuple

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.trainers.distributed import DeferredTensor

LOSS_READ_INTERVALS = {"cuda": 10}  # in steps, by device type; other devices report each loss at once


class StepResult(NamedTuple):
    step: int  # the number of completed steps, including this one
    loss: float  # not finite if the step was skipped
    learning_rate: float


class Callback:
    """Each hook is called on every rank."""

    def on_train_start(self, trainer: nnUNetTrainer) -> None:
        """Called before the first step, when the network and the loaders exist."""

    def on_step_end(self, trainer: nnUNetTrainer) -> None:
        """Called when a step has been queued on the device."""

    def on_step_result(self, trainer: nnUNetTrainer, result: StepResult) -> None:
        """Called for each step in order, up to two read intervals later, and before any checkpoint or epoch end."""

    def on_epoch_end(self, trainer: nnUNetTrainer) -> None:
        """Called after the epoch's validation."""

    def on_checkpoint_save(self, trainer: nnUNetTrainer) -> None:
        """Called before a checkpoint is collected."""

    def on_run_end(self, trainer: nnUNetTrainer) -> None:
        """Called however the run ends, even if ``on_train_start`` was not reached."""


class CallbackList:
    """Notifies callbacks in order. It reads losses in batches, one interval late, so that a GPU never idles."""

    def __init__(self, *callbacks: Callback) -> None:
        self.callbacks = list(callbacks)
        self._unread: list[tuple[int, torch.Tensor, float]] = []
        self._transfer: tuple[list[Any], DeferredTensor] | None = None

    def call_hook(self, name: str, trainer: nnUNetTrainer, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, name)(trainer, *arguments)

    def end_step(self, trainer: nnUNetTrainer, loss: Any, learning_rate: float) -> None:
        """Count a step, whose ``loss`` is a scalar on the host or on the device."""
        trainer.step += 1
        self._unread.append((trainer.step, torch.as_tensor(loss).detach().reshape(()), learning_rate))
        if trainer.device.type not in LOSS_READ_INTERVALS:
            self.flush_results(trainer)
        elif len(self._unread) >= LOSS_READ_INTERVALS[trainer.device.type]:
            self._advance_transfer(trainer)
        self.call_hook("on_step_end", trainer)

    def flush_results(self, trainer: nnUNetTrainer) -> None:
        """Wait for the device, and report all outstanding losses."""
        while self._unread or self._transfer:
            self._advance_transfer(trainer)

    def _advance_transfer(self, trainer: nnUNetTrainer) -> None:
        previous, unread, self._unread = self._transfer, self._unread, []
        self._transfer = (unread, DeferredTensor(torch.stack([loss for _, loss, _ in unread]))) if unread else None
        if previous:
            for (step, _, learning_rate), loss in zip(previous[0], previous[1].read_values(), strict=True):
                self.call_hook("on_step_result", trainer, StepResult(step, loss, learning_rate))
