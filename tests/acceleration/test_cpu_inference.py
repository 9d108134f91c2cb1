import copy

import pytest
import torch
from torch import nn

from nnunet_ext.acceleration.ops.cpu import norm
from nnunet_ext.acceleration.patching import accelerate_network
from tests.acceleration.helpers import FLOAT32


@pytest.mark.parametrize("shape", [(2, 3, 30, 40, 36), (2, 3, 5, 6, 7)])
def test_convolution_block_matches_torch_in_inference(shape, monkeypatch):
    monkeypatch.setattr(norm, "_CHUNK_ELEMENTS", 10_000)
    torch.manual_seed(0)
    block = nn.Sequential(nn.Conv3d(3, 8, 3, padding=1), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(inplace=True))
    nn.init.normal_(block[1].weight), nn.init.normal_(block[1].bias)
    x, reference, hooked = torch.randn(shape) + 3, copy.deepcopy(block).double().requires_grad_(False), []
    accelerate_network(block, FLOAT32)
    with torch.inference_mode():
        torch.testing.assert_close(block(x), reference(x.double()).float(), atol=1e-4, rtol=0)
        block[0].register_forward_hook(lambda layer, inputs, output: hooked.append(output))
        block(x)
    torch.testing.assert_close(hooked[0], reference[0](x.double()).float(), atol=1e-4, rtol=0)
