"""How a network is computed on a device: data type, accelerated operations, compilation and CUDA graphs."""

import functools
import importlib.util
import os
import shutil
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch

FLOAT32_ENV_VAR = "NNUNET_EXT_FLOAT32"
ACCELERATE_ENV_VAR = "NNUNET_EXT_ACCELERATE"
# Whether the CPU multiplies bfloat16 natively. Where oneDNN only emulates it, float32 is faster.
NATIVE_BFLOAT16 = (
    torch.backends.mkldnn.is_available()
    and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # false under ONEDNN_MAX_CPU_ISA=AVX2
    and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
)
# A larger batch keeps a GPU busy without a graph, whose private memory pool would only add to the peak.
_MAX_GRAPH_VOXEL_COUNT = 2**22


@dataclass(frozen=True)
class AccelerationConfig:
    """The decisions that depend on the device.

    Attributes:
        device: The device that computes the network.
        dtype: The autocast data type. With float32, autocast is off.
        accelerate: Whether to use the implementations in ``ops``, in the channels-last memory format.
        compile: Whether the caller wraps the network in ``torch.compile``.
        cuda_graphs: Whether the caller replays the training step as a CUDA graph.
        training: Whether the network is trained, as opposed to only run for inference.
    """

    device: torch.device
    dtype: torch.dtype
    accelerate: bool = True
    compile: bool = False
    cuda_graphs: bool = False
    training: bool = True

    @classmethod
    def resolve(
        cls, device: torch.device, *, training: bool, compile: bool = False, batch_voxels: int | None = None
    ) -> Self:
        """Choose the fastest safe configuration for ``device`` and a training batch of ``batch_voxels`` voxels."""
        accelerate = device.type in ("cpu", "cuda") and _read_flag(ACCELERATE_ENV_VAR, default=True)
        is_small = batch_voxels is not None and batch_voxels <= _MAX_GRAPH_VOXEL_COUNT
        cuda_graphs = accelerate and training and is_small and device.type == "cuda"
        return cls(device, get_autocast_dtype(device, training=training), accelerate, compile, cuda_graphs, training)

    def get_dtype(self, *, training: bool) -> torch.dtype:
        """Return the data type for a network in training or evaluation mode. CUDA evaluates in float16."""
        is_cuda_evaluation = self.device.type == "cuda" and not training
        return torch.float16 if is_cuda_evaluation and self.dtype == torch.bfloat16 else self.dtype

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values."""
        return asdict(self) | {"device": self.device.type, "dtype": str(self.dtype).removeprefix("torch.")}

    def describe(self) -> str:
        """Return one line for a log."""
        return "Acceleration: " + ", ".join(f"{name}={value}" for name, value in self.to_dict().items())


def describe_cpu_class() -> str:
    return "native bfloat16" if NATIVE_BFLOAT16 else "no native bfloat16"


def get_autocast_dtype(device: torch.device, *, training: bool = True) -> torch.dtype:
    """Return the fastest safe data type on ``device``, or float32 under ``NNUNET_EXT_FLOAT32=1``.

    Gradients need the range of bfloat16. For inference float16 is better, since it has three more mantissa bits.
    """
    if _read_flag(FLOAT32_ENV_VAR, default=False):
        return torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if training and torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if device.type == "cpu" and NATIVE_BFLOAT16 else torch.float32


@functools.cache
def is_triton_available(device: torch.device) -> bool:
    """Return whether Triton can run kernels on ``device``. It builds their launchers with a C compiler."""
    if importlib.util.find_spec("triton") is None:
        return False
    if os.environ.get("TRITON_INTERPRET") == "1":
        return True
    has_compiler = any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang"))
    return device.type == "cuda" and has_compiler and torch.cuda.get_device_capability(device)[0] >= 8


def _read_flag(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "").lower()
    return value not in ("0", "false", "no", "off") if value else default
