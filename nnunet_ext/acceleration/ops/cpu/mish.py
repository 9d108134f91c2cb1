"""Mish in bfloat16 on a CPU, where torch's exp, log and tanh cost as much as the convolution before them.

There are only 65,536 bfloat16 numbers, so two tables contain every value and every derivative.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nnunet_ext.acceleration.memory_format import get_channels_last_format

_CHUNK_SIZE = 2**18  # Its 64-bit indices stay in the cache.


class Mish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _look_up_table(_build_tables()[0], x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return _look_up_table(_build_tables()[1], *ctx.saved_tensors).mul_(grads[0])


@functools.cache
def _build_tables() -> tuple[Tensor, Tensor]:
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float()
    return torch.nn.functional.mish(x).bfloat16(), torch.ops.aten.mish_backward(torch.ones_like(x), x).bfloat16()


def _look_up_table(table: Tensor, x: Tensor) -> Tensor:
    x = x.contiguous(memory_format=get_channels_last_format(x.ndim))
    result = torch.empty_like(x)
    table = table.view(torch.int16)  # gather would take bfloat16 through float32.
    bits, values = (t.as_strided([x.numel()], [1]) for t in (x.view(torch.uint16), result.view(torch.int16)))
    for chunk, out in zip(bits.split(_CHUNK_SIZE), values.split(_CHUNK_SIZE), strict=True):
        rows = 1 if len(chunk) % 64 else 64  # gather spreads its rows over the threads.
        out.copy_(table.expand(rows, -1).gather(1, chunk.long().view(rows, -1)).flatten())
    return result
