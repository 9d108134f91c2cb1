"""Instance normalization fused with its activation, on ``x`` (batch, voxel, channel).

Each pass reads its inputs twice: once for float32 sums over chunks of voxels, and once to apply the result. A chunk's
sums are taken around its first voxel, which keeps the variance of a nearly constant tile exact. ``statistics`` is
(batch, 2, channel), with the mean and the inverse standard deviation.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.acceleration.ops.triton.launching import launch_kernel

_MAX_CHUNK_COUNT = 512
_TILE_ELEMENT_COUNT = 4096
_SIZES = ["voxel_count", "chunk_size", "chunk_count", "vector_count"]  # One compilation serves all layers.


@triton.jit
def _apply_activation(z, slope, MISH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the activation of ``z`` and its derivative: Mish, or LeakyReLU with ``slope``."""
    if MISH:
        e = tl.exp(tl.minimum(z, 20))
        inverse = 1 / (e * (e + 2) + 2)
        gate = e * (e + 2) * inverse  # tanh(softplus(z))
        return z * gate, gate + z * (4 * e * inverse) * ((e + 1) * inverse)
    else:  # noqa: RET505
        derivative = tl.where(z > 0, 1, slope)
        return z * derivative, derivative


@triton.jit
def _load_coefficients(statistics_pointer, weight_pointer, bias_pointer, sample, channels, channel_count):  # type: ignore[no-untyped-def]
    mask, pointers = channels < channel_count, statistics_pointer + sample * 2 * channel_count + channels
    mean, inverse_std = tl.load(pointers, mask, 0), tl.load(pointers + channel_count, mask, 0)
    weight, bias = tl.load(weight_pointer + channels, mask, 0), tl.load(bias_pointer + channels, mask, 0)
    return mean[None, :], inverse_std[None, :], weight[None, :], bias[None, :]


@triton.jit(do_not_specialize=_SIZES)
def _sum_chunks_kernel(  # type: ignore[no-untyped-def]
    x_pointer, gradient_pointer, statistics_pointer, weight_pointer, bias_pointer, partial_pointer,
    voxel_count, chunk_size, vector_count, slope,
    VECTOR: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, MISH: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Forward: each chunk's mean and sum of squared deviations. Backward: its gradients of the bias and the weight."""
    channel_count, sample = vector_count * VECTOR, tl.program_id(2).to(tl.int64)
    channels, first_voxel = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C), tl.program_id(1) * chunk_size
    start, count = (
        (sample * voxel_count + first_voxel) * channel_count,
        tl.minimum(chunk_size, voxel_count - first_voxel),
    )
    is_channel = channels < channel_count
    if BACKWARD:
        mean, inverse_std, weight, bias = _load_coefficients(
            statistics_pointer, weight_pointer, bias_pointer, sample, channels, channel_count
        )
    else:
        shift = tl.load(x_pointer + start + channels, is_channel, 0).to(tl.float32)
    first, second = tl.zeros((BLOCK_V, BLOCK_C), tl.float32), tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    for offset in range(0, count, BLOCK_V):
        voxels = offset + tl.arange(0, BLOCK_V)
        offsets, mask = (
            voxels[:, None] * channel_count + channels[None, :],
            (voxels < count)[:, None] & is_channel[None, :],
        )
        x = tl.load(x_pointer + start + offsets, mask, 0).to(tl.float32)
        if BACKWARD:
            normalized = (x - mean) * inverse_std
            gradient = tl.load(gradient_pointer + start + offsets, mask, 0).to(tl.float32)
            gradient *= _apply_activation(normalized * weight + bias, slope, MISH)[1]
            first += gradient
            second += gradient * normalized
        else:
            centered = tl.where(mask, x - shift[None, :], 0)
            first += centered
            second += centered * centered
    first_sum, second_sum = tl.sum(first, 0), tl.sum(second, 0)
    if not BACKWARD:
        first_sum, second_sum = shift + first_sum / count, tl.maximum(second_sum - first_sum * first_sum / count, 0)
    pointers = partial_pointer + (sample * tl.num_programs(1) + tl.program_id(1)) * 2 * channel_count + channels
    tl.store(pointers, first_sum, is_channel)
    tl.store(pointers + channel_count, second_sum, is_channel)


