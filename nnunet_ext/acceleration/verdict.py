"""The result of checking the accelerated path against the reference, and its cache on disk."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
import torch
import xxhash
from torch import Tensor, nn

from nnunet_ext.acceleration.config import AccelerationConfig, is_triton_available
from nnunet_ext.utils.files import write_json
from nnunet_ext.utils.paths import get_cache_directory

AIR = -3.1  # the intensity of air after nnU-Net's normalization of a liver CT
# The accelerated path may have this multiple of the error of torch's own layers in the same data type.
_ERROR_FACTOR = 2
_MIN_TOLERANCE = 2e-3  # about the error of TensorFloat-32, for where torch's own layers are nearly exact


class Verdict(msgspec.Struct, frozen=True):
    """Whether to use the accelerated path.

    Attributes:
        reason: The errors and times that were measured, or what prevented that.
        kernels: The fastest kernel for each operation and shape.
        is_final: False if the cause may be transient, such as a crash or a lack of memory. It is then not cached.
    """

    accelerate: bool
    reason: str
    kernels: dict[str, str] = {}
    is_final: bool = True

    def describe(self) -> str:
        """Return one line for a log."""
        return f"Using the {'accelerated' if self.accelerate else 'reference'} path: {self.reason}."


def create_test_input(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return noise (batch, channel, *space) that is half air, since a nearly constant region exposes a bad norm."""
    x = torch.randn(*shape, generator=torch.Generator(device).manual_seed(0), device=device)
    x[..., : shape[-1] // 2] = AIR
    return x


def compute_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the relative error of each tensor.

    A tensor that is nearly zero, such as the gradient of a bias before a norm, contains only rounding errors. It is
    measured against a hundredth of the median norm.
    """
    norms = torch.stack([tensor.norm() for tensor in expected.values()])
    differences = torch.stack([(actual[name] - tensor).norm() for name, tensor in expected.items()])
    return dict(zip(expected, (differences / norms.clamp(min=norms.median() / 100)).tolist(), strict=True))


def find_mismatch(errors: Mapping[str, float], reference_errors: Mapping[str, float]) -> str | None:
    """Describe the first tensor whose error is beyond that of torch's own layers in the same data type, if any.

    The error of a tensor with few elements varies widely, so each may also have that of the reference's upper decile.
    """
    finite_errors = sorted(error for error in reference_errors.values() if error < float("inf"))
    common_error = finite_errors[len(finite_errors) * 9 // 10] if finite_errors else 0.0
    for name, error in errors.items():
        tolerance = max(_MIN_TOLERANCE, _ERROR_FACTOR * common_error, _ERROR_FACTOR * reference_errors[name])
        if not error <= tolerance:
            return f"{name} has a relative error of {error:.2g}, expected at most {tolerance:.2g}"
    return None


def compare_times(seconds: float, reference_seconds: float, kernels: dict[str, str]) -> Verdict:
    """Return the verdict on an accelerated path whose values are correct."""
    times = f"{1000 * seconds:.3g} ms against the reference's {1000 * reference_seconds:.3g} ms"
    return Verdict(seconds < reference_seconds, f"the accelerated path is correct, and takes {times}", kernels)


def get_cached_verdict(
    network: nn.Module, config: AccelerationConfig, shape: Sequence[int], check: Callable[[], Verdict]
) -> Verdict:
    """Return the verdict for this GPU, these versions, this network and this input shape, calling ``check`` if new."""
    key = (_describe_platform(config.device), config.to_dict(), network.training, repr(network), tuple(shape))
    path = get_cache_directory() / "verdicts" / f"{xxhash.xxh3_128_hexdigest(repr(key).encode())}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Verdict)
    verdict = check()
    if verdict.is_final:
        with contextlib.suppress(OSError):  # A cluster's home directory may be read-only.
            write_json(path, msgspec.to_builtins(verdict))
    return verdict


@functools.cache
def _describe_platform(device: torch.device) -> tuple[object, ...]:
    """The source of this package stands for its version, so that an edited kernel is checked again."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    gpu = (torch.cuda.get_device_name(device), torch.backends.cudnn.version()) if device.type == "cuda" else None
    triton_version = importlib.import_module("triton").__version__ if is_triton_available(device) else None
    return gpu, torch.__version__, triton_version, xxhash.xxh3_128_hexdigest(sources)
