"""Reports what is installed, and what would prevent a training from starting."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from nnunet_ext import __version__
from nnunet_ext.acceleration.config import describe_cpu_class, get_autocast_dtype, is_triton_available
from nnunet_ext.utils.cpu_count import get_thread_limit
from nnunet_ext.utils.paths import RootVariable

_PACKAGES = ("nnunetv2", "torch", "batchgeneratorsv2", "dynamic-network-architectures", "numpy", "SimpleITK")
_DISCOVERY_PROGRAM = """
from nnunet_ext.upstream.trainer_discovery import find_trainer_class
find_trainer_class("nnUNetTrainerTGUNet")
"""


class Check(NamedTuple):
    """A line of the report. It contains no path, so that the report can be shared."""

    topic: str
    text: str
    passed: bool = True


def check_installation(device: torch.device) -> Iterator[Check]:
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    yield Check("Versions", f"nnunet-ext {__version__}, {packages}")
    yield Check("System", f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Check("CPU", f"{get_thread_limit()} usable cores, {describe_cpu_class()}")
    yield from _check_device(device)
    yield from map(_check_root_directory, get_args(RootVariable))
    yield _check_trainer_discovery()


def _check_device(device: torch.device) -> Iterator[Check]:
    precision = f"training in {str(get_autocast_dtype(device)).removeprefix('torch.')}"
    if device.type == "cuda":
        gpu, triton = torch.cuda.get_device_properties(device), "with" if is_triton_available(device) else "without"
        libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, {triton} Triton kernels"
        yield Check("Device", f"{gpu.name} with {gpu.total_memory / 2**30:.0f} GB, {libraries}, {precision}")
    elif device.type == "mps" or torch.cuda.is_available() or torch.backends.mps.is_available():
        yield Check("Device", f"{device.type}, {precision}")
    else:
        reason = "torch finds no CUDA driver or no visible GPU" if torch.version.cuda else "this torch has no CUDA"
        yield Check("Device", f"cpu, since {reason}; {precision}")
        if not torch.version.cuda and shutil.which("nvidia-smi"):
            yield Check("GPU", "An NVIDIA driver is installed. Install a CUDA build of torch from pytorch.org.", False)


def _check_root_directory(variable: RootVariable) -> Check:
    if not os.environ.get(variable):
        return Check(variable, "is not set. Training requires it; the demo and `predict -m` do not.")
    directory = Path(os.environ[variable])
    if not directory.is_dir():
        return Check(variable, "names a directory that does not exist. Create it, or correct the variable.", False)
    if not os.access(directory, os.W_OK):
        return Check(variable, "is not writable.", passed=variable == "nnUNet_raw")
    return Check(variable, f"is set, and has {shutil.disk_usage(directory).free / 2**30:.0f} GB free.")


def _check_trainer_discovery() -> Check:
    """Search in a new interpreter, in which only the start-up file can have registered the trainers."""
    program = shutil.which("nnUNetv2_train")
    script_directories = {Path(sysconfig.get_path("scripts", name)).resolve() for name in sysconfig.get_scheme_names()}
    if program and Path(program).resolve().parent not in script_directories:
        hint = "Install nnunet-ext there with pip, not with pipx or --target."
        return Check("Trainers", f"The nnUNetv2_train on the PATH belongs to another environment. {hint}", False)
    environment = {name: value for name, value in os.environ.items() if name.lower() != "nnunet_exttrainer"}
    if subprocess.run([sys.executable, "-c", _DISCOVERY_PROGRAM], env=environment, capture_output=True).returncode:
        return Check("Trainers", "are not found by nnU-Net's commands. Install with pip, without --target.", False)
    return Check("Trainers", "are found by nnU-Net's commands.")
