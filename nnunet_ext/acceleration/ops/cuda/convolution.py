"""Convolution and its two gradients as custom operators, each of which runs the fastest of several kernels.

Maps are contiguous (batch, z, y, x, channel), and weights (output channel, z, y, x, input channel of the group).
cuDNN leaves tensor cores partly idle on few channels, so the alternatives fold neighboring voxels into channels, or
reuse each loaded tile for several kernel taps in Triton.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnunet_ext.acceleration.config import is_triton_available
from nnunet_ext.acceleration.kernel_selection import run_selected_kernel
from nnunet_ext.acceleration.ops.cuda.library import define_operator

Candidates = dict[str, Callable[[], Tensor]]
_MAX_FOLDED_CHANNEL_COUNT = 64


class Geometry(NamedTuple):
    """The arguments of a convolution, each for the axes (z, y, x)."""

    stride: Sequence[int] = (1, 1, 1)
    padding: Sequence[int] = (0, 0, 0)
    dilation: Sequence[int] = (1, 1, 1)
    groups: int = 1

    def get_output_shape(self, x: Tensor, weight: Tensor) -> tuple[int, ...]:
        axes = zip(x.shape[1:4], weight.shape[1:4], self.stride, self.padding, self.dilation, strict=True)
        return x.shape[0], *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes), weight.shape[0]


def _convolve_volume(
    x: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Tensor:
    geometry = Geometry(stride, padding, dilation, groups)
    return _run_fastest("convolution", x, weight, geometry, list_convolution_kernels(x, weight, geometry))


def _compute_convolution_gradient(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    of_weight: bool,
) -> Tensor:
    """Return the gradient of ``weight`` if ``of_weight`` is set, and otherwise that of ``x``."""
    geometry = Geometry(stride, padding, dilation, groups)
    list_kernels = list_weight_gradient_kernels if of_weight else list_input_gradient_kernels
    candidates = list_kernels(gradient.contiguous(), x, weight, geometry)
    return _run_fastest("weight gradient" if of_weight else "input gradient", x, weight, geometry, candidates)


def _run_fastest(operation: str, x: Tensor, weight: Tensor, geometry: Geometry, candidates: Candidates) -> Tensor:
    key = f"{operation} {x.dtype} {list(x.shape)} {list(weight.shape)} {[list(axes) for axes in geometry[:3]]}"
    # Autograd would forbid an in-place activation on a result that it knows to be a view.
    return run_selected_kernel(key, candidates).contiguous().detach()


def list_convolution_kernels(x: Tensor, weight: Tensor, geometry: Geometry) -> Candidates:
    """Return the equivalent kernels by name. The first is the default, for a shape that has not been timed."""
    return {name: partial(kernel, x, weight, geometry) for name, kernel in _find_kernels(x, weight, geometry).items()}


def _find_kernels(x: Tensor, weight: Tensor, geometry: Geometry) -> dict[str, Callable[..., Tensor]]:
    kernels: dict[str, Callable[..., Tensor]] = {
        f"cudnn fold {fold}": partial(_convolve_folded, fold) for fold in _list_folds(x, weight, geometry)
    }
    if _can_use_triton(x):
        from nnunet_ext.acceleration.ops.triton import convolution

        kernels |= convolution.find_convolution_kernels(x, weight, geometry)
    return kernels


def list_input_gradient_kernels(gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Candidates:
    """Without a stride, the gradient is also a convolution of ``gradient`` with the transposed, mirrored weight."""
    candidates: Candidates = {"cudnn": partial(_run_cudnn_backward, 0, gradient, x, weight, geometry)}
    axes = zip(weight.shape[1:4], geometry.padding, geometry.dilation, strict=True)
    transposed = geometry._replace(padding=[d * (k - 1) - p for k, p, d in axes])
    if max(geometry.stride) > 1 or min(transposed.padding) < 0:
        return candidates
    grouped = weight.unflatten(0, (geometry.groups, -1)).transpose(1, -1)

    def run_kernel(kernel: Callable[..., Tensor]) -> Tensor:
        return kernel(gradient, grouped.flip(2, 3, 4).flatten(0, 1).contiguous(), transposed)

    template = weight.new_empty(()).expand(x.shape[-1], *grouped.shape[2:])
    kernels = _find_kernels(gradient, template, transposed)
    return candidates | {name: partial(run_kernel, kernel) for name, kernel in kernels.items()}


def list_weight_gradient_kernels(gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Candidates:
    kernels: dict[str, Callable[..., Tensor]] = {
        f"cudnn fold {fold}": partial(_compute_folded_weight_gradient, fold)
        for fold in _list_folds(x, weight, geometry)
    }
    if _can_use_triton(x):
        from nnunet_ext.acceleration.ops.triton import weight_gradient

        kernels |= weight_gradient.find_gradient_kernels(x, weight, geometry)
    return {name: partial(kernel, gradient, x, weight, geometry) for name, kernel in kernels.items()}


def _can_use_triton(x: Tensor) -> bool:
    return x.dtype in (torch.float16, torch.bfloat16) and is_triton_available(x.device)


def _list_folds(x: Tensor, weight: Tensor, geometry: Geometry) -> list[tuple[int, int]]:
    """Return how many neighbors along x can be viewed as the channels of one (output voxel, input voxel)."""
    folds = [(1, 1)]
    if (weight.shape[3], geometry.stride[2], geometry.padding[2], geometry.dilation[2], geometry.groups) == (
        3,
        1,
        1,
        1,
        1,
    ):
        if x.shape[-1] < 8:
            folds = [(8, 8), *folds]
        elif min(x.shape[-1], len(weight)) <= _MAX_FOLDED_CHANNEL_COUNT:
            folds += [(2, 1), (4, 1), (2, 2), (4, 2)]
    return [fold for fold in folds if x.shape[3] % fold[0] == 0]


def _fold_voxels(x: Tensor, factor: int) -> Tensor:
    return x.view(*x.shape[:3], x.shape[3] // factor, -1)


def _convolve_folded(fold: tuple[int, int], x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if fold == (1, 1):
        return _run_cudnn(x, weight, geometry)
    selector = _build_fold_selector(fold, weight)
    folded_weight = torch.einsum("OzykI,oibk->oOzybiI", weight, selector).flatten(-2).flatten(0, 1).contiguous()
    y = _run_cudnn(_fold_voxels(x, fold[1]), folded_weight, _fold_geometry(geometry, fold))
    return y.reshape(*y.shape[:3], -1, len(weight))


def _compute_folded_weight_gradient(
    fold: tuple[int, int], gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor:
    if fold == (1, 1):
        return _run_cudnn_backward(1, gradient, x, weight, geometry)
    selector = _build_fold_selector(fold, weight)
    template = weight.new_empty(fold[0] * len(weight), *weight.shape[1:3], selector.shape[2], fold[1] * x.shape[-1])
    folded = (_fold_voxels(gradient, fold[0]), _fold_voxels(x, fold[1]), template, _fold_geometry(geometry, fold))
    folded_gradient = _run_cudnn_backward(1, *folded).unflatten(-1, (fold[1], -1)).unflatten(0, (fold[0], -1))
    return torch.einsum("oOzybiI,oibk->OzykI", folded_gradient, selector)


def _fold_geometry(geometry: Geometry, fold: tuple[int, int]) -> Geometry:
    return geometry._replace(stride=(*geometry.stride[:2], fold[0] // fold[1]))


def _build_fold_selector(fold: tuple[int, int], weight: Tensor) -> Tensor:
    """Return which tap connects two folded voxels, one-hot as (output offset, input offset, folded tap, tap).

    They are connected if ``(folded tap - 1) * fold[1] + input offset == output offset + tap - 1``.
    """
    length = fold[0] + 2 * fold[1]
    identity = torch.eye(length, device=weight.device, dtype=weight.dtype)
    return identity.as_strided((*fold, length // fold[1], 3), (1, length, fold[1] * length, 1), fold[1] - 1)


def _prepare_cudnn_arguments(maps: Sequence[Tensor], weight: Tensor, geometry: Geometry) -> tuple[list[Tensor], list]:
    """Return channels-last views and the arguments of ``torch.convolution``. A flat kernel runs as 2D over slices."""
    is_flat = (weight.shape[1], geometry.stride[0], geometry.padding[0]) == (1, 1, 0)
    tensors = [(tensor.flatten(0, 1) if is_flat else tensor).movedim(-1, 1) for tensor in (*maps, weight)]
    stride, padding, dilation = (list(axes[is_flat:]) for axes in geometry[:3])  # type: ignore[index]
    return tensors, [None, stride, padding, dilation, False, [0] * len(stride), geometry.groups]


def _run_cudnn(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    tensors, arguments = _prepare_cudnn_arguments([x], weight, geometry)
    y = torch.ops.aten.convolution.default(*tensors, *arguments)
    return y.movedim(1, -1).reshape(geometry.get_output_shape(x, weight))


def _run_cudnn_backward(index: int, gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Return the gradient of ``x`` for ``index`` 0, and that of ``weight`` for ``index`` 1."""
    tensors, arguments = _prepare_cudnn_arguments([gradient, x], weight, geometry)
    results = torch.ops.aten.convolution_backward.default(*tensors, *arguments, [index == 0, index == 1, False])
    return results[index].movedim(1, -1).reshape((x, weight)[index].shape)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[2:]


def _run_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    arguments = (gradient.contiguous(), *ctx.saved_tensors, *ctx.geometry)
    x_gradient = compute_convolution_gradient(*arguments, False) if ctx.needs_input_grad[0] else None
    weight_gradient = compute_convolution_gradient(*arguments, True) if ctx.needs_input_grad[1] else None
    return x_gradient, weight_gradient, None, None, None, None


def _allocate_output(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    return x.new_empty(Geometry(*geometry).get_output_shape(x, weight))


convolve_volume = define_operator(_convolve_volume, _allocate_output, _run_backward, _save_inputs)
compute_convolution_gradient = define_operator(
    _compute_convolution_gradient, lambda _, x, weight, *options: x.new_empty((weight if options[-1] else x).shape)
)
