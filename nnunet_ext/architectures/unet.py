"""The code that the four networks share: the interface to nnU-Net, and the plain U-Net's blocks and decoder."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.architectures.spec import Activation, Axes, NetworkSpec

# Fewer channels do not fill a SIMD register, so per-channel values are then broadcast to a row, which is faster.
_SIMD_CHANNEL_COUNT = 32


class Supervised(NamedTuple):
    """An output in training: its size relative to the input along each axis, and its weight in the loss."""

    scale: Sequence[float]
    weight: float


class SegmentationNetwork(nn.Module):
    """Maps (batch, channel, *space) of any size to logits.

    While ``decoder.deep_supervision`` is set it returns a list, one entry for each of ``decoder.supervision``, and
    otherwise the first of them alone. A subclass sets ``decoder`` and implements ``encode``.
    """

    decoder: "Decoder"

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.input_channels = spec.input_channels
        self.multiple = spec.compute_total_stride(len(spec.widths) - 1)

    def encode(self, x: Tensor) -> list[Tensor]:
        """Return the decoder's input features from each stage, finest first."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if x.shape[1] != self.input_channels:
            raise ValueError(
                f"This model takes {self.input_channels} input channels and got {x.shape[1]}. Give every case one "
                "file for each channel in the model's dataset.json: CASE_0000, CASE_0001 and so on."
            )
        size = x.shape[2:]
        padding = [-n % multiple for n, multiple in zip(size, self.multiple, strict=True)]
        if any(padding):
            x = functional.pad(x, [width for extra in reversed(padding) for width in (0, extra)])
        outputs = self.decoder(self.encode(x))
        if any(padding):
            outputs = [
                logits[(..., *(slice(round(n * s)) for n, s in zip(size, scale, strict=True)))]
                for logits, (scale, _) in zip(outputs, self.decoder.supervision[: len(outputs)], strict=True)
            ]
        return outputs if self.decoder.deep_supervision else outputs[0]

    def initialize(self) -> None:
        """Apply He initialization to the convolutions, as nnU-Net does."""
        for layer in self.modules():
            if isinstance(layer, nn.modules.conv._ConvNd):
                nn.init.kaiming_normal_(layer.weight, a=0.01)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


class Decoder(nn.Module):
    """Maps the features of all stages to a list of logits. Layers that depend on the classes are in ``seg_layers``."""

    deep_supervision = True
    supervision: list[Supervised]


class UNetDecoder(Decoder):
    """At each stage: ``up(stage)`` from the stage below, concatenation with the skip, then ``block(stage)``.

    ``heads`` maps the stages' outputs to logits, and declares its ``supervision``, as ``StageHeads`` does.
    """

    def __init__(
        self,
        spec: NetworkSpec,
        heads: nn.Module,
        block: Callable[[int], nn.Module],
        up: Callable[[int], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        up = up or (lambda stage: spec.up_conv(spec.widths[stage + 1], spec.widths[stage], spec.strides[stage + 1]))
        stages = range(len(spec.widths) - 1)
        self.ups = nn.ModuleList(map(up, stages))
        self.blocks = nn.ModuleList(map(block, stages))
        self.seg_layers = heads
        self.supervision = heads.supervision  # type: ignore[assignment]

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        x, features = skips.pop(), []
        for up, block in zip(self.ups[::-1], self.blocks[::-1], strict=True):
            x = block(torch.cat([up(x), skips.pop()], 1))
            features.append(x)
        return self.seg_layers(features[::-1], self.deep_supervision)


class StageHeads(nn.Module):
    """nnU-Net's deep supervision: a head on each decoder stage but the coarsest, with weights that halve.

    It takes the decoder's features, finest first, and returns logits (batch, class, *space of that stage). Without
    ``deep`` the coarser heads exist, so the weights have the same keys, but have a loss weight of 0.
    """

    def __init__(self, spec: NetworkSpec, *, deep: bool = True) -> None:
        super().__init__()
        stages = range(max(1, len(spec.widths) - 2))
        weights = [(0.5 if deep else 0.0) ** stage for stage in stages]
        self.supervision = [
            Supervised([1 / r for r in spec.compute_total_stride(s)], weights[s] / sum(weights)) for s in stages
        ]
        self.heads = nn.ModuleList(spec.conv(spec.widths[stage], spec.num_classes) for stage in stages)

    def forward(self, features: list[Tensor], deep_supervision: bool) -> list[Tensor]:
        return [self.heads[stage](features[stage]) for stage in range(len(self.heads) if deep_supervision else 1)]


def build_double_conv(
    spec: NetworkSpec, stage: int, in_channels: int, stride: Axes | None = None, activation: Activation | None = None
) -> nn.Sequential:
    """Build the block of a plain U-Net: twice a convolution, a norm and an activation."""
    width, kernel, activation = spec.widths[stage], spec.kernels[stage], activation or spec.activation
    return nn.Sequential(
        spec.conv_norm(in_channels, width, kernel, activation(), stride=stride),
        spec.conv_norm(width, width, kernel, activation()),
    )


def enumerate_stage_inputs(spec: NetworkSpec) -> Iterable[tuple[int, int]]:
    """Yield each encoder stage's index and input channel count."""
    return enumerate([spec.input_channels, *spec.widths[:-1]])


def run_stages(stages: Iterable[nn.Module], x: Tensor) -> list[Tensor]:
    """Run the stages in sequence, and return the output of each."""
    return [x := stage(x) for stage in stages]


def compute_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Average over ``axes`` and keep them. In bfloat16 it sums, since torch's CPU mean first copies to float32."""
    if x.dtype != torch.bfloat16:
        return x.mean(list(axes), keepdim=True)
    last = x.movedim(1, -1).sum([axis - 1 for axis in axes], keepdim=True).movedim(-1, 1)
    return last / math.prod([x.shape[axis] for axis in axes])  # The compiler cannot trace a generator here.


def compute_spatial_mean(x: Tensor) -> Tensor:
    """Reduce (batch, channel, *space) to (batch, channel)."""
    if x.shape[1] >= _SIMD_CHANNEL_COUNT:
        return compute_mean(x, range(2, x.ndim)).flatten(1)
    row = compute_mean(x, range(2, x.ndim - 1)).flatten(2).transpose(1, 2)  # (batch, last axis, channel)
    return row.mean(1)


def broadcast_channels(values: Tensor, like: Tensor) -> Tensor:
    """Expand ``values`` (batch, channel) so that it broadcasts against ``like`` (batch, channel, *space)."""
    values = values.reshape(*values.shape, *[1] * (like.ndim - 2))
    if like.shape[1] >= _SIMD_CHANNEL_COUNT:
        return values
    row = like[:, :, :1, :1] if like.ndim == 5 else like[:, :, :1]
    return torch.ones_like(row, dtype=values.dtype) * values  # in the layout of ``like``


def build_channel_scorer(in_channels: int, hidden: int, out_channels: int) -> nn.Sequential:
    """Build an MLP for pooled channels. It uses a layer norm, so that it works on a batch of one."""
    return nn.Sequential(
        nn.Linear(in_channels, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, out_channels)
    )
