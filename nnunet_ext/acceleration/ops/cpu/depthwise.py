"""TEM's large depthwise convolutions on a CPU.

An algorithm maps ``x`` (batch, channel, *space) and kernels (channel, 1, *size) to one output for each kernel. A rule
selects it, and not a timing, so that a seeded run is repeatable.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nnunet_ext.acceleration.memory_format import convert_memory_format, get_channels_last_format
from nnunet_ext.acceleration.ops.cpu.convolution import convolve_blocked_depthwise
from nnunet_ext.acceleration.ops.cpu.fft_convolution import FftConvolution


def _convolve_directly(x: Tensor, kernels: list[Tensor]) -> list[Tensor]:
    x, convolve = convert_memory_format(x, get_channels_last_format(x.ndim)), getattr(torch, f"conv{x.ndim - 2}d")
    return [convolve(x, kernel, padding=[k // 2 for k in kernel.shape[2:]], groups=len(kernel)) for kernel in kernels]


ALGORITHMS: dict[str, Callable[[Tensor, list[Tensor]], list[Tensor]]] = {
    "fft": lambda x, kernels: list(FftConvolution.apply(convert_memory_format(x, torch.contiguous_format), *kernels)),
    "blocked": lambda x, kernels: [convolve_blocked_depthwise(x, kernel, None) for kernel in kernels],
    "direct": _convolve_directly,
}


def convolve_depthwise(x: Tensor, kernels: list[Tensor]) -> list[Tensor]:
    """Convolve ``x`` with each kernel by the fastest algorithm. The direct one has a very slow weight gradient."""
    if torch.is_grad_enabled():
        algorithm = "blocked" if x.dtype == torch.bfloat16 else "fft"
    else:
        is_large = max(kernel[0].numel() for kernel in kernels) > 7**3 and math.prod(x.shape[2:]) >= 2**15
        algorithm = "fft" if is_large and x.dtype != torch.bfloat16 else "direct"
    return ALGORITHMS[algorithm](x, kernels)
