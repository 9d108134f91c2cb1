"""Reading a ``NetworkSpec`` from the plans, and the deep supervision interface of a network."""

import pydoc
from functools import partial
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import nn

from nnunet_ext.architectures.spec import NetworkSpec
from nnunet_ext.utils.errors import UserError


def create_network_spec(
    configuration: ConfigurationManager, input_channels: int, num_classes: int, *, batch_norm: bool = False
) -> NetworkSpec:
    """Read the plans of a plain or residual-encoder U-Net. ``batch_norm`` replaces their norm."""
    options, dims = configuration.network_arch_init_kwargs, len(configuration.patch_size)
    if missing := {"features_per_stage", "kernel_sizes", "strides", "norm_op", "nonlin"} - options.keys():
        raise UserError(
            f"The plans' arch_kwargs lack {', '.join(sorted(missing))}, expected those of a U-Net. "
            "Choose other plans (-p)."
        )

    def get_layer_factory(key: str) -> Any:
        layer_class: Any = pydoc.locate(options[key]) if options[key] else nn.Identity
        return partial(layer_class, **options.get(f"{key}_kwargs") or {})

    def get_axis_values(key: str) -> list[list[int]]:
        return [[entry] * dims if isinstance(entry, int) else list(entry) for entry in options[key]]

    norm = getattr(nn, f"BatchNorm{dims}d") if batch_norm else get_layer_factory("norm_op")
    stages = (list(options["features_per_stage"]), get_axis_values("kernel_sizes"), get_axis_values("strides"))
    return NetworkSpec(
        input_channels, num_classes, *stages, norm, get_layer_factory("nonlin"), configuration.patch_size
    )


def has_deep_supervision(network: nn.Module) -> bool:
    """Return whether ``network`` has nnU-Net's switch ``decoder.deep_supervision``."""
    return hasattr(getattr(network, "decoder", None), "deep_supervision")


def set_deep_supervision(network: Any, enabled: bool) -> None:
    """Set that switch, if it exists."""
    if has_deep_supervision(network):
        network.decoder.deep_supervision = enabled


def get_supervised_outputs(network: nn.Module) -> list[Any]:
    """Return the ``Supervised`` entries of a network that declares its own, or else an empty list."""
    return getattr(getattr(network, "decoder", None), "supervision", None) or []
