"""The step, loss and remaining time: a progress bar on a terminal, and one log line per minute."""

import math
import sys
import time
from datetime import timedelta

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from rich.console import Console
from rich.progress import BarColumn, Progress

from nnunet_ext.trainers.callbacks.interface import Callback, StepResult

LOG_INTERVAL_SECONDS = 60.0


class ProgressBar(Callback):
    """Reports on rank 0. The loss is an exponential moving average."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._loss = math.nan
        self._timing_start: tuple[int, float] | None = None  # a step and the time at which it was queued
        self._last_log_time = -math.inf

    def on_train_start(self, trainer: nnUNetTrainer) -> None:
        if trainer.rank == 0 and sys.stderr.isatty():
            console, redirect = Console(stderr=True), sys.stdout.isatty()  # nnU-Net's lines then print above the bar.
            self._bar = Progress(BarColumn(), "{task.description}", console=console, redirect_stdout=redirect)
            self._task = self._bar.add_task("Starting", total=trainer.count_steps(), completed=trainer.step)
            self._bar.start()

    def on_step_result(self, trainer: nnUNetTrainer, result: StepResult) -> None:
        if trainer.rank != 0:
            return
        now, step_count = time.monotonic(), trainer.count_steps()
        if math.isfinite(result.loss):
            self._loss = result.loss if math.isnan(self._loss) else 0.9 * self._loss + 0.1 * result.loss
        line = f"Step {result.step} of {step_count}, loss {self._loss:.3f}"
        # Timing starts at the first result, since the steps before it may have compiled the network.
        start_step, start_time = self._timing_start = self._timing_start or (trainer.step, now)
        if trainer.step > start_step:
            seconds_per_step = (now - start_time) / (trainer.step - start_step)
            line += f", {timedelta(seconds=round(seconds_per_step * (step_count - trainer.step)))} left"
        if self._bar:
            self._bar.update(self._task, completed=result.step, description=line)
        if result.step == step_count or now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            trainer.print_to_log_file(line, also_print_to_console=not self._bar)
            sys.stdout.flush()
            self._last_log_time = now

    def on_run_end(self, trainer: nnUNetTrainer) -> None:
        if self._bar:
            self._bar.stop()
