"""Puts a network on the accelerated path, and takes it off again. Its ``state_dict`` keeps its keys and values."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ext.acceleration import overrides
from nnunet_ext.acceleration.allocator import retain_heap_memory_for
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.inference_check import verify_inference
from nnunet_ext.acceleration.memory_format import get_channels_last_format
from nnunet_ext.acceleration.ops.cpu import layers as cpu
from nnunet_ext.acceleration.registry import find_implementation


def accelerate_network[Network: nn.Module](
    network: Network, config: AccelerationConfig | None = None, *, keep_memory: bool = False
) -> Network:
    """Accelerate any segmentation network in place, replacing all previous overrides.

    The network then applies its own autocast, and returns contiguous float32 logits.

    Args:
        network: Maps (batch, channel, *space) to logits or to a list of logits.
        config: None resolves it at the first call, from the device of the input. nnU-Net's predictors build a network
            before they choose a device.
        keep_memory: After inference on a CPU, keep freed heap memory for the next tile while the network exists.
    """
    _NetworkForward(config, keep_memory).install(network, config)
    return network


def restore_network[Network: nn.Module](network: Network) -> Network:
    """Remove every override in place, including activation checkpointing."""
    for module in network.modules():
        overrides.remove_override(module)
    return network


def decompose_instance_norm[Network: nn.Module](network: Network) -> Network:
    """Compute instance norms by two short sums, for a runtime whose own kernel uses one long float32 sum."""
    for layer in filter(cpu.is_affine_instance_norm, network.modules()):
        overrides.override_forward(layer, cpu.run_slicewise_instance_norm)
    return network


class _NetworkForward:
    """The override of the root module. It owns the configuration, and converts the input and the outputs."""

    def __init__(self, config: AccelerationConfig | None, keep_memory: bool) -> None:
        self.is_lazy, self.keep_memory = config is None, keep_memory
        self.needs_verification = config is None or not config.training
        self.verified_shapes: set[tuple[int, ...]] = set()

    def install(self, network: nn.Module, config: AccelerationConfig | None) -> None:
        self.config = config
        restore_network(network)
        if config and config.accelerate:
            for module in network.modules():
                implementation = None if overrides.has_foreign_forward(module) else find_implementation(module, config)
                if implementation and config.device.type == "cpu":
                    overrides.override_forward(module, partial(_run_eagerly, implementation.forward))
                elif implementation:
                    overrides.override_forward(module, implementation.forward)
            if config.device.type == "cpu":  # On CUDA, the cast to half precision converts the weights for free.
                with torch.inference_mode(False):
                    for parameter in network.parameters():
                        memory_format = get_channels_last_format(parameter.ndim)
                        parameter.data = parameter.data.contiguous(memory_format=memory_format)
        self.inner = overrides.get_forward(network)
        overrides.override_forward(network, self)

    def __call__(self, network: nn.Module, x: Tensor) -> Tensor | list[Tensor]:
        if _is_exporting():
            return _convert_outputs(self.inner(network, x))
        if self._is_unresolved(x) or self._is_unverified(network, x):
            (torch.compiler.disable(self._prepare) if torch.compiler.is_compiling() else self._prepare)(network, x)
        return self._run(network, x)

    def _is_unresolved(self, x: Tensor) -> bool:
        return self.config is None or (self.is_lazy and self.config.device.type != x.device.type)

    def _is_unverified(self, network: nn.Module, x: Tensor) -> bool:
        is_inference = self.needs_verification and x.is_cuda and not network.training and not torch.is_grad_enabled()
        is_accelerated = self.config is not None and self.config.accelerate
        return is_inference and is_accelerated and tuple(x.shape[1:]) not in self.verified_shapes

    def _prepare(self, network: nn.Module, x: Tensor) -> None:
        if self._is_unresolved(x):
            self.install(network, AccelerationConfig.resolve(x.device, training=True))
        if (config := self.config) and self._is_unverified(network, x):

            def run_with(candidate: AccelerationConfig, inputs: Tensor) -> Any:
                if candidate != self.config:
                    self.install(network, candidate)
                return self._run(network, inputs)

            try:
                config = replace(config, accelerate=verify_inference(network, config, x.shape, run_with).accelerate)
            finally:  # Running out of memory must not leave the float32 reference installed for the caller's retry.
                self.install(network, config)
            self.verified_shapes.add(tuple(x.shape[1:]))

    def _run(self, network: nn.Module, x: Tensor) -> Tensor | list[Tensor]:
        assert self.config is not None
        if x.device.type not in ("cpu", "cuda"):
            return _convert_outputs(self.inner(network, x))
        if self.config.accelerate and not torch.compiler.is_compiling():
            x = x.clone(memory_format=get_channels_last_format(x.ndim))
            if self.keep_memory and x.is_cpu and torch.is_inference_mode_enabled():
                retain_heap_memory_for(self)
        dtype = self.config.get_dtype(training=network.training)
        is_half = dtype != torch.float32
        # Autocast's weight cache would go stale in a CUDA graph, or between folds under a caller's own autocast.
        with torch.autocast(x.device.type, dtype if is_half else None, enabled=is_half, cache_enabled=False):
            outputs = self.inner(network, x)
        return _convert_outputs(outputs)


def _run_eagerly(forward: overrides.Forward, module: nn.Module, x: Tensor) -> Tensor:
    """A compiler or an exporter selects its own CPU kernels, and does best with torch's standard operations."""
    is_eager = x.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing()
    return (forward if is_eager else type(module).forward)(module, x)


def _convert_outputs(outputs: Tensor | list[Tensor]) -> Any:
    if isinstance(outputs, Tensor):
        return outputs.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    return [_convert_outputs(logits) for logits in outputs]


def _is_exporting() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()
