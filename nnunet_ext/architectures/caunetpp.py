"""CA-UNet++: UNet++ whose nodes are a residual block with coordinate attention, then squeeze and excitation.

After "Research on the Brain Tumor Image Segmentation Algorithm Based on an Improved UNet++ Model".
docs/networks/caunetpp.md distinguishes the paper's choices from this implementation's.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nnunet_ext.architectures.attention import GATES, CoordinateAttention, SqueezeExcitation
from nnunet_ext.architectures.spec import Activation, NetworkSpec
from nnunet_ext.architectures.unet import (
    Decoder,
    SegmentationNetwork,
    Supervised,
    build_double_conv,
    enumerate_stage_inputs,
    run_stages,
)

NESTED_STAGES = 5  # Nesting all eight stages of a default 2D plan would exceed a GPU's memory.
ACTIVATIONS: dict[str, Activation] = {"ReLU": nn.ReLU, "Tanh": nn.Tanh, "Swish": nn.SiLU, "Mish": nn.Mish}


class CAUNetPP(SegmentationNetwork):
    """UNet++ whose every node is an ``MCAM`` block, then SME: a pointwise convolution with squeeze and excitation.

    Maps (batch, channel, *space) to logits (batch, class, *space), as ``SegmentationNetwork`` describes.

    Args:
        spec: the stages, from nnU-Net's plans or ``NetworkSpec.default``.
        mcam: use MCAM. Otherwise a node begins with two plain convolutions, as in UNet++.
        sme: end each node with SME.
        activation: a key of ``ACTIVATIONS``.
        gate: a key of ``attention.GATES``, to put that gate before SME, as the paper's first table does.

    Example:
        >>> network = CAUNetPP(NetworkSpec.default(dims=2, input_channels=1, num_classes=3, width=8))
        >>> network.decoder.deep_supervision = False
        >>> network(torch.zeros(1, 1, 64, 64)).shape
        torch.Size([1, 3, 64, 64])
    """

    def __init__(
        self,
        spec: NetworkSpec,
        *,
        mcam: bool = True,
        sme: bool = True,
        activation: str = "Mish",
        gate: str | None = None,
    ) -> None:
        super().__init__(spec)
        act, build_block = ACTIVATIONS[activation], MCAM if mcam else build_double_conv

        def build_node(stage: int, in_channels: int) -> nn.Sequential:
            width = spec.widths[stage]
            return nn.Sequential(
                build_block(spec, stage, in_channels, activation=act),
                GATES[gate](spec, width, act) if gate else nn.Identity(),
                nn.Sequential(spec.conv(width, width), SqueezeExcitation(spec, width, act)) if sme else nn.Identity(),
            )

        self.stages = nn.ModuleList(
            nn.Sequential(spec.max_pool(spec.strides[stage]), build_node(stage, in_channels))
            for stage, in_channels in enumerate_stage_inputs(spec)
        )
        self.decoder = NestedDecoder(spec, build_node)
        self.initialize()
        for attention in self.modules():
            if isinstance(attention, CoordinateAttention):
                attention.initialize_gates()

    def encode(self, x: Tensor) -> list[Tensor]:
        return run_stages(self.stages, x)


class MCAM(nn.Module):
    """A convolution with coordinate attention and a pointwise shortcut, then an activation and a pointwise layer.

    Maps (batch, ``in_channels``, *space) to (batch, width of ``stage``, *space).
    """

    def __init__(self, spec: NetworkSpec, stage: int, in_channels: int, activation: Activation) -> None:
        super().__init__()
        width = spec.widths[stage]
        attention = CoordinateAttention(spec, width, activation)
        self.main = spec.conv_norm(in_channels, width, spec.kernels[stage], activation(), attention)
        self.shortcut = spec.conv_norm(in_channels, width)
        self.last = nn.Sequential(activation(), spec.conv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.main(x) + self.shortcut(x))


class NestedDecoder(Decoder):
    """UNet++'s grid: a node takes all previous nodes of its row, and the upsampled node below and before it.

    Stages beyond ``NESTED_STAGES`` form an ordinary U, whose output replaces the lowest nested row.
    ``build_node(stage, in_channels)`` creates a node. Every output is (batch, class, *space) at full size.
    """

    def __init__(self, spec: NetworkSpec, build_node: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        widths = spec.widths
        columns = min(len(widths), NESTED_STAGES) - 1
        self.ups = nn.ModuleList(spec.upsample(stride, linear=True) for stride in spec.strides[1:])
        self.rows = nn.ModuleList(
            nn.ModuleList(build_node(s, (n + 1) * widths[s] + widths[s + 1]) for n in range(max(1, columns - s)))
            for s in range(len(widths) - 1)
        )
        self.seg_layers = nn.ModuleList(spec.conv(widths[0], spec.num_classes) for _ in range(columns))
        weights = [0.5**offset for offset in range(columns)]  # Equal weights slow the prediction head's learning.
        self.supervision = [Supervised([1.0] * spec.dims, weight / sum(weights)) for weight in weights]

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        """Fill the grid from the bottom row up. ``skips`` is emptied, so that each map is freed once it is used."""
        row_below = [skips.pop()]
        for stage in reversed(range(len(self.rows))):
            row = [skips.pop()]  # The encoder's output is the row's first node.
            for node, below in zip(self.rows[stage].children(), row_below, strict=True):
                row.append(node(torch.cat([*row, self.ups[stage](below)], dim=1)))
            is_nested = stage < len(self.seg_layers)
            row_below = row if is_nested else row[-1:]  # An ordinary U passes on only its decoder's output.
        # The top row's last node has the largest receptive field, and predicts. The others are only supervised.
        output_count = len(self.seg_layers) if self.deep_supervision else 1
        return [self.seg_layers[offset](row_below[-1 - offset]) for offset in range(output_count)]
