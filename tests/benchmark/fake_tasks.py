"""Tasks that run a few lines of Python, to test the executors without nnU-Net's start-up."""

import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass

from nnunet_ext.benchmark.tasks import Task

# Logs each start, and exits only when it finds the checkpoint that SIGTERM makes it save.
RESUMABLE_SCRIPT = """
import signal
signal.signal(signal.SIGUSR2, signal.SIG_IGN)
checkpoint = target.with_suffix(".checkpoint")
signal.signal(signal.SIGTERM, lambda *_: (checkpoint.touch(), sys.exit(143)))
print("started", flush=True)
time.sleep(0 if checkpoint.exists() else 600)
target.write_text(os.environ.get("SLURM_RESTART_COUNT", "") + os.environ.get("FROM_SETUP", ""))
"""


@dataclass(frozen=True)
class ScriptTask(Task):
    code: str

    @property
    def target(self):
        return self.log_directory / f"{self.name}.result"

    def is_done(self):
        return self.target.exists()

    def run(self):
        raise NotImplementedError

    def save(self):
        start = "import os, pathlib, sys, time; target = pathlib.Path(sys.argv[1])\n"
        return [sys.executable, "-c", start + self.code, str(self.target)]


@dataclass(frozen=True)
class TwoRankTask(Task):
    """Runs in the real worker, and like nnU-Net with two GPUs delegates the work to two child processes."""

    @property
    def target(self):
        return self.log_directory / "saved"

    def is_done(self):
        return False

    def run(self):
        ranks = [multiprocessing.get_context("fork").Process(target=self._train, args=(rank,)) for rank in (0, 1)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()

    def _train(self, rank):
        stopped = []
        signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
        print(f"rank {rank} of worker {os.getppid()} started", flush=True)
        wait_until(lambda: stopped)
        time.sleep(0.3)
        self.target.with_suffix(f".{rank}").touch()


def wait_until(condition, timeout=180):
    for _ in range(10 * timeout):
        if condition():
            return
        time.sleep(0.1)
    raise TimeoutError


def has_logged(task, text):
    return task.log_path.exists() and text in task.log_path.read_text(encoding="utf-8")
