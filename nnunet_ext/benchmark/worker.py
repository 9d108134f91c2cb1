"""The process that runs one task: ``python -m nnunet_ext.benchmark.worker FILE``."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from nnunet_ext.benchmark.tasks import PARENT_PID_ENV_VAR, SHUTDOWN_TIMEOUT_SECONDS
from nnunet_ext.utils.errors import UserError


def main(file: Path) -> None:
    if sys.platform != "win32":  # Slurm sends its warning to every process of a job. It is meant for the parent.
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop_with_children)  # A trainer replaces this handler while it trains.
    threading.Thread(
        target=_stop_after_parent, args=(int(os.environ.get(PARENT_PID_ENV_VAR, os.getppid())),), daemon=True
    ).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nnunet_ext").setLevel(logging.INFO)
    task = pickle.loads(file.read_bytes())  # written by Task.save
    try:
        task.run()
    except (UserError, OSError) as error:
        sys.exit(" ".join(str(error).splitlines()))


def _stop_with_children(*_: object) -> NoReturn:
    """Forward SIGTERM to the child processes that train on several GPUs, and wait for them to save."""
    descendants, deadline = psutil.Process().children(recursive=True), time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS - 5
    children = multiprocessing.active_children()
    for child in children:
        child.terminate()
    for child in children:
        child.join(max(0, deadline - time.monotonic()))
    for process in descendants:  # nnU-Net's data workers do not exit by themselves.
        with suppress(psutil.Error):
            process.kill()
    os._exit(128 + signal.SIGTERM)


def _stop_after_parent(pid: int) -> None:
    """Terminate when the benchmark process has been killed, since this task would otherwise keep its GPU."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
