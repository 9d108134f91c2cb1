"""Training curves: ``losses.csv`` for the benchmark's report, and TensorBoard's event files."""

import math
import statistics
from pathlib import Path
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.formats.fold_record import LOSSES_FILE
from nnunet_ext.trainers.callbacks.interface import Callback, StepResult

_CURVE_POINT_COUNT = 100


class LossCsvLogger(Callback):
    """Appends the mean loss of each hundredth of the run."""

    def __init__(self) -> None:
        self._losses: list[float] = []

    def on_step_result(self, trainer: nnUNetTrainer, result: StepResult) -> None:
        if math.isfinite(result.loss):
            self._losses.append(result.loss)
        step_count = trainer.count_steps()
        if result.step % math.ceil(step_count / _CURVE_POINT_COUNT) == 0 or result.step == step_count:
            if trainer.rank == 0 and self._losses:
                with Path(trainer.output_folder, LOSSES_FILE).open("a", encoding="ascii") as file:
                    print(f"{result.step},{statistics.fmean(self._losses):.5g}", file=file)
            self._losses.clear()


class TensorBoardLogger(Callback):
    """Logs the loss and learning rate of each step, and the validation metrics of each epoch."""

    def __init__(self) -> None:
        self._writer: Any = None

    def on_train_start(self, trainer: nnUNetTrainer) -> None:
        if trainer.rank == 0:
            from torch.utils.tensorboard import SummaryWriter  # Prediction imports this module, and logs no curves.

            directory = Path(trainer.output_folder, "tensorboard")
            self._writer = SummaryWriter(str(directory), purge_step=trainer.step + 1, max_queue=1000)

    def on_step_result(self, trainer: nnUNetTrainer, result: StepResult) -> None:
        self._log_scalar("learning_rate", result.learning_rate, result.step)
        self._log_scalar("loss/training", result.loss, result.step)

    def on_epoch_end(self, trainer: nnUNetTrainer) -> None:
        for tag, key in {"loss/validation": "val_losses", "pseudo_dice": "mean_fg_dice"}.items():
            self._log_scalar(tag, trainer.logger.get_value(key, step=-1), trainer.step)

    def on_run_end(self, trainer: nnUNetTrainer) -> None:
        if self._writer:
            self._writer.close()

    def _log_scalar(self, tag: str, value: float, step: int) -> None:
        if self._writer and math.isfinite(value):
            self._writer.add_scalar(tag, value, step)
