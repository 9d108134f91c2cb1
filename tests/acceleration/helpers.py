import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from torch import nn

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.architectures import CAUNetPP, DenseBiFPN, MSFANet, NetworkSpec, TGUNet

FLOAT32, BFLOAT16 = (AccelerationConfig(torch.device("cpu"), dtype) for dtype in (torch.float32, torch.bfloat16))
NETWORKS = [PlainConvUNet, ResidualEncoderUNet, TGUNet, MSFANet, CAUNetPP, DenseBiFPN]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def get_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def create_network(network_class, dims, stage_count, width):
    torch.manual_seed(0)
    spec = NetworkSpec.default(dims, 1, 3, stages=stage_count, width=width)
    if network_class not in (PlainConvUNet, ResidualEncoderUNet):
        return network_class(spec)
    layers = {"norm_op": spec.norm.func, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    arguments = (1, stage_count, spec.widths, getattr(nn, f"Conv{dims}d"), 3, spec.strides, 2, 3, 2)
    network = network_class(*arguments, conv_bias=True, deep_supervision=True, **layers)
    return network.apply(network.initialize)
