"""Several depthwise convolutions of one input, through one Fourier transform of it.

The cost does not depend on the kernels' sizes. ``x`` is (batch, channel, *space), and each kernel (channel, 1, *size)
with odd sizes. The convolutions keep the size, pad with zeros, and are computed in float32 or better.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_VOXELS_PER_GROUP = 2**19  # Channels are processed in groups of about this many voxels, to stay in the cache.
# oneMKL's inverse FFT overflows the heap if the second axis is more than this many times as long as the first.
_MAX_ASPECT_RATIO = 16


class FftConvolution(torch.autograd.Function):
    """``apply(x, *kernels)`` returns the output of each kernel, channels-first and in the data type of ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *kernels: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *kernels)
        fft, outputs = _SpatialTransform(x, kernels), tuple(x.new_empty(x.shape) for _ in kernels)
        for group in fft.iterate_groups():
            spectrum = fft.transform(x[:, group])
            for kernel, output in zip(kernels, outputs, strict=True):
                output[:, group] = fft.invert(spectrum * fft.transform_kernel(kernel[group], 1))
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, ...]:
        x, *kernels = ctx.saved_tensors
        fft = _SpatialTransform(x, kernels)
        x_gradient, *gradients = (tensor.new_empty(tensor.shape) for tensor in (x, *kernels))
        for group in fft.iterate_groups():
            conjugate = fft.transform(x[:, group]).conj_physical_()
            total = torch.zeros_like(conjugate)
            for kernel, output_gradient, gradient in zip(kernels, output_gradients, gradients, strict=True):
                spectrum = fft.transform(output_gradient[:, group])
                total.addcmul_(spectrum, fft.transform_kernel(kernel[group], -1))
                gradient[group] = fft.invert_to_kernel(spectrum.mul_(conjugate).sum(0), kernel.shape[2:])
            x_gradient[:, group] = fft.invert(total)
        return x_gradient, *gradients


class _SpatialTransform:
    """Transforms over the spatial axes, zero-padded so that no kernel wraps around."""

    def __init__(self, x: Tensor, kernels: Sequence[Tensor]) -> None:
        self.x, self.real = x, torch.promote_types(x.dtype, torch.float32)
        radii = [max(sizes) // 2 for sizes in zip(*(kernel.shape[2:] for kernel in kernels), strict=True)]
        self.lengths = [_find_fast_length(n + r) for n, r in zip(x.shape[2:], radii, strict=True)]
        self.lengths[0] = _find_fast_length(max(self.lengths[0], math.ceil(self.lengths[1] / _MAX_ASPECT_RATIO)))
        self.inside = (slice(None), slice(None), *map(slice, x.shape[2:]))
        self.step = min(x.shape[1], max(1, _VOXELS_PER_GROUP // x[:, 0].numel()))
        self.padded = x.new_zeros(len(x), self.step, *self.lengths, dtype=self.real)

    def iterate_groups(self) -> Iterator[slice]:
        return (slice(first, first + self.step) for first in range(0, self.x.shape[1], self.step))

    def transform(self, values: Tensor) -> Tensor:
        padded = self.padded[:, : values.shape[1]]
        padded[self.inside] = values
        return torch.fft.rfftn(padded, self.lengths)

    def invert(self, spectrum: Tensor) -> Tensor:
        """Invert without the division by the voxel count, which ``transform_kernel`` has applied."""
        return torch.fft.irfftn(spectrum, self.lengths, norm="forward")[self.inside]

    def transform_kernel(self, kernel: Tensor, sign: int) -> Tensor:
        """Return the factor (channel, *frequencies) that applies ``kernel``, or with a ``sign`` of -1 its mirror image.

        A kernel has so few entries that one small matrix product for each axis is faster than an FFT.
        """
        spectrum = (kernel[:, 0].to(self.real) / math.prod(self.lengths)).to(self.real.to_complex())
        for axis, size in enumerate(kernel.shape[2:]):
            spectrum = spectrum.movedim(1, -1) @ self._get_dft_matrix(axis, size, sign).T
        return spectrum

    def invert_to_kernel(self, spectrum: Tensor, sizes: Sequence[int]) -> Tensor:
        """Return the kernel's gradient (channel, 1, *sizes), computing only those entries of the inverse transform."""
        for axis in reversed(range(len(sizes))):
            dft_matrix = self._get_dft_matrix(axis, sizes[axis], -1)
            if axis == len(sizes) - 1:  # Only half of this axis is stored. Its inner entries stand for two each.
                dft_matrix = torch.cat([dft_matrix[:1], 2 * dft_matrix[1:-1], dft_matrix[-1:]])
            spectrum = (spectrum @ dft_matrix).movedim(-1, 1)
        return spectrum.real[:, None] / math.prod(self.lengths)

    def _get_dft_matrix(self, axis: int, size: int, sign: int) -> Tensor:
        length = self.lengths[axis]
        stored = length // 2 + 1 if axis == len(self.lengths) - 1 else length
        return _build_dft_matrix(length, size, sign, self.real.to_complex(), self.x.device)[:stored]


@functools.lru_cache(maxsize=256)
def _build_dft_matrix(length: int, size: int, sign: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return exp(sign 2 pi i f t / length) as (frequency f, tap t), with taps counted from the kernel's center."""
    turns = torch.outer(torch.arange(length), torch.arange(size) - size // 2).double() / length
    return torch.exp(sign * 2j * math.pi * turns).to(device, dtype)


def _find_fast_length(minimum: int) -> int:
    """Return the next even length that has no prime factor above 7."""
    return next(n for n in itertools.count(minimum + minimum % 2, 2) if pow(2 * 3 * 5 * 7, n.bit_length(), n) == 0)
