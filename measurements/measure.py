"""Shared by the measurements: the host's description, and the time and memory of a command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class CommandUsage(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str = ""


def print_machine() -> None:
    import torch

    from nnunet_ext.acceleration.config import describe_cpu_class

    print(f"CPU class: {describe_cpu_class()}; {os.cpu_count()} cores; torch {torch.__version__}", flush=True)


def run_command(
    argv: Sequence[object], env: Mapping[str, object] | None = None, cwd: Path | None = None
) -> CommandUsage:
    """Run a program of this environment. Its memory is that of all its processes together, sampled every 0.1 s."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {**os.environ, "PATH": path, **{name: str(value) for name, value in (env or {}).items()}}
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, argv)), env=variables, cwd=cwd, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.1)
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RuntimeError(f"{argv} failed:\n{output[-3000:]}")
    return CommandUsage(seconds, peak, output)
