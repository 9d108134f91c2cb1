"""The network hyperparameters in nnU-Net's plans, and factories of layers that match them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import nn

Axes = Sequence[int]
Activation = Callable[[], nn.Module]


@dataclass(frozen=True)
class NetworkSpec:
    """The topology of a U-Net, with factories of matching 2D or 3D layers. Axes are (z, y, x) or (y, x).

    Args:
        input_channels: The channel count of the input.
        num_classes: The channel count of the logits.
        widths: The channel count of each stage, finest first.
        kernels: The kernel size of each stage.
        strides: The stride with which each stage is entered.
        norm: Creates a normalization layer for a channel count.
        activation: Creates an activation layer.
        patch: The size of the training patches, for a network that depends on it.
    """

    input_channels: int
    num_classes: int
    widths: Sequence[int]
    kernels: Sequence[Axes]
    strides: Sequence[Axes]
    norm: Callable[[int], nn.Module]
    activation: Activation = partial(nn.LeakyReLU, inplace=True)  # noqa: RUF009
    patch: Axes | None = None

    @classmethod
    def default(cls, dims: int, input_channels: int, num_classes: int, *, stages: int = 5, width: int = 32) -> Self:
        """Create nnU-Net's isotropic topology: kernels of 3, strides of 2, doubling widths and instance norm."""
        if dims not in (2, 3) or stages < 2:
            raise ValueError(f"Expected dims of 2 or 3 and stages >= 2, got dims={dims} and stages={stages}.")
        widths = [min(width * 2**stage, max(width, 320 if dims == 3 else 512)) for stage in range(stages)]
        strides = [[1] * dims] + [[2] * dims] * (stages - 1)
        norm = partial(getattr(nn, f"InstanceNorm{dims}d"), affine=True)
        return cls(input_channels, num_classes, widths, [[3] * dims] * stages, strides, norm)

    @property
    def dims(self) -> int:
        return len(self.kernels[0])

    @property
    def pointwise(self) -> list[int]:
        """The kernel of size 1."""
        return [1] * self.dims

    def compute_total_stride(self, stage: int) -> list[int]:
        """Return the number of input voxels that one voxel of ``stage`` spans, along each axis."""
        return [math.prod(axis) for axis in zip(*self.strides[: stage + 1], strict=True)]

    def get_kernel_size(self, stage: int, size: int) -> list[int]:
        """Return ``size`` for each axis, or 1 where the plans' kernel at ``stage`` is 1 because of thick slices."""
        return [size if k > 1 else 1 for k in self.kernels[stage]]

    def conv(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Axes | None = None,
        *,
        stride: Axes | None = None,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> nn.Conv2d | nn.Conv3d:
        """Create a convolution, pointwise by default. Only an odd kernel is padded to keep the size."""
        kernel = kernel or self.pointwise
        dilations = [dilation if k > 1 else 1 for k in kernel]
        padding = [d * (k // 2) * (k % 2) for k, d in zip(kernel, dilations, strict=True)]
        layer = getattr(nn, f"Conv{self.dims}d")
        return layer(in_channels, out_channels, tuple(kernel), stride or 1, padding, dilations, groups, bias)

    def conv_norm(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Axes | None = None,
        *after: nn.Module,
        stride: Axes | None = None,
        dilation: int = 1,
        groups: int = 1,
    ) -> nn.Sequential:
        """Create a convolution, a norm and the layers in ``after``. The norm would cancel a bias, so there is none."""
        conv = self.conv(in_channels, out_channels, kernel, stride=stride, dilation=dilation, groups=groups, bias=False)
        return nn.Sequential(conv, self.norm(out_channels), *after)

    def up_conv(self, in_channels: int, out_channels: int, stride: Axes) -> nn.Module:
        """Create a transposed convolution that upsamples by ``stride``."""
        return getattr(nn, f"ConvTranspose{self.dims}d")(in_channels, out_channels, stride, stride, bias=False)

    def max_pool(self, stride: Axes) -> nn.Module:
        """Create a max pooling, or the identity if ``stride`` is 1 along every axis."""
        return getattr(nn, f"MaxPool{self.dims}d")(tuple(stride)) if max(stride) > 1 else nn.Identity()

    def upsample(self, stride: Axes, *, linear: bool) -> nn.Module:
        """Create a linear or nearest-neighbor upsampling by ``stride``."""
        mode = ("bilinear", "trilinear")[self.dims - 2] if linear else "nearest"
        return nn.Upsample(scale_factor=tuple(float(s) for s in stride), mode=mode)
