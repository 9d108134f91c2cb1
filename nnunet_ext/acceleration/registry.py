"""The implementations of each operation, in order of preference."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.ops.cpu import layers as cpu
from nnunet_ext.acceleration.ops.cuda import layers as cuda
from nnunet_ext.acceleration.ops.cuda import texture
from nnunet_ext.architectures.tgunet import TextureEnhancement


class Implementation(NamedTuple):
    """A replacement for a module's ``forward``, called as ``forward(module, x)`` with the same result."""

    device_type: str
    forward: Callable[..., Any]
    is_supported: Callable[[Any, AccelerationConfig], bool] = lambda module, config: True


# An operation is a module's exact type: a subclass may compute anything.
_OPERATIONS: dict[tuple[type[nn.Module], ...], list[Implementation]] = {
    (nn.Sequential,): [
        Implementation("cuda", cuda.run_sequential, cuda.has_fusable_layers),
        Implementation("cpu", cpu.run_convolution_block, lambda block, config: cpu.is_convolution_block(block)),
    ],
    (nn.Conv2d, nn.Conv3d): [
        Implementation("cuda", cuda.run_convolution, cuda.is_convolution_supported),
        Implementation("cpu", cpu.run_cpu_convolution, lambda layer, config: layer.padding_mode == "zeros"),
    ],
    (nn.ConvTranspose2d, nn.ConvTranspose3d): [
        Implementation("cuda", cuda.run_transposed_convolution, cuda.is_transposed_convolution_supported)
    ],
    (nn.InstanceNorm2d, nn.InstanceNorm3d): [
        Implementation("cuda", cuda.run_instance_norm, cuda.is_instance_norm_supported),
        Implementation("cpu", cpu.run_cpu_instance_norm, lambda layer, config: cpu.is_affine_instance_norm(layer)),
    ],
    (nn.Mish,): [Implementation("cpu", cpu.run_mish, lambda layer, config: not layer.inplace)],
    (nn.Upsample,): [Implementation("cuda", cuda.run_upsample)],
    (TextureEnhancement,): [
        Implementation("cuda", texture.run_fused_texture, texture.is_fused_texture_supported),
        Implementation("cuda", texture.run_texture, texture.is_texture_supported),
        Implementation("cpu", cpu.run_cpu_texture, texture.is_texture_supported),
    ],
}
_CPU_NORM_FALLBACK = Implementation(
    "cpu", cpu.run_native_instance_norm, lambda layer, config: isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d)
)
IMPLEMENTATIONS = {module_type: entries for types, entries in _OPERATIONS.items() for module_type in types}


def find_implementation(module: nn.Module, config: AccelerationConfig) -> Implementation | None:
    """Return the preferred implementation that supports ``module`` on the device of ``config``, if there is one."""
    for implementation in [*IMPLEMENTATIONS.get(type(module), ()), _CPU_NORM_FALLBACK]:
        if implementation.device_type == config.device.type and implementation.is_supported(module, config):
            return implementation
    return None
