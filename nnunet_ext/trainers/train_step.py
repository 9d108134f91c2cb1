"""One optimization step as a callable on device tensors, which does not synchronize with the host."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ext.acceleration.cuda_graphs import CudaGraphFunction
from nnunet_ext.trainers.optimizers import is_fused_optimizer, prepare_fused_state
from nnunet_ext.utils.global_state import override_mapping_item

MAX_GRADIENT_NORM = 12  # as in nnU-Net

Target = Tensor | list[Tensor]


class TrainStep:
    """nnU-Net's step, except that a non-finite loss or gradient changes no weight, buffer or optimizer state.

    A fused optimizer skips such a step on the device. Any other needs one synchronization per step.

    Args:
        network: Maps images (batch, channel, *space) to logits, and applies its own autocast.
        loss: Maps the logits and the target to a scalar.
        optimizer: Its groups' ``"lr"`` are read at each call.
        scaler: The gradient scaler for float16, or None.
        compile_loss: Whether to compile the loss of all outputs as one graph.
        cuda_graph: Whether to replay the step as a CUDA graph, if the optimizer is fused.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[..., Tensor],
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler | None = None,
        *,
        compile_loss: bool = False,
        cuda_graph: bool = False,
    ) -> None:
        self.components = (network, loss, optimizer, scaler)
        self._network, self._optimizer = network, optimizer
        self._loss = torch.compile(loss, dynamic=False) if compile_loss else loss
        self._scaler = scaler or torch.GradScaler("cpu", enabled=False)
        self._is_fused = is_fused_optimizer(optimizer)
        if self._is_fused:
            prepare_fused_state(optimizer)
        self._learning_rates: list[Tensor] = []
        self.uses_cuda_graph = cuda_graph and self._is_fused
        self._function = CudaGraphFunction(self._run_step) if self.uses_cuda_graph else self._run_step

    def __call__(self, images: Tensor, target: Target) -> Tensor:
        """Take one step, and return its loss as a scalar on the device: NaN if the step was skipped."""
        if not self.uses_cuda_graph:
            return self._run_step(images, target)
        # A graph would freeze a Python number, so it reads the learning rates from tensors.
        groups = self._optimizer.param_groups
        self._learning_rates = self._learning_rates or [images.new_zeros((), dtype=torch.float32) for _ in groups]
        with ExitStack() as exit_stack:
            for group, learning_rate in zip(groups, self._learning_rates, strict=True):
                exit_stack.enter_context(override_mapping_item(group, "lr", learning_rate.fill_(group["lr"])))
                exit_stack.enter_context(override_mapping_item(group, "capturable", False))
            return self._function(images, target).clone()

    def _run_step(self, images: Tensor, target: Target) -> Tensor:
        restore_buffers = _snapshot_buffers(self._network)
        self._optimizer.zero_grad(set_to_none=True)
        loss = self._loss(self._network(images), target)
        # A non-finite loss seeds the backward pass with NaN. Under DDP, all ranks then see it in the gradient norm.
        self._scaler.scale(loss).backward(1 + 0 * loss.detach())
        self._scaler.unscale_(self._optimizer)
        is_finite = nn.utils.clip_grad_norm_(self._network.parameters(), MAX_GRADIENT_NORM).isfinite()
        for group in self._optimizer.param_groups if self.uses_cuda_graph else ():
            group["capturable"] = images.is_cuda and torch.cuda.is_current_stream_capturing()  # Adam checks this.
        if self._is_fused:
            with override_mapping_item(vars(self._optimizer), "found_inf", (~is_finite).float()):
                self._optimizer.step()
        elif is_finite:
            self._optimizer.step()
        self._scaler.update()
        restore_buffers(is_finite)
        return loss.detach().where(is_finite, torch.nan)


@functools.cache
def can_compile(device: torch.device) -> bool:
    """Return whether ``torch.compile`` works on ``device``. It reports a missing compiler or Triton only when run."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception:  # Each missing component raises a different exception.
        return False
    return True


def _snapshot_buffers(network: nn.Module) -> Callable[[Tensor], None]:
    """Return a function that restores the current buffers, such as batch norm's, unless its scalar argument is true."""
    groups: dict[Any, list[Tensor]] = {}
    for buffer in network.buffers():
        groups.setdefault(buffer.dtype, []).append(buffer)

    def concatenate_buffers(buffers: list[Tensor]) -> Tensor:
        return torch.cat([buffer.reshape(-1) for buffer in buffers])

    snapshots = [(buffers, concatenate_buffers(buffers)) for buffers in groups.values()]

    @torch.no_grad()
    def restore_buffers(keep_update: Tensor) -> None:
        for buffers, snapshot in snapshots:
            parts = concatenate_buffers(buffers).where(keep_update, snapshot).split([b.numel() for b in buffers])
            torch._foreach_copy_(buffers, [part.view(b.shape) for part, b in zip(parts, buffers, strict=True)])

    return restore_buffers
