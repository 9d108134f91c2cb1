"""TGU-Net: a U-Net with selective kernels on its finest skips and a cross-shaped transformer in its bottleneck.

After "TGU-Net: 3D Liver and Tumor Segmentation Based on Texture and Semantic Perception Enhancement".
docs/networks/tgunet.md distinguishes the paper's choices from this implementation's.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.architectures.spec import NetworkSpec
from nnunet_ext.architectures.unet import (
    SegmentationNetwork,
    StageHeads,
    UNetDecoder,
    broadcast_channels,
    build_channel_scorer,
    build_double_conv,
    compute_spatial_mean,
    enumerate_stage_inputs,
    run_stages,
)


class TGUNet(SegmentationNetwork):
    """A U-Net with a texture module (TEM) on each of its three finest skips, and LEM and CST in its bottleneck.

    Maps (batch, channel, *space) to logits (batch, class, *space), as ``SegmentationNetwork`` describes.

    Args:
        spec: the stages, from nnU-Net's plans or ``NetworkSpec.default``.
        tem: put a ``TextureEnhancement`` on those skips.
        lem: put a ``LocalEncoding`` after the last stage.
        cst: put a ``CrossShapedTransformer`` after that.
        dense_tem: give TEM dense convolutions, as the paper reads, in place of depthwise ones.

    Example:
        >>> network = TGUNet(NetworkSpec.default(dims=3, input_channels=1, num_classes=3, width=8))
        >>> network.decoder.deep_supervision = False
        >>> network(torch.zeros(1, 1, 32, 32, 32)).shape
        torch.Size([1, 3, 32, 32, 32])
    """

    def __init__(
        self, spec: NetworkSpec, *, tem: bool = True, lem: bool = True, cst: bool = True, dense_tem: bool = False
    ) -> None:
        super().__init__(spec)
        self.stages = nn.ModuleList(
            build_double_conv(spec, s, in_channels, spec.strides[s]) for s, in_channels in enumerate_stage_inputs(spec)
        )
        texture_stages = range(min(3, len(spec.widths) - 1) if tem else 0)
        self.textures = nn.ModuleList(TextureEnhancement(spec, stage, dense=dense_tem) for stage in texture_stages)
        self.local = LocalEncoding(spec) if lem else nn.Identity()
        self.transformer = CrossShapedTransformer(spec.widths[-1]) if cst else nn.Identity()
        self.decoder = UNetDecoder(spec, StageHeads(spec), lambda s: build_double_conv(spec, s, 2 * spec.widths[s]))
        self.initialize()
        for module in self.modules():
            if isinstance(module, TextureEnhancement | LocalEncoding | CrossShapedTransformer):
                module.initialize_as_identity()

    def encode(self, x: Tensor) -> list[Tensor]:
        skips = run_stages(self.stages, x)
        for stage, texture in enumerate(self.textures):
            skips[stage] = texture(skips[stage])
        skips[-1] = self.transformer(self.local(skips[-1]))
        return skips


class TextureEnhancement(nn.Module):
    """TEM: convolutions of size 3, 5, 7 and 9, mixed per channel by a softmax over scores of their pooled sum.

    Each channel thus selects its receptive field. Input and output are (batch, width of ``stage``, *space).

    Args:
        dense: each branch mixes all channels. Otherwise it filters each channel on its own.
    """

    def __init__(self, spec: NetworkSpec, stage: int, *, dense: bool) -> None:
        super().__init__()
        self.dense, width = dense, spec.widths[stage]
        self.branches = nn.ModuleList(
            spec.conv_norm(
                width, width, spec.get_kernel_size(stage, size), nn.ReLU(inplace=True), groups=1 if dense else width
            )
            for size in (3, 5, 7, 9)
        )
        self.scorer = build_channel_scorer(width, max(width // 16, 32), len(self.branches) * width)

    @torch.no_grad()
    def initialize_as_identity(self) -> None:
        """Initialize to nearly the identity, because random kernels would blur the skip connection."""
        branches: Any = self.branches
        for conv, norm, _ in branches:
            # The norm cancels this factor. It only reduces the relative size of the updates to a large kernel.
            nn.init.dirac_(conv.weight, conv.groups).mul_(math.sqrt(math.prod(conv.kernel_size)))
            if getattr(norm, "affine", False):  # The standard deviation and mean of a rectified input.
                norm.weight.fill_(0.6)
                norm.bias.fill_(0.4)
        _zero_parameters(self.scorer[-1])

    def forward(self, x: Tensor) -> Tensor:
        return self.mix_branches([branch(x) for branch in self.branches])

    def mix_branches(self, branches: list[Tensor]) -> Tensor:
        pooled = torch.stack([compute_spatial_mean(branch) for branch in branches]).sum(0)  # (batch, channel)
        scores = self.scorer(pooled).unflatten(1, (len(branches), -1))  # (batch, branch, channel)
        weights = scores.softmax(dim=1).to(branches[0].dtype).unbind(dim=1)
        mixed = branches[0] * broadcast_channels(weights[0], like=branches[0])
        for branch, weight in zip(branches[1:], weights[1:], strict=True):
            mixed.addcmul_(branch, broadcast_channels(weight, like=branch))
        return mixed


class LocalEncoding(nn.Module):
    """LEM: ``depthwise(norm(pointwise(x))) + x``, on (batch, width of the last stage, *space).

    It encodes each voxel's neighborhood, since the transformer after it has no positional encoding.
    """

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        width = spec.widths[-1]
        self.body = spec.conv_norm(
            width, width, spec.pointwise, spec.conv(width, width, spec.kernels[-1], groups=width)
        )

    def initialize_as_identity(self) -> None:
        _zero_parameters(self.body[-1])

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + x


class CrossShapedTransformer(nn.Module):
    """CST: one pre-norm transformer block, ``x + CSA(norm(x))`` and then ``x + MLP(norm(x))``.

    Input and output are (batch, ``width``, *space). Each voxel is a token.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), CrossShapedAttention(width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def initialize_as_identity(self) -> None:
        _zero_parameters(self.attention.get_submodule("1.project"))
        _zero_parameters(self.mlp[-1])

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(1, -1)
        x = self.attention(x) + x
        return (self.mlp(x) + x).movedim(-1, 1)


class CrossShapedAttention(nn.Module):
    """CSA, on (batch, *space, ``width``): half the heads attend in stripes of rows, half in stripes of columns.

    A token thus attends to a cross, at a fraction of full attention's cost. In 3D a stripe spans the whole depth.

    Args:
        heads: an even number of heads.
        stripe: how many rows, or columns, make one stripe.
    """

    def __init__(self, width: int, heads: int = 8, stripe: int = 2) -> None:
        super().__init__()
        self.heads, self.stripe = heads, stripe
        inner = heads * math.ceil(width / heads)
        self.qkv = nn.Linear(width, 3 * inner)
        self.project = nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))  # (batch, *space, 3, head, feature)
        row_qkv, column_qkv = qkv.chunk(2, dim=-2)
        rows = self._attend_within_stripes(row_qkv, axis=x.ndim - 3)
        columns = self._attend_within_stripes(column_qkv, axis=x.ndim - 2)
        return self.project(torch.cat([rows, columns], -1))

    def _attend_within_stripes(self, qkv: Tensor, axis: int) -> Tensor:
        """Attention on (batch, *space, 3, head, feature), within stripes that are cut along ``axis``."""
        qkv = qkv.movedim(axis, 1)
        batch, length, *across, _, heads, features = qkv.shape
        stripe_count, token_count = math.ceil(length / self.stripe), self.stripe * math.prod(across)

        # Pad the last stripe, and move the stripes into the batch axis.
        padding = stripe_count * self.stripe - length
        qkv = functional.pad(qkv, [0, 0] * (qkv.ndim - 2) + [0, padding])
        qkv = qkv.reshape(batch * stripe_count, token_count, 3, heads, features)
        query, key, value = qkv.transpose(1, 3).unbind(dim=2)  # each (batch * stripes, head, token, feature)

        # No token may attend to the padding.
        is_unpadded = torch.arange(stripe_count * token_count, device=qkv.device) < length * math.prod(across)
        mask = is_unpadded.view(stripe_count, 1, 1, token_count).repeat(batch, 1, 1, 1)
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)

        # Concatenate the stripes, and the heads along the feature axis.
        attended = attended.transpose(1, 2).reshape(batch, length + padding, *across, heads * features)
        return attended[:, :length].movedim(1, axis)


def _zero_parameters(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
