"""Turns termination signals into a request to stop between two steps, on which all ranks agree."""

import signal
import threading
from collections import deque
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import distributed

from nnunet_ext.trainers.callbacks.interface import Callback
from nnunet_ext.trainers.distributed import DeferredTensor
from nnunet_ext.upstream.training import is_exit_requested

SIGUSR1: int | None = getattr(signal, "SIGUSR1", None)  # Windows has none.


class SignalCallback(Callback):
    """``signal_number`` is the signal that this process has received, or 0."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}
        self._votes: deque[DeferredTensor] = deque()

    def on_train_start(self, trainer: nnUNetTrainer) -> None:
        if threading.current_thread() is threading.main_thread():
            # SIGTERM kills the parent of DDP's processes, and torch reports that to them as SIGINT.
            numbers = filter(None, (signal.SIGTERM, SIGUSR1, trainer.is_ddp and signal.SIGINT))
            self._previous_handlers = {number: signal.signal(number, self._record_signal) for number in numbers}

    def on_step_end(self, trainer: nnUNetTrainer) -> None:
        """Install the handlers again: when Triton compiles a kernel, LLVM replaces them with its own."""
        for number in self._previous_handlers:
            signal.signal(number, self._record_signal)

    def on_run_end(self, trainer: nnUNetTrainer) -> None:
        while self._previous_handlers:
            number, handler = self._previous_handlers.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def poll_signal(self, trainer: nnUNetTrainer, delay: int = 0) -> int:
        """Return a signal that any rank had received ``delay`` calls ago, or 0. Is a collective.

        With a ``delay`` the result has already reached the host, so the call does not wait for the GPU.
        """
        if SIGUSR1 and is_exit_requested(trainer):
            self.signal_number = self.signal_number or SIGUSR1
        if not trainer.is_ddp:
            return self.signal_number
        vote = torch.full((), int(self.signal_number), dtype=torch.int32, device=trainer.device)
        distributed.all_reduce(vote, distributed.ReduceOp.MAX)
        self._votes.append(DeferredTensor(vote))
        return max((self._votes.popleft().read_values() for _ in range(len(self._votes) - delay)), default=0)

    def _record_signal(self, number: int, _: object) -> None:
        self.signal_number = number
