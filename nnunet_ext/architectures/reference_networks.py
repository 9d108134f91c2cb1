"""The networks that the papers compare with, taken from their libraries and sized by the plans.

Each builder takes a ``NetworkSpec``. MONAI is optional, and comes with the extra ``comparators``.
"""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.architectures.spec import NetworkSpec
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.global_state import override_mapping_item


class ExternalNetworkAdapter(nn.Module):
    """Runs ``body`` on any size, by padding each axis to ``multiple`` and to ``min_size``, and cropping the logits.

    Its output layer, whose name is ``head``, moves under ``seg_layers``, which fine-tuning replaces.
    """

    def __init__(self, body: nn.Module, head: str, multiple: int, min_size: int = 0) -> None:
        super().__init__()
        self.body, self.multiple, self.min_size = body, multiple, min_size
        self.decoder = nn.ModuleDict({"seg_layers": body.get_submodule(head)})
        body.set_submodule(head, nn.Identity())

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[2:]
        padding = [side for n in reversed(size) for side in (0, max(-n % self.multiple, self.min_size - n))]
        logits = self.decoder["seg_layers"](self.body(functional.pad(x, padding)))
        return logits[(..., *(slice(n) for n in size))]


def build_basic_unet(spec: NetworkSpec) -> nn.Module:
    """Build the U-Net of Ronneberger et al. and Çiçek et al.: five levels of two convolutions, with max pooling."""
    widths = [spec.widths[0] * 2**level for level in range(5)]
    body = import_monai().networks.nets.BasicUNet(
        spec.dims, spec.input_channels, spec.num_classes, [*widths, widths[0]], act="relu", norm=_get_monai_norm(spec)
    )
    return ExternalNetworkAdapter(body, "final_conv", multiple=16, min_size=32)


def build_residual_unet(spec: NetworkSpec) -> nn.Module:
    """Build the plans' U-Net with one residual block in each stage of its encoder and its decoder."""
    from dynamic_network_architectures.architectures.unet import ResidualUNet

    stages, norm = len(spec.widths), type(spec.norm(1))
    return ResidualUNet(
        spec.input_channels,
        stages,
        list(spec.widths),
        getattr(nn, f"Conv{spec.dims}d"),
        list(spec.kernels),
        list(spec.strides),
        n_blocks_per_stage=1,
        num_classes=spec.num_classes,
        n_conv_per_stage_decoder=1,
        norm_op=norm,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def build_vnet(spec: NetworkSpec) -> nn.Module:
    """Build V-Net (Milletari et al. 2016). Its widths and its batch norm are fixed, so the plans do not narrow it."""
    if 16 % spec.input_channels:
        raise UserError(f"V-Net expects 1, 2, 4, 8 or 16 input channels, got {spec.input_channels}. Omit this trainer.")
    body = import_monai().networks.nets.VNet(spec.dims, spec.input_channels, spec.num_classes)
    return ExternalNetworkAdapter(body, "out_tr", multiple=16, min_size=32)


def build_unetr(spec: NetworkSpec) -> nn.Module:
    """Build UNETR (Hatamizadeh et al. 2022). Its widths scale with the plans', and are the published ones at 32."""
    if spec.patch is None:
        raise ValueError("UNETR learns a position embedding for each token, so it expects spec.patch, got None.")
    width, size = max(2, spec.widths[0]), [max(32, n + -n % 16) for n in spec.patch]
    body = import_monai().networks.nets.UNETR(
        spec.input_channels,
        spec.num_classes,
        size,
        feature_size=width // 2,
        hidden_size=24 * width,
        mlp_dim=96 * width,
        norm_name=_get_monai_norm(spec),
        spatial_dims=spec.dims,
    )
    return ExternalNetworkAdapter(body, "out", multiple=16, min_size=32)


def build_swin_unetr(spec: NetworkSpec) -> nn.Module:
    """Build Swin UNETR (Hatamizadeh et al. 2022). Its feature size scales with the plans' width, and is 48 at 32."""
    feature_size, norm = 12 * max(1, spec.widths[0] // 8), _get_monai_norm(spec)
    body = import_monai().networks.nets.SwinUNETR(
        spec.input_channels, spec.num_classes, feature_size=feature_size, norm_name=norm, spatial_dims=spec.dims
    )
    return ExternalNetworkAdapter(body, "out", multiple=32, min_size=64)


def _get_monai_norm(spec: NetworkSpec) -> Any:
    return "batch" if isinstance(spec.norm(1), nn.modules.batchnorm._BatchNorm) else ("instance", {"affine": True})


def import_monai() -> Any:
    """Import MONAI. Up to release 1.6 its DiNTS module needs ``torch.jit.interface``, which torch 2.16 removed."""
    try:
        with override_mapping_item(vars(torch.jit), "interface", getattr(torch.jit, "interface", lambda cls: cls)):
            return importlib.import_module("monai")
    except ModuleNotFoundError as error:
        raise UserError('This network requires MONAI. Install it: pip install "monai>=1.5".') from error
