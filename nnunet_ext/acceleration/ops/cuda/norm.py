"""Instance normalization fused with its activation, as a custom operator on contiguous (batch, *space, channel).

It saves only its input and two numbers for each sample and channel. ``weight`` and ``bias`` are float32. The activation
is Mish, or else LeakyReLU with ``slope``, which is 0 for ReLU and 1 for none.
"""

from typing import Any

import torch
from torch import Tensor

from nnunet_ext.acceleration.ops.cuda.library import define_operator


def _normalize_and_activate(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float, mish: bool
) -> tuple[Tensor, Tensor]:
    from nnunet_ext.acceleration.ops.triton import norm

    return norm.run_pass(x.contiguous(), weight, bias, eps, norm.Activation(slope, mish), None)


def _compute_norm_gradients(
    x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, gradient: Tensor, slope: float, mish: bool
) -> tuple[Tensor, Tensor]:
    from nnunet_ext.acceleration.ops.triton import norm

    saved = (gradient.contiguous(), statistics)
    return norm.run_pass(x.contiguous(), weight, bias, 0.0, norm.Activation(slope, mish), saved)


def _allocate_outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], 2, x.shape[-1], dtype=torch.float32)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.activation = inputs[4:]


def _run_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x_gradient, sums = compute_norm_gradients(*ctx.saved_tensors, gradient.contiguous(), *ctx.activation)
    return x_gradient, sums[:, 1].sum(0), sums[:, 0].sum(0), None, None, None


normalize_and_activate = define_operator(_normalize_and_activate, _allocate_outputs, _run_backward, _save_inputs)
compute_norm_gradients = define_operator(_compute_norm_gradients, _allocate_outputs)
