"""Registration of custom operators, which ``torch.compile`` calls as they are while it fuses the code around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def define_operator(
    function: Callable[..., Any],
    allocate_outputs: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Any:
    """Register ``function`` as ``torch.ops.nnunet_ext.NAME``, and return that operator.

    ``function`` must cache no device tensor, since the compiler may run it in the memory pool of a CUDA graph.
    ``torch.library.custom_op`` would import the compiler at the first call, which adds seconds to a prediction.
    """
    name = function.__name__.removeprefix("_")
    qualified_name = f"nnunet_ext::{name}"
    torch.library.define(qualified_name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(qualified_name, ("cpu", "cuda"), function)
    torch.library.register_fake(qualified_name, allocate_outputs)
    if backward:
        torch.library.register_autograd(qualified_name, backward, setup_context=setup_context)
    return getattr(torch.ops.nnunet_ext, name).default


def to_volume(x: Tensor) -> Tensor:
    """Convert (batch, channel, *space) to contiguous (batch, z, y, x, channel). A 2D map has one slice."""
    return (x if x.ndim == 5 else x.unsqueeze(2)).movedim(1, -1).contiguous()


def from_volume(volume: Tensor, ndim: int) -> Tensor:
    """View the result of ``to_volume`` as a channels-last map of ``ndim`` axes."""
    return (volume if ndim == 5 else volume.squeeze(1)).movedim(-1, 1)


def cast_for_autocast(x: Tensor) -> Tensor:
    """Cast ``x`` as autocast casts the input of a convolution."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x
