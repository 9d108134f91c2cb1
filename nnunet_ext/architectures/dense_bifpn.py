"""A densely connected U-Net with a bidirectional feature pyramid between its encoder and its decoder.

After Shi, Li and Gao, "Research on Lung Nodule Segmentation Method Based on Improved 3D U-Net Model".
docs/networks/densebifpn.md distinguishes the paper's choices from this implementation's.
"""

import torch
from torch import Tensor, nn

from nnunet_ext.architectures.spec import Activation, NetworkSpec
from nnunet_ext.architectures.unet import (
    SegmentationNetwork,
    StageHeads,
    UNetDecoder,
    build_double_conv,
    enumerate_stage_inputs,
    run_stages,
)

_DROPOUT_STAGE = 3


class DenseBiFPN(SegmentationNetwork):
    """A U-Net of dense blocks, whose skips pass a bidirectional feature pyramid on their way to the decoder.

    Maps (batch, channel, *space) to logits (batch, class, *space), as ``SegmentationNetwork`` describes.

    Args:
        spec: the stages, from nnU-Net's plans or ``NetworkSpec.default``.
        dense: use a ``DenseBlock`` in each encoder stage, in place of two plain convolutions.
        bifpn: put the ``BiFPN`` between encoder and decoder.
        mish: use Mish, and dropout after the fourth stage. Otherwise ReLU and no dropout, as in the classic U-Net.
        ds: supervise the coarser decoder stages too.

    Example:
        >>> network = DenseBiFPN(NetworkSpec.default(dims=3, input_channels=1, num_classes=3, width=8))
        >>> network.decoder.deep_supervision = False
        >>> network(torch.zeros(1, 1, 32, 32, 32)).shape
        torch.Size([1, 3, 32, 32, 32])
    """

    def __init__(
        self, spec: NetworkSpec, *, dense: bool = True, bifpn: bool = True, mish: bool = True, ds: bool = True
    ) -> None:
        super().__init__(spec)
        activation = nn.Mish if mish else nn.ReLU

        def build_encoder_stage(stage: int, in_channels: int) -> nn.Module:
            block = DenseBlock if dense else build_double_conv
            return nn.Sequential(
                spec.max_pool(spec.strides[stage]),
                block(spec, stage, in_channels, activation=activation),
                nn.Dropout(0.5) if mish and stage == _DROPOUT_STAGE else nn.Identity(),
            )

        def build_decoder_stage(stage: int) -> nn.Module:
            return build_double_conv(spec, stage, 2 * spec.widths[stage], activation=activation)

        def build_upsampler(stage: int) -> nn.Module:
            stride = spec.strides[stage + 1]
            pad = getattr(nn, f"ZeroPad{spec.dims}d")([n for s in reversed(stride) for n in (0, min(s, 2) - 1)])
            conv = spec.conv(spec.widths[stage + 1], spec.widths[stage], [min(s, 2) for s in stride])
            return nn.Sequential(spec.upsample(stride, linear=False), pad, conv)

        self.lungs = LungMasking() if spec.input_channels > 1 else nn.Identity()
        self.stages = nn.ModuleList(
            build_encoder_stage(stage, in_channels) for stage, in_channels in enumerate_stage_inputs(spec)
        )
        self.pyramid = BiFPN(spec) if bifpn else nn.Identity()
        self.decoder = UNetDecoder(spec, StageHeads(spec, deep=ds), build_decoder_stage, build_upsampler)
        if not mish:
            self.register_buffer("relu", torch.tensor(True))
            self.register_load_state_dict_pre_hook(_restore_legacy_activation)
        self.initialize()
        for fusion in self.modules():
            if isinstance(fusion, Fusion):  # Every skip passes one or two, and random weights would blur it.
                nn.init.dirac_(fusion.depthwise.weight, fusion.depthwise.groups)
                nn.init.dirac_(fusion.pointwise.get_parameter("0.weight"))

    def encode(self, x: Tensor) -> list[Tensor]:
        return self.pyramid(run_stages(self.stages, self.lungs(x)))


