"""The attention gates that CA-UNet++ uses or compares. Each maps (batch, channel, *space) to the same shape.

Each takes the ``spec``, the ``width`` of its input, and the ``activation`` of its hidden layer.
"""

import math

import torch
from torch import Tensor, nn

from nnunet_ext.architectures.spec import Activation, NetworkSpec
from nnunet_ext.architectures.unet import broadcast_channels, compute_mean, compute_spatial_mean


class CoordinateAttention(nn.Module):
    """Hou et al. 2021: one gate along each axis, from the mean over the other axes."""

    def __init__(self, spec: NetworkSpec, width: int, activation: Activation) -> None:
        super().__init__()
        hidden = max(8, width // 32)
        self.shared = spec.conv_norm(width, hidden, spec.pointwise, activation())
        self.gates = nn.ModuleList(spec.conv(hidden, width) for _ in range(spec.dims))

    def initialize_gates(self) -> None:
        """Initialize each gate to 0.88. Three random gates multiply to 1/8, so the shortcut would dominate."""
        for gate in self.gates.children():
            nn.init.zeros_(gate.get_parameter("weight"))
            nn.init.constant_(gate.get_parameter("bias"), 2)

    def forward(self, x: Tensor) -> Tensor:
        axes = range(2, x.ndim)
        # Each profile is (batch, channel, length, 1, ...), so that the shared layer takes their concatenation.
        profiles = [compute_mean(x, [other for other in axes if other != axis]).transpose(2, axis) for axis in axes]
        hidden = self.shared(torch.cat(profiles, 2)).split(list(x.shape[2:]), 2)
        for axis, gate, profile in zip(axes, self.gates, hidden, strict=True):
            x = x * gate(profile).sigmoid().transpose(2, axis)
        return x


class SqueezeExcitation(nn.Module):
    """Hu et al. 2018, pooling over all axes: the one in dynamic-network-architectures pools only two."""

    def __init__(self, spec: NetworkSpec, width: int, activation: Activation) -> None:
        super().__init__()
        self.score = _build_bottleneck(width, activation)

    def forward(self, x: Tensor) -> Tensor:
        return x * broadcast_channels(self.score(compute_spatial_mean(x)).sigmoid(), x)


class CBAM(nn.Module):
    """Woo et al. 2018: a channel gate and then a spatial gate, each from a mean and a maximum."""

    def __init__(self, spec: NetworkSpec, width: int, activation: Activation) -> None:
        super().__init__()
        self.channel = _build_bottleneck(width, activation)
        self.spatial = spec.conv(2, 1, [7] * spec.dims)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.channel(compute_spatial_mean(x)) + self.channel(x.flatten(2).amax(2))
        x = x * broadcast_channels(scores.sigmoid(), x)
        return x * self.spatial(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


class EfficientChannelAttention(nn.Module):
    """Wang et al. 2020: a 1D convolution across the pooled channels."""

    def __init__(self, spec: NetworkSpec, width: int, activation: Activation) -> None:
        super().__init__()
        size = int((math.log2(width) + 1) / 2) | 1
        self.score = nn.Conv1d(1, 1, size, padding=size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * broadcast_channels(self.score(compute_spatial_mean(x)[:, None])[:, 0].sigmoid(), x)


def _build_bottleneck(width: int, activation: Activation) -> nn.Module:
    hidden = max(1, width // 16)
    return nn.Sequential(nn.Linear(width, hidden), activation(), nn.Linear(hidden, width))


GATES = {"CA": CoordinateAttention, "SE": SqueezeExcitation, "CBAM": CBAM, "ECA": EfficientChannelAttention}
