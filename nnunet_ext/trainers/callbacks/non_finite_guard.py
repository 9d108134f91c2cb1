"""Counts the steps that were skipped for a non-finite loss or gradient, and stops a run that cannot recover."""

import math

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.trainers.callbacks.interface import Callback, StepResult
from nnunet_ext.trainers.data.seeded_loader import SeededBatchIterator
from nnunet_ext.utils.errors import UserError

MAX_CONSECUTIVE_SKIPS = 25  # A float16 scaler alone may skip up to 16 steps while it searches for its scale.


class NonFiniteGuard(Callback):
    """Also collects the finite losses in ``trainer.progress``."""

    def __init__(self) -> None:
        self._consecutive_skips = 0

    def on_step_result(self, trainer: nnUNetTrainer, result: StepResult) -> None:
        if math.isfinite(result.loss):
            self._consecutive_skips = 0
            trainer.progress.epoch_losses.append(result.loss)
            return
        self._consecutive_skips += 1
        trainer.progress.skipped_steps += 1
        reason = _find_skip_reason(trainer, result.step - 1)
        trainer.print_to_log_file(f"Skipped step {result.step}: {reason}.")
        if self._consecutive_skips >= min(MAX_CONSECUTIVE_SKIPS, trainer.count_steps()):
            raise UserError(f"Stopped after {self._consecutive_skips} consecutive steps were skipped: {reason}.")


def _find_skip_reason(trainer: nnUNetTrainer, step: int) -> str:
    """Recompute the batch of ``step``, which has long been freed, to identify the cases with non-finite values."""
    if isinstance(trainer.dataloader_train, SeededBatchIterator):
        batch = trainer.dataloader_train.get_batch(step)
        samples = zip(batch["keys"], batch["data"], strict=True)
        if cases := sorted({str(case) for case, image in samples if not image.isfinite().all()}):
            return f"the input of {', '.join(cases)} contains NaN or infinity. Fix those scans, and preprocess again"
    return "the loss or a gradient is not finite. Try NNUNET_EXT_FLOAT32=1, or a lower learning rate"
