"""A unit of work that runs in a separate process, and whose files show whether it is done."""

import abc
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import atomic_write

if TYPE_CHECKING:
    import torch

SHUTDOWN_TIMEOUT_SECONDS = 75  # Slurm warns 90 s before a time limit
PARENT_PID_ENV_VAR = "NNUNET_EXT_BENCHMARK_PID"


@dataclass(frozen=True)
class Task(abc.ABC):
    """``name`` is unique within a benchmark, and valid as a file name."""

    name: str
    log_directory: Path
    device: str | None = field(default=None, kw_only=True)  # by default the best one available to the task
    uses_gpu: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def target(self) -> Path:
        """The path that the task writes. Two tasks with the same target are the same work."""

    @abc.abstractmethod
    def is_done(self) -> bool: ...

    @abc.abstractmethod
    def run(self) -> None:
        """Do the remaining work. This is called in the worker process."""

    @property
    def log_path(self) -> Path:
        return self.log_directory / f"{self.name}.log"

    def select_device(self) -> "torch.device":
        import torch

        from nnunet_ext.acceleration.devices import select_device

        if self.device == "cuda" and not torch.cuda.is_available():
            raise UserError(
                f"device is 'cuda', but torch {torch.__version__} finds no usable GPU on this host. Check the "
                "driver and the job's setup (--setup) with nnunet-ext doctor, or use the CPU (-device cpu)."
            )
        return select_device(self.device)

    def save(self) -> list[str]:
        """Store the task in the log directory, and return the command that runs it."""
        file = self.log_directory / f".{self.name}.task"
        with atomic_write(file) as staging_path:
            staging_path.write_bytes(pickle.dumps(self))
        return [sys.executable, "-u", "-m", "nnunet_ext.benchmark.worker", str(file)]

    def read_error(self) -> str:
        """Return the last line of the log, which after an exception is its message."""
        text = self.log_path.read_text(encoding="utf-8", errors="replace") if self.log_path.exists() else ""
        return text.strip().rpartition("\n")[2].strip()[:600] or "it exited without a message"


def start_process(command: list[str], log_path: Path, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    with log_path.open("ab") as file:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            env={**environment, "PYTHONIOENCODING": "utf-8", PARENT_PID_ENV_VAR: str(os.getpid())},
        )


def stop_process(process: "subprocess.Popen[bytes]") -> None:
    """Terminate the process, and kill it if it has not saved a checkpoint and exited within the timeout."""
    process.terminate()
    try:
        process.wait(SHUTDOWN_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()


def log_exit_signal(process: "subprocess.Popen[bytes]", log_path: Path) -> None:
    """Log the signal that killed the process, which it could not log itself."""
    if process.returncode < 0:
        with log_path.open("a", encoding="utf-8") as file:
            print(f"\nKilled by signal {-process.returncode}. Signal 9 often means that memory ran out.", file=file)
