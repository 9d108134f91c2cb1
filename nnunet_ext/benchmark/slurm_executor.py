"""Runs tasks on a Slurm cluster through submitit, which requeues a job at its time limit."""

import getpass
import hashlib
import importlib.util
import logging
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from nnunet_ext.benchmark.tasks import Task, log_exit_signal, start_process, stop_process
from nnunet_ext.utils.errors import UserError

MAX_REQUEUES = 50  # after a time limit; preemptions are not counted

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlurmExecutor:
    """The resources of each job. ``setup`` has shell commands to run first, and ``options`` further sbatch options."""

    partition: str | None = None
    account: str | None = None
    minutes: int = 24 * 60
    gpus: int = 1
    cpus: int = 8
    setup: Sequence[str] = ()
    options: Mapping[str, str | bool] = field(default_factory=dict)
    poll_interval_seconds: ClassVar[float] = 20

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("submitit"):
            raise UserError("Running on Slurm needs submitit. Install it: pip install submitit")
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise UserError("Slurm's commands are not on the PATH. Run this on a login node, or without Slurm.")
        if self.minutes < 3 or self.cpus < 1:
            raise UserError(f"minutes (--time) is {self.minutes} and cpus is {self.cpus}, expected at least 3 and 1.")

    def __str__(self) -> str:
        return f"on Slurm, each with {self.gpus} GPUs and {self.cpus} CPUs for {self.minutes} minutes at a time"

    def run(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield each task when its job has left the queue. A job that a previous call queued is awaited."""
        pending = {_get_job_name(task): task for task in tasks}
        queued = _list_queued_jobs() if pending else set()
        for name, task in pending.items():
            if name in queued:
                logger.info("%s is already queued.", task.name)
            else:
                logger.info("Queued %s as job %s. Log: %s", task.name, self._submit(task, name), task.log_path)
        if pending:
            logger.info("Waiting. The jobs continue if you stop this command, and repeating it reattaches to them.")
        while pending:
            time.sleep(self.poll_interval_seconds)
            try:
                queued = _list_queued_jobs()
            except UserError as error:  # a busy controller must not end days of waiting
                logger.warning("%s", error)
            else:
                yield from [pending.pop(name) for name in list(pending) if name not in queued]

    def _submit(self, task: Task, name: str) -> str:
        import submitit
        from submitit.core.utils import FailedJobError

        if self.gpus and task.uses_gpu:  # Otherwise a node whose GPU fails would train on its CPU.
            task = replace(task, device=task.device or "cuda")
        executor = submitit.SlurmExecutor(task.log_directory / "slurm", max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(
            job_name=name,
            comment=task.name,
            partition=self.partition,
            account=self.account,
            time=self.minutes,
            cpus_per_task=self.cpus,
            gres=f"gpu:{self.gpus}" if self.gpus and task.uses_gpu else None,
            setup=[f"export nnUNet_n_proc_DA=${{nnUNet_n_proc_DA:-{self.cpus}}}", *self.setup],
            srun_args=[f"--cpus-per-task={self.cpus}"],  # some releases of srun do not inherit it from sbatch
            stderr_to_stdout=True,
            additional_parameters={"requeue": True, **self.options},
        )
        try:
            job = executor.submit(_Job(task.save(), task.log_path))
        except FailedJobError as error:
            reason = " ".join(str(error).split())
            raise UserError(f"Slurm rejected the job: {reason} Check the partition, account and time.") from error
        with task.log_path.open("a", encoding="utf-8") as log:
            print(f"Queued as Slurm job {job.job_id}. If nothing follows, see {job.paths.stdout}", file=log)
        return job.job_id


class _Job:
    """Runs on the node. The task resumes from its files, so a job is requeued unchanged."""

    def __init__(self, command: list[str], log_path: Path) -> None:
        self.command, self.log_path = command, log_path
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        preempted = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: preempted.set())
        self.process = start_process(self.command, self.log_path, os.environ)
        # Slurm requeues a preempted job only if it has not exited, so such a job waits to be killed.
        while self.process.poll() is None or (preempted.is_set() and self.process.returncode):
            time.sleep(0.2)
        log_exit_signal(self.process, self.log_path)
        if self.process.returncode:
            raise RuntimeError(f"The task failed: see {self.log_path}")

    def checkpoint(self) -> Any:
        """Stop the task and return the job to requeue. submitit calls this on Slurm's warning signal."""
        from submitit.helpers import DelayedSubmission

        if self.process:
            stop_process(self.process)
        return DelayedSubmission(_Job(self.command, self.log_path))


def _get_job_name(task: Task) -> str:
    return f"nnunet-ext-{hashlib.sha256(os.fsencode(task.target.resolve())).hexdigest()[:12]}"


def _list_queued_jobs() -> set[str]:
    """Ask squeue, since submitit's own status needs the accounting database, which a cluster may lack."""
    command = ["squeue", "--all", "--noheader", "--format=%j", f"--user={getpass.getuser()}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    listing = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if listing.returncode:
        raise UserError(f"squeue failed: {listing.stderr.strip()}. Check that the cluster is up.")
    return set(listing.stdout.split())
