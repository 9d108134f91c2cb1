"""MSFA-Net: a residual U-Net whose skips are weighted by attention from the stages above and below.

After Shen and Wu, "Liver CT image segmentation method based on MSFA-Net".
docs/networks/msfanet.md distinguishes the paper's choices from this implementation's.
"""

import math

import torch
from torch import Tensor, nn

from nnunet_ext.architectures.spec import Axes, NetworkSpec
from nnunet_ext.architectures.unet import (
    SegmentationNetwork,
    Supervised,
    UNetDecoder,
    broadcast_channels,
    build_channel_scorer,
    build_double_conv,
    compute_spatial_mean,
    enumerate_stage_inputs,
    run_stages,
)


class MSFANet(SegmentationNetwork):
    """A U-Net of residual blocks (DRC), with attention on its skips (MSFA) and a fused output (DS).

    Maps (batch, channel, *space) to logits (batch, class, *space), as ``SegmentationNetwork`` describes.

    Args:
        spec: the stages, from nnU-Net's plans or ``NetworkSpec.default``.
        drc: use ``Residual`` blocks, dilated in the encoder, in place of two plain convolutions.
        msfa: put a ``NeighborAttention`` on every skip.
        ds: fuse the logits of all decoder stages. Otherwise only the finest gives logits.

    Example:
        >>> network = MSFANet(NetworkSpec.default(dims=3, input_channels=1, num_classes=3, width=8))
        >>> network.decoder.deep_supervision = False
        >>> network(torch.zeros(1, 1, 32, 32, 32)).shape
        torch.Size([1, 3, 32, 32, 32])
    """

    def __init__(self, spec: NetworkSpec, *, drc: bool = True, msfa: bool = True, ds: bool = True) -> None:
        super().__init__(spec)

        def build_block(stage: int, in_channels: int, stride: Axes | None = None, dilation: int = 1) -> nn.Module:
            if drc:
                return Residual(spec, stage, in_channels, stride, dilation)
            return build_double_conv(spec, stage, in_channels, stride)

        skip_count = len(spec.widths) - 1
        self.stages = nn.ModuleList(
            build_block(s, in_channels, spec.strides[s], dilation=2) for s, in_channels in enumerate_stage_inputs(spec)
        )
        self.attentions = nn.ModuleList(NeighborAttention(spec, stage) for stage in range(skip_count if msfa else 0))
        head = FusedHead(spec, skip_count if ds else 1)
        self.decoder = UNetDecoder(spec, head, lambda stage: build_block(stage, 2 * spec.widths[stage]))
        self.initialize()
        if isinstance(head.last, nn.Conv2d | nn.Conv3d):  # Random weights would initially permute the classes.
            nn.init.dirac_(head.last.weight)

    def encode(self, x: Tensor) -> list[Tensor]:
        features = run_stages(self.stages, x)
        return [attention(features) for attention in self.attentions] + features[len(self.attentions) :]

    def set_threshold(self, probability: float, *, regions: bool) -> None:
        """Shift the evaluation logits so that the foreground requires ``probability``. Stored with the weights."""
        shift = self.get_buffer("decoder.seg_layers.shift")
        shift[0 if regions else 1 :] = -math.log(probability / (1 - probability))


class Residual(nn.Module):
    """DRC: two convolutions and a pointwise shortcut. The second is dilated, which widens its receptive field.

    Maps (batch, ``in_channels``, *space) to (batch, width of ``stage``, *space / ``stride``).
    """

    def __init__(self, spec: NetworkSpec, stage: int, in_channels: int, stride: Axes | None, dilation: int) -> None:
        super().__init__()
        width, kernel = spec.widths[stage], spec.kernels[stage]
        self.first = spec.conv_norm(in_channels, width, kernel, spec.activation(), stride=stride)
        self.second = spec.conv_norm(width, width, kernel, dilation=dilation)
        self.shortcut = spec.conv_norm(in_channels, width, stride=stride)
        self.activation = spec.activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.second(self.first(x)).add_(self.shortcut(x)))


class NeighborAttention(nn.Module):
    """MSFA: each neighboring stage gives a channel mask and a spatial mask. The masked copies are merged and added.

    It takes the encoder's features of all stages, and returns those of ``stage``, weighted, in their own shape.
    The finest stage has only one neighbor.
    """

    def __init__(self, spec: NetworkSpec, stage: int) -> None:
        super().__init__()
        self.stage, self.neighbors = stage, [n for n in (stage - 1, stage + 1) if n >= 0]
        width = spec.widths[stage]
        hidden = max(width // 4, 8)

        def build_spatial_gate(neighbor: int) -> nn.Module:
            stride = spec.strides[max(stage, neighbor)]
            down = neighbor < stage
            return nn.Sequential(
                spec.conv_norm(spec.widths[neighbor], hidden, spec.pointwise, nn.ReLU(inplace=True)),
                spec.conv(hidden, hidden, stride, stride=stride, bias=False)
                if down
                else spec.up_conv(hidden, hidden, stride),
                spec.norm(hidden),
                nn.ReLU(inplace=True),
                spec.conv(hidden, 1),
            )

        self.channel = nn.ModuleList(build_channel_scorer(spec.widths[n], hidden, width) for n in self.neighbors)
        self.spatial = nn.ModuleList(map(build_spatial_gate, self.neighbors))
        self.merge = spec.conv(2 * len(self.neighbors) * width, width)

    def forward(self, features: list[Tensor]) -> Tensor:
        x, masks = features[self.stage], []
        for n, channel, spatial in zip(self.neighbors, self.channel, self.spatial, strict=True):
            masks += [broadcast_channels(channel(compute_spatial_mean(features[n])), x), spatial(features[n])]
        return self.merge(torch.cat([x * mask.sigmoid() for mask in masks], 1)).add_(x)


class FusedHead(nn.Module):
    """DS: each decoder stage is compressed to the classes; the upsampled sum passes a last pointwise convolution.

    It takes the features of the finest ``stage_count`` decoder stages, and returns one map of logits at full size. In
    evaluation mode ``shift`` (class) is added, which moves the threshold.
    """

    shift: Tensor

    def __init__(self, spec: NetworkSpec, stage_count: int) -> None:
        super().__init__()
        self.supervision = [Supervised([1.0] * spec.dims, 1.0)]
        self.compress = nn.ModuleList(spec.conv(width, spec.num_classes) for width in spec.widths[:stage_count])
        self.ups = nn.ModuleList(spec.upsample(stride, linear=True) for stride in spec.strides[1:stage_count])
        self.last = spec.conv(spec.num_classes, spec.num_classes) if stage_count > 1 else nn.Identity()
        self.register_buffer("shift", torch.zeros(spec.num_classes))

    def forward(self, features: list[Tensor], deep_supervision: bool) -> list[Tensor]:
        *finer, fused = [compress(features[stage]) for stage, compress in enumerate(self.compress)]
        for up, logits in zip(self.ups[::-1], finer[::-1], strict=True):
            fused = logits + up(fused)
        fused = self.last(fused)
        return [fused if self.training else fused + broadcast_channels(self.shift[None], fused)]
