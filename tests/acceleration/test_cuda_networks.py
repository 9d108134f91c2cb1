"""Whole networks on the GPU implementations. Without a GPU, Triton's interpreter runs the kernels."""

import copy
import sys

import pytest
import torch

from nnunet_ext.acceleration.autotune import check_training
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.ops.cuda import convolution, layers, space_to_depth
from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.architectures import TGUNet
from tests.acceleration.helpers import DEVICE, NETWORKS, create_network, get_relative_error, requires_cuda
from tests.architectures.contract import perturb_parameters


def compute_outputs_and_gradients(network, x):
    outputs = network(x)
    sum(logits.square().mean() for logits in outputs).backward()
    return outputs[0], torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


@pytest.mark.parametrize("network_class", NETWORKS)
def test_accelerated_network_matches_float64_eagerly_and_as_one_graph(network_class, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network = perturb_parameters(create_network(network_class, 2, 2, 4)).to(DEVICE)
    x = torch.randn(2, 1, 8, 12, device=DEVICE)
    expected = compute_outputs_and_gradients(copy.deepcopy(network).double(), x.double())
    accelerate_network(network, AccelerationConfig(torch.device("cuda"), torch.float32))
    torch.compiler.reset()
    for module in network, torch.compile(network, backend="aot_eager", fullgraph=True):
        network.zero_grad()
        assert max(map(get_relative_error, compute_outputs_and_gradients(module, x), expected)) < 1e-4


def test_accelerated_network_runs_without_triton(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    for module in convolution, layers, space_to_depth:
        monkeypatch.setattr(module, "is_triton_available", lambda device: False)
    monkeypatch.setitem(sys.modules, "nnunet_ext.acceleration.ops.triton", None)
    network, x = (
        perturb_parameters(create_network(TGUNet, 3, 2, 2)).to(DEVICE),
        torch.randn(2, 1, 6, 8, 10, device=DEVICE),
    )
    expected = compute_outputs_and_gradients(copy.deepcopy(network).double(), x.double())
    accelerate_network(network, AccelerationConfig(torch.device("cuda"), torch.float32))
    assert max(map(get_relative_error, compute_outputs_and_gradients(network, x), expected)) < 1e-4


@requires_cuda
@pytest.mark.parametrize("shape", [(2, 1, 32, 48, 40), (3, 1, 96, 80)])
@pytest.mark.parametrize("network_class", NETWORKS)
def test_check_training_finds_bfloat16_gradients_correct_on_cuda(network_class, shape):
    network = create_network(network_class, len(shape) - 2, 3, 16)
    verdict = check_training(network, AccelerationConfig.resolve(DEVICE, training=True), shape)
    assert "is correct" in verdict.reason
