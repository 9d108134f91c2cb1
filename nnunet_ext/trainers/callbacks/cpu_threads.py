"""The thread count of a training on a CPU that other processes also use.

Every operation waits for its slowest thread, and OpenMP waits by spinning. One thread that has to share its core can
therefore make a step several times slower than it would be without that thread.
"""

import functools
import threading
import time

import psutil
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.trainers.callbacks.interface import Callback
from nnunet_ext.utils.cpu_count import get_thread_limit

POLL_INTERVAL_SECONDS = 2.0


class ThreadCountController(Callback):
    """Matches the thread count to the idle cores. A ``deterministic`` run keeps its count, which affects rounding."""

    def __init__(self, *, deterministic: bool) -> None:
        self._deterministic, self._max_count = deterministic, min(torch.get_num_threads(), get_thread_limit())
        torch.set_num_threads(self._max_count)
        process = psutil.Process()
        self._cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1)
        self._clocks = self._read_clocks()

    def on_step_end(self, trainer: nnUNetTrainer) -> None:
        if self._max_count == 1 or time.monotonic() - self._clocks[0] < POLL_INTERVAL_SECONDS:
            return
        previous_clocks, self._clocks = self._clocks, self._read_clocks()
        elapsed, available = (now - previous for now, previous in zip(self._clocks, previous_clocks, strict=True))
        thread_count = max(1, min(self._max_count, int(available / elapsed + 0.25)))
        if not self._deterministic:
            torch.set_num_threads(thread_count)
        elif thread_count < self._max_count:
            _disable_spin_wait(len(self._cores))

    def on_run_end(self, trainer: nnUNetTrainer) -> None:
        torch.set_num_threads(self._max_count)

    def _read_clocks(self) -> tuple[float, float]:
        """Return the wall time, and the cumulative core-seconds that were idle or used by this process."""
        idle = sum(times.idle for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        return time.monotonic(), idle + time.process_time()


def create_thread_callbacks(trainer: nnUNetTrainer) -> list[Callback]:
    """Return the controller if ``trainer`` runs on a CPU."""
    return [ThreadCountController(deterministic=trainer.seed is not None)] if trainer.device.type == "cpu" else []


@functools.cache
def _disable_spin_wait(core_count: int) -> None:
    """Make waiting threads sleep, by starting a second thread team that stays idle.

    GNU OpenMP reads its settings only when torch is imported, but it also stops spinning whenever it manages more
    threads than there are cores.
    """
    thread_count, started = torch.get_num_threads(), threading.Event()

    def run_idle_team() -> None:
        torch.set_num_threads(core_count + 1)
        torch.ones(2**16 * core_count).sum()
        started.set()
        threading.Event().wait()

    threading.Thread(target=run_idle_team, daemon=True).start()
    started.wait()
    torch.set_num_threads(thread_count)
