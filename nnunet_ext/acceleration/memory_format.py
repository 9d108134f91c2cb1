"""The two memory formats of a feature map (batch, channel, *space): contiguous and channels-last."""

from typing import Any

import torch
from torch import Tensor


def get_channels_last_format(ndim: int) -> torch.memory_format:
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(ndim, torch.contiguous_format)


def get_memory_format(x: Tensor) -> torch.memory_format:
    return torch.contiguous_format if x.is_contiguous() else get_channels_last_format(x.ndim)


def convert_memory_format(x: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Like ``contiguous``, but the gradient returns in the format of ``x``. Arithmetic across formats is slow."""
    if x.is_contiguous(memory_format=memory_format) or torch.compiler.is_compiling():
        return x.contiguous(memory_format=memory_format)
    return _MemoryFormatConversion.apply(x, memory_format)


class _MemoryFormatConversion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, memory_format: torch.memory_format) -> Tensor:
        ctx.input_format = get_memory_format(x)
        return x.contiguous(memory_format=memory_format)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0].contiguous(memory_format=ctx.input_format), None
