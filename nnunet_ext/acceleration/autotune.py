"""The check of the accelerated path before training on a GPU.

A subprocess selects the fastest kernels at the real shapes, compares the logits and all gradients with the reference
path, and times both. An illegal memory access ends a CUDA context, and here it ends only the subprocess.
"""

import contextlib
import copy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import cloudpickle
import msgspec
import torch
from torch import Tensor, nn

from nnunet_ext.acceleration.activation_checkpointing import apply_activation_checkpointing
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.cuda_graphs import CudaGraphFunction
from nnunet_ext.acceleration.kernel_selection import (
    autotune_kernels,
    get_selected_kernels,
    measure_device_seconds,
    select_kernels,
)
from nnunet_ext.acceleration.patching import accelerate_network, restore_network
from nnunet_ext.acceleration.verdict import (
    Verdict,
    compare_times,
    compute_errors,
    create_test_input,
    find_mismatch,
    get_cached_verdict,
)

_TIMEOUT_SECONDS = 1800


def verify_training(network: nn.Module, config: AccelerationConfig, input_shape: Sequence[int]) -> Verdict:
    """Decide whether to train ``network`` on the accelerated path, and select its kernels in this process.

    Args:
        network: Any segmentation network. It is not changed.
        config: The configuration to check. Only CUDA is checked.
        input_shape: The shape (batch, channel, *space) of a training batch.
    """
    if config.device.type != "cuda" or not config.accelerate:
        return Verdict(config.accelerate, f"accelerate={config.accelerate} on {config.device.type} needs no check")
    verdict = get_cached_verdict(
        network, config, input_shape, lambda: check_in_subprocess(network, config, input_shape)
    )
    select_kernels(verdict.kernels)
    return verdict


def check_in_subprocess(network: nn.Module, config: AccelerationConfig, input_shape: Sequence[int]) -> Verdict:
    """Run ``check_training`` in a new interpreter. Any failure there gives a verdict for the reference path."""
    with tempfile.TemporaryDirectory() as directory:
        request_path, verdict_path = Path(directory, "request"), Path(directory, "verdict")
        try:
            request_path.write_bytes(
                _serialize_request((restore_network(copy.deepcopy(network)).cpu(), config, input_shape))
            )
            command = [sys.executable, "-m", __name__, str(request_path), str(verdict_path)]
            subprocess.run(command, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS, check=True)
        except subprocess.CalledProcessError as error:
            last_line = error.stderr.strip().rpartition("\n")[2][:200]
            return Verdict(False, f"the check exited with status {error.returncode}: {last_line}", is_final=False)
        except Exception as error:  # a timeout, or a network that cannot be copied
            return Verdict(False, f"the check raised {error!r:.200}", is_final=False)
        return msgspec.json.decode(verdict_path.read_bytes(), type=Verdict)


def _serialize_request(request: object) -> bytes:
    """nnU-Net unloads a user's trainer module after importing it, so its classes must be pickled by value."""
    return cloudpickle.dumps((sys.path, cloudpickle.dumps(request)))


def check_training(network: nn.Module, config: AccelerationConfig, input_shape: Sequence[int]) -> Verdict:
    """Compare the accelerated and the reference path of ``network``, whose weights and mode this changes."""
    x = create_test_input(input_shape, config.device)
    _prepare_network(network.to(config.device))
    with contextlib.suppress(torch.OutOfMemoryError):
        return _compare_paths(network, config, x, save_memory=False)
    return _compare_paths(network, replace(config, cuda_graphs=False), x, save_memory=True)


def _compare_paths(network: nn.Module, config: AccelerationConfig, x: Tensor, *, save_memory: bool) -> Verdict:
    def configure_network(candidate: AccelerationConfig, use_checkpointing: bool = save_memory) -> nn.Module:
        accelerate_network(network, candidate)
        if use_checkpointing:
            apply_activation_checkpointing(network)
        return network

    reference = replace(config, accelerate=False)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        # float32 would otherwise need twice the memory of training.
        expected = _compute_tensors(configure_network(replace(reference, dtype=torch.float32), True), x)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        reference_results = _compute_tensors(configure_network(reference), x)
        reference_seconds = _measure_step_seconds(network, config, x)
        with autotune_kernels():
            _run_step(configure_network(config), x)
        results = _compute_tensors(network, x)
        seconds = _measure_step_seconds(network, config, x)
    for group in zip(results, reference_results, expected, strict=True):
        if mismatch := find_mismatch(*(compute_errors(tensors, group[2]) for tensors in group[:2])):
            return Verdict(False, mismatch)
    return compare_times(seconds, reference_seconds, get_selected_kernels())


@torch.no_grad()
def _prepare_network(network: nn.Module) -> None:
    """Move the weights off their initial values, where a zero could hide an error, and turn dropout off."""
    torch.manual_seed(0)
    for parameter in network.train().parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1 * (parameter.square().mean().sqrt().item() or 0.1))
    for module in network.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) or type(module).__name__ == "DropPath":
            module.eval()


def _run_step(network: nn.Module, x: Tensor) -> list[Tensor]:
    """Run the forward and backward pass with a target that depends on the input, as a real one does."""
    network.zero_grad()
    outputs = network(x)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    targets = [nn.functional.interpolate(x[:, :1], logits.shape[2:]).tanh() for logits in outputs]
    loss = torch.stack([(logits - target).square().mean() for logits, target in zip(outputs, targets, strict=True)])
    (loss.sum() * 256).backward()  # The factor keeps float16 gradients from underflowing.
    return [logits.detach() for logits in outputs]


def _compute_tensors(network: nn.Module, x: Tensor) -> list[dict[str, Tensor]]:
    """Return the logits of each output, and the gradient of each parameter, on the CPU."""
    outputs = {f"output {index}": logits.cpu() for index, logits in enumerate(_run_step(network, x))}
    gradients = {
        f"the gradient of {name}": p.grad.cpu() for name, p in network.named_parameters() if p.grad is not None
    }
    return [outputs, gradients]


def _measure_step_seconds(network: nn.Module, config: AccelerationConfig, x: Tensor) -> float:
    step: Callable[[Tensor], object] = partial(_run_step, network)
    if config.cuda_graphs:
        step = CudaGraphFunction(step, warmup_count=1)
        step(x)
    return measure_device_seconds(lambda: step(x), repeat_count=1)


if __name__ == "__main__":
    sys.path[:], request = cloudpickle.loads(Path(sys.argv[1]).read_bytes())
    network, config, input_shape = cloudpickle.loads(request)
    if config.device.type == "cuda" and config.device.index is not None:
        torch.cuda.set_device(config.device)
    Path(sys.argv[2]).write_bytes(msgspec.json.encode(check_training(network, config, input_shape)))
