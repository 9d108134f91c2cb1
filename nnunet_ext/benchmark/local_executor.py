"""Runs tasks on this host: one on each GPU at a time, or sequentially without GPUs."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from nnunet_ext.benchmark.tasks import Task, log_exit_signal, start_process, stop_process
from nnunet_ext.utils.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalExecutor:
    """Each of ``slots`` is a value of CUDA_VISIBLE_DEVICES, or None to leave that variable unchanged."""

    slots: Sequence[str | None] = (None,)

    @classmethod
    def for_device(cls, device: str | None, gpus: int) -> Self:
        import torch

        from nnunet_ext.acceleration.devices import select_device

        gpu_count = torch.cuda.device_count() if select_device(device).type == "cuda" else 0
        if gpus > max(gpu_count, 1):
            raise UserError(f"gpus (-num_gpus) is {gpus}, but this host has {gpu_count} CUDA GPUs.")
        return cls(partition_gpus(gpu_count, gpus)) if gpu_count else cls()

    def __str__(self) -> str:
        return f"on this host, {len(self.slots)} at a time"

    def run(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield each task when its process has exited, successfully or not."""
        pending, free_slots = list(tasks), list(self.slots)
        running: list[tuple[Task, subprocess.Popen[bytes], str | None]] = []
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # so that no training outlives a kill
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
            while pending or running:
                while pending and free_slots:
                    task, slot = pending.pop(0), free_slots.pop(0)
                    visible = {} if slot is None else {"CUDA_VISIBLE_DEVICES": slot}
                    process = start_process(task.save(), task.log_path, os.environ | visible)
                    stack.callback(stop_process, process)
                    running.append((task, process, slot))
                    logger.info("Started %s%s. Log: %s", task.name, f" on GPU {slot}" if slot else "", task.log_path)
                time.sleep(0.1)
                for task, process, slot in [entry for entry in running if entry[1].poll() is not None]:
                    running.remove((task, process, slot))
                    free_slots.append(slot)
                    log_exit_signal(process, task.log_path)
                    yield task


def partition_gpus(gpu_count: int, gpus_per_task: int) -> list[str]:
    """Partition the GPUs into groups, using their names in CUDA_VISIBLE_DEVICES if it is set."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (
        [name.strip() for name in visible_devices.split(",")] if visible_devices else list(map(str, range(gpu_count)))
    )
    return [
        ",".join(gpus[first : first + gpus_per_task])
        for first in range(0, gpu_count - gpus_per_task + 1, gpus_per_task)
    ]