@triton.jit(do_not_specialize=[*_SIZES, "channel_count"])
def _merge_chunks_kernel(  # type: ignore[no-untyped-def]
    partial_pointer, result_pointer, voxel_count, chunk_size, chunk_count, channel_count, eps,
    MAX_CHUNK_COUNT: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Reduce (batch, chunk, 2, channel) over the chunks: to ``statistics``, or backward to the two sums."""
    sample, channels, chunks = tl.program_id(1), tl.program_id(0) * 8 + tl.arange(0, 8), tl.arange(0, MAX_CHUNK_COUNT)
    pointers = partial_pointer + (sample * chunk_count + chunks)[:, None] * 2 * channel_count + channels[None, :]
    mask = (chunks < chunk_count)[:, None] & (channels < channel_count)[None, :]
    first, second = tl.load(pointers, mask, 0), tl.load(pointers + channel_count, mask, 0)
    if BACKWARD:
        first_result, second_result = tl.sum(first, 0), tl.sum(second, 0)
    else:
        counts = tl.maximum(tl.minimum(chunk_size, voxel_count - chunks * chunk_size), 0).to(tl.float32)[:, None]
        first_result = tl.sum(first * counts, 0) / voxel_count
        deviation = first - first_result[None, :]
        second_result = tl.rsqrt(tl.sum(second + counts * deviation * deviation, 0) / voxel_count + eps)
    result_pointers = result_pointer + sample * 2 * channel_count + channels
    tl.store(result_pointers, first_result, channels < channel_count)
    tl.store(result_pointers + channel_count, second_result, channels < channel_count)


@triton.jit(do_not_specialize=_SIZES)
def _apply_kernel(  # type: ignore[no-untyped-def]
    x_pointer, gradient_pointer, statistics_pointer, weight_pointer, bias_pointer, sum_pointer, result_pointer,
    voxel_count, vector_count, slope,
    VECTOR: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, MISH: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Write the output, or backward the gradient of ``x``."""
    channel_count, sample = vector_count * VECTOR, tl.program_id(1).to(tl.int64)
    block_count = tl.cdiv(channel_count, BLOCK_C)
    channels = tl.program_id(0) % block_count * BLOCK_C + tl.arange(0, BLOCK_C)
    first_voxel = tl.program_id(0) // block_count * BLOCK_V
    start, voxels, is_channel = (
        (sample * voxel_count + first_voxel) * channel_count,
        tl.arange(0, BLOCK_V),
        channels < channel_count,
    )
    offsets = voxels[:, None] * channel_count + channels[None, :]
    mask = (voxels < voxel_count - first_voxel)[:, None] & is_channel[None, :]
    mean, inverse_std, weight, bias = _load_coefficients(
        statistics_pointer, weight_pointer, bias_pointer, sample, channels, channel_count
    )
    normalized = (tl.load(x_pointer + start + offsets, mask, 0).to(tl.float32) - mean) * inverse_std
    result, derivative = _apply_activation(normalized * weight + bias, slope, MISH)
    if BACKWARD:
        gradient = tl.load(gradient_pointer + start + offsets, mask, 0).to(tl.float32) * derivative
        sum_pointers = sum_pointer + sample * 2 * channel_count + channels
        first_mean = tl.load(sum_pointers, is_channel, 0) / voxel_count
        second_mean = tl.load(sum_pointers + channel_count, is_channel, 0) / voxel_count
        result = weight * inverse_std * (gradient - first_mean[None, :] - normalized * second_mean[None, :])
    tl.store(result_pointer + start + offsets, result.to(result_pointer.dtype.element_ty), mask)


class Activation(NamedTuple):
    slope: float
    mish: bool


def run_pass(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, activation: Activation, saved: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """Return the output and ``statistics``.

    With ``saved`` as (the output's gradient, ``statistics``), return the gradient of ``x``, and those of ``bias`` and
    ``weight`` for each sample as (batch, 2, channel).
    """
    sample_count, voxel_count, channel_count = len(x), x.shape[1:-1].numel(), x.shape[-1]
    vector = min(8, channel_count & -channel_count)
    block_c = min(32, triton.next_power_of_2(channel_count))
    block_v, block_count = _TILE_ELEMENT_COUNT // block_c, triton.cdiv(channel_count, block_c)
    target_chunk_count = min(_MAX_CHUNK_COUNT, triton.cdiv(4 * _MAX_CHUNK_COUNT, sample_count * block_count))
    chunk_size = triton.cdiv(voxel_count, target_chunk_count * block_v) * block_v
    chunk_count, is_backward = triton.cdiv(voxel_count, chunk_size), saved is not None
    partials = x.new_empty(sample_count, chunk_count, 2, channel_count, dtype=torch.float32)
    reduced, result = partials.new_empty(sample_count, 2, channel_count), torch.empty_like(x)
    inputs = (x, *(saved or (x, reduced)), weight, bias)
    options = (channel_count // vector, activation.slope, vector, block_v, block_c, activation.mish, is_backward)
    launch_kernel(
        _sum_chunks_kernel,
        (block_count, chunk_count, sample_count),
        *inputs,
        partials,
        voxel_count,
        chunk_size,
        *options,
        warp_count=8,
    )
    launch_kernel(
        _merge_chunks_kernel,
        (triton.cdiv(channel_count, 8), sample_count),
        partials,
        reduced,
        voxel_count,
        chunk_size,
        chunk_count,
        channel_count,
        eps,
        _MAX_CHUNK_COUNT,
        is_backward,
    )
    launch_kernel(
        _apply_kernel,
        (triton.cdiv(voxel_count, block_v) * block_count, sample_count),
        *inputs,
        reduced,
        result,
        voxel_count,
        *options,
    )
    return result, reduced