def _restore_legacy_activation(network: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    """The variant ``plain`` had Mish in release 0.1.0. Such weights lack the key ``relu``, so restore Mish for them."""
    if not weights.setdefault(f"{prefix}relu", torch.tensor(False)):
        for block in [*network.get_submodule("stages").modules(), *network.get_submodule("decoder").modules()]:
            for name, layer in list(block.named_children()):
                if isinstance(layer, nn.ReLU):
                    setattr(block, name, nn.Mish())


class LungMasking(nn.Module):
    """Once ``enabled``, treats channel 1 as a lung mask and sets the CT in channel 0 to ``air`` outside it.

    Both are stored with the weights, because nnU-Net builds a network for prediction without its dataset.json.
    """

    enabled: Tensor
    air: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("enabled", torch.tensor(False))
        self.register_buffer("air", torch.tensor(0.0))

    def forward(self, x: Tensor) -> Tensor:
        inside = x[:, 1:2] > 0.5  # Resampling and rotation blur the mask's edge.
        masked = torch.cat([torch.where(inside, x[:, :1], self.air), inside.to(x.dtype), x[:, 2:]], 1)
        return torch.empty_like(x).copy_(torch.where(self.enabled, masked, x))  # The copy keeps x's layout.


class DenseBlock(nn.Module):
    """Two convolutions, of which the second also takes the block's input, as in DenseNet.

    Maps (batch, ``in_channels``, *space) to (batch, width of ``stage``, *space).
    """

    def __init__(self, spec: NetworkSpec, stage: int, in_channels: int, activation: Activation = nn.Mish) -> None:
        super().__init__()
        width, kernel = spec.widths[stage], spec.kernels[stage]
        self.first = spec.conv_norm(in_channels, width, kernel, activation())
        self.second = spec.conv_norm(in_channels + width, width, kernel, activation())

    def forward(self, x: Tensor) -> Tensor:
        first = self.first(x)
        return self.second(torch.cat([first, x.to(first.dtype)], 1))


class BiFPN(nn.Module):
    """One top-down and one bottom-up pass over the stages' features, finest first. Each keeps its shape.

    Every skip then contains fine detail and coarse context. A pointwise convolution adapts a neighbor's width.
    """

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        widths, strides, last = spec.widths, spec.strides, len(spec.widths) - 1
        self.ups = nn.ModuleList(
            nn.Sequential(spec.conv(widths[s + 1], widths[s]), spec.upsample(strides[s + 1], linear=False))
            for s in range(last)
        )
        self.downs = nn.ModuleList(
            nn.Sequential(spec.max_pool(strides[s + 1]), spec.conv(widths[s], widths[s + 1])) for s in range(last)
        )
        self.top_down = nn.ModuleList(Fusion(spec, stage, input_count=2) for stage in range(last))
        self.bottom_up = nn.ModuleList(Fusion(spec, s, input_count=2 if s == last else 3) for s in range(1, last + 1))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        middle = list(features)
        for stage in reversed(range(len(self.top_down))):
            middle[stage] = self.top_down[stage](features[stage], self.ups[stage](middle[stage + 1]))
        outputs = middle[:1]
        for stage, (down, fusion) in enumerate(zip(self.downs, self.bottom_up, strict=True), 1):
            stage_features = [features[stage], middle[stage]] if stage < len(self.top_down) else [features[stage]]
            outputs.append(fusion(*stage_features, down(outputs[-1])))
        return outputs


class Fusion(nn.Module):
    """A learned weighted mean of ``input_count`` maps, then a depthwise separable convolution, a norm and a ReLU.

    All maps, and the output, are (batch, width of ``stage``, *space).
    """

    def __init__(self, spec: NetworkSpec, stage: int, input_count: int) -> None:
        super().__init__()
        width = spec.widths[stage]
        self.weights = nn.Parameter(torch.ones(input_count))
        self.depthwise = spec.conv(width, width, spec.kernels[stage], groups=width, bias=False)
        self.pointwise = spec.conv_norm(width, width, spec.pointwise, nn.ReLU(inplace=True))

    def forward(self, *inputs: Tensor) -> Tensor:
        weights = self.weights.relu()
        fractions = (weights / (weights.sum() + 1e-4)).to(inputs[0].dtype)
        fused = inputs[0] * fractions[0]
        for index, x in enumerate(inputs[1:], 1):
            fused.addcmul_(x, fractions[index])
        return self.pointwise(self.depthwise(fused))
