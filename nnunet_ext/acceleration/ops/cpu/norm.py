"""Instance normalization that keeps the channels-last layout on a CPU.

torch's own layer copies to channels-first and back. ``GroupNorm(C, C)`` does not, but its channels-last kernel loses
the variance of a nearly constant tile, such as one of air, and silently gives wrong logits. The batch-norm kernels
used here make two passes, and their sums are kept short, so they stay exact on such tiles.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.acceleration.memory_format import get_channels_last_format

# Samples of fewer elements are normalized all at once: a Python loop over them would cost more than two copies.
_SMALL_SAMPLE = 2**18
# A sample's voxels are partitioned into rows of up to this many elements, each column of which is summed on its own.
_ROW = 4096
_CHUNK_ELEMENTS = 2**20  # for each thread
# From about this many terms, a running float32 sum of nearly equal values drifts enough to change labels.
LONG_SUM = 2**17


def normalize_instances(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize ``x`` (batch, channel, *space). ``weight`` and ``bias`` are float32; ``x`` may be bfloat16."""
    last = x.movedim(1, -1)
    voxels = last.flatten(1, -2)
    sample_count, voxel_count, channel_count = voxels.shape
    if voxel_count * channel_count >= _SMALL_SAMPLE:
        return _FoldedNorm.apply(_view_as_folded_rows(x), weight, bias, eps, last.shape)
    columns = voxels.transpose(0, 1).reshape(voxel_count, -1).contiguous()
    affine = (weight.repeat(sample_count), bias.repeat(sample_count))
    # functional.batch_norm would reject a map of one voxel, which nnU-Net's progressive patch sizes produce.
    columns = torch.native_batch_norm(columns, *affine, None, None, training=True, momentum=0, eps=eps)[0]
    result = columns.view(*last.shape[1:-1], sample_count, channel_count).movedim((-2, -1), (0, 1))
    return result.clone(memory_format=get_channels_last_format(x.ndim))


def normalize_in_place(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, activate: Callable[[Tensor], object]
) -> Tensor:
    """Normalize ``x`` without gradients, and apply the in-place ``activate`` to each chunk while it is in the cache."""
    if x[0].numel() < _SMALL_SAMPLE or not x.movedim(1, -1).is_contiguous():
        activate(x := normalize_instances(x, weight, bias, eps))
        return x
    rows = _view_as_folded_rows(x)
    mean, inverse_std = _compute_statistics(rows, weight, eps)
    for chunk in rows.split(max(_CHUNK_ELEMENTS * torch.get_num_threads() // rows[:, 0].numel(), 1), 1):
        _apply_affine(chunk, mean, inverse_std * weight, bias.expand_as(mean), out=chunk)
        activate(chunk)
    return x


def normalize_instances_slicewise(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize by elementary operations, summing each slice and then the slices."""
    pool = functional.avg_pool3d if x.ndim == 5 else functional.avg_pool2d

    def compute_mean(values: Tensor) -> Tensor:
        return pool(values, (1, *x.shape[3:])).mean(list(range(2, x.ndim)), keepdim=True)

    centered, per_channel = x - compute_mean(x), (-1, *[1] * (x.ndim - 2))
    # In this order: OpenVINO takes centered * (weight / sqrt(...)) for its own norm, and fuses it wrongly.
    return centered * (compute_mean(centered * centered) + eps).rsqrt() * weight.view(per_channel) + bias.view(
        per_channel
    )


class _FoldedNorm(torch.autograd.Function):
    """Works on ``rows`` (sample, row, fold * channel), whose voxels and channels have the channels-last ``shape``."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, eps: float, shape: torch.Size) -> Tensor:
        mean, inverse_std = _compute_statistics(rows, weight, eps)
        ctx.save_for_backward(rows, weight, mean, inverse_std)
        # Not a view of another tensor, so that an activation may overwrite it.
        result = torch.empty_like(rows.view(shape).movedim(-1, 1))
        _apply_affine(rows, mean, inverse_std * weight, bias.expand_as(mean), out=result.movedim(1, -1).view_as(rows))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        rows, weight, mean, inverse_std = ctx.saved_tensors
        grad = grads[0].movedim(1, -1).contiguous().view_as(rows)
        channel_count, fold = len(weight), rows.shape[2] // len(weight)
        kernel = partial(torch.ops.aten.native_batch_norm_backward, train=True, eps=0, output_mask=[False, True, True])
        no_running_statistics = (None, None)
        sums = [
            torch.stack(kernel(g, x, weight.repeat(fold), *no_running_statistics, m, s)[1:])
            for g, x, m, s in zip(grad, rows, mean.repeat(1, fold), inverse_std.repeat(1, fold), strict=True)
        ]
        weight_grad, bias_grad = torch.stack(sums).unflatten(2, (fold, channel_count)).sum(2).unbind(1)
        # The input's gradient is gain * (grad - mean(grad) - normalized * mean(grad * normalized)).
        gain = (inverse_std * weight).to(rows.dtype)
        factor = -gain.to(weight.dtype) / (rows.shape[1] * fold)
        result = torch.empty_like(rows)
        _apply_affine(rows, mean, factor * weight_grad * inverse_std, factor * bias_grad, out=result)
        return result.addcmul_(grad, gain.repeat(1, fold)[:, None]), weight_grad.sum(0), bias_grad.sum(0), None, None


def _view_as_folded_rows(x: Tensor) -> Tensor:
    """Return (sample, row, fold * channel). It is a view if ``x`` is channels-last."""
    channel_count, voxel_count = x.shape[1], x.shape[2:].numel()
    fold = math.gcd(voxel_count, 2 ** max(0, int(math.log2(_ROW / channel_count))))
    return x.movedim(1, -1).contiguous().view(len(x), voxel_count // fold, fold * channel_count)


def _compute_statistics(rows: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the mean and the inverse standard deviation (sample, channel)."""
    unused = weight.new_zeros(rows.shape[2])  # Float32 running statistics make the kernel return float32.
    stats = [torch.stack(torch.batch_norm_update_stats(sample, unused, unused.clone(), 0)) for sample in rows]
    means, variances = torch.stack(stats).unflatten(2, (-1, len(weight))).unbind(1)
    return means.mean(1), (variances.mean(1) + means.var(1, correction=0) + eps).rsqrt()


def _apply_affine(rows: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, out: Tensor) -> None:
    """Write ``(rows - mean) * scale + shift`` in one pass and in float32, with terms of shape (sample, channel)."""
    terms = torch.stack([scale, shift, mean, torch.ones_like(mean)], 1).repeat(1, 1, rows.shape[2] // mean.shape[1])
    for sample, target, (w, b, m, variance) in zip(rows, out, terms, strict=True):
        outputs = (target, w.new_empty(0), w.new_empty(0))
        torch.native_batch_norm(sample, w, b, m, variance, training=False, momentum=0, eps=0, out=outputs)
