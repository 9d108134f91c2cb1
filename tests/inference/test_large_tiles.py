import pytest
import torch

from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.architectures.caunetpp import CAUNetPP
from nnunet_ext.architectures.dense_bifpn import DenseBiFPN
from nnunet_ext.architectures.msfanet import MSFANet
from nnunet_ext.architectures.tgunet import TGUNet
from nnunet_ext.inference.backends.network_builder import FoldEnsemble
from nnunet_ext.inference.backends.runtimes import CPU, OpenVinoBackend, TileShape
from nnunet_ext.inference.backends.selection import has_openvino
from tests.acceleration.test_patching import AIR, create_full_size_tile, create_upstream_network
from tests.architectures.contract import create_spec


def run_openvino(network, tile):
    shape, config = TileShape(1, 3, tile.shape[2:]), AccelerationConfig.resolve(CPU, training=False)
    return next(OpenVinoBackend(FoldEnsemble([network]).requires_grad_(False), shape, config)(tile))


@pytest.mark.skipif(not has_openvino(), reason="needs OpenVINO, which is installed on x86 only")
@pytest.mark.parametrize(("float32", "tolerance"), [("1", 2e-3), ("0", 0.04)])
def test_openvino_matches_torch_on_full_size_tile_with_air(float32, tolerance, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", float32)
    tile = create_full_size_tile("edge")
    with torch.no_grad():
        expected = create_upstream_network()(tile)
    logits = run_openvino(create_upstream_network(), tile)
    assert (logits - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.skipif(not has_openvino(), reason="needs OpenVINO, which is installed on x86 only")
@pytest.mark.parametrize("network", [TGUNet, MSFANet, CAUNetPP, DenseBiFPN])
def test_openvino_matches_torch_on_large_slice(network, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    torch.manual_seed(0)
    reference, tile = (
        network(create_spec(2, widths=(8, 16))).eval().requires_grad_(False),
        torch.full((1, 1, 512, 512), AIR),
    )
    reference.decoder.deep_supervision = False
    tile[..., 400:, 400:] = torch.randn(112, 112)
    expected = reference(tile)
    logits = run_openvino(reference, tile)
    assert (logits - expected).abs().max() < 2e-3 * expected.abs().max()
