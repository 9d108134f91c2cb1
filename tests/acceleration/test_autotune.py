"""The check of the accelerated path. Here it runs on the CPU implementations, with a clock that is scripted."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from nnunet_ext.acceleration import autotune, kernel_selection, patching
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.acceleration.cuda_graphs import CudaGraphFunction
from nnunet_ext.acceleration.inference_check import verify_inference
from nnunet_ext.acceleration.ops.cpu import norm, winograd
from nnunet_ext.acceleration.patching import accelerate_network
from nnunet_ext.acceleration.verdict import Verdict, get_cached_verdict
from nnunet_ext.architectures import TGUNet
from tests.acceleration.helpers import BFLOAT16, DEVICE, FLOAT32, create_network, requires_cuda

SHAPE = (2, 1, 32, 32)
normalize_instances = norm.normalize_instances


@pytest.fixture(autouse=True)
def _empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel_selection, "_selections", {})


def check_with_times(monkeypatch, config, reference_seconds=2, seconds=1):
    times = iter([reference_seconds, seconds])
    monkeypatch.setattr(autotune, "_measure_step_seconds", lambda *arguments: next(times))
    return autotune.check_training(create_network(TGUNet, 2, 3, 8), config, SHAPE)


@pytest.mark.parametrize("config", [FLOAT32, BFLOAT16])
def test_check_training_accepts_correct_path_only_if_faster(config, monkeypatch):
    assert check_with_times(monkeypatch, config).accelerate
    slower = check_with_times(monkeypatch, config, seconds=3)
    assert not slower.accelerate
    assert "is correct, and takes 3e+03 ms against the reference's 2e+03 ms" in slower.describe()


def normalize_with_wrong_eps(x, weight, bias, eps):
    return normalize_instances(x, weight, bias, 0.1)


def normalize_with_constant_statistics(x, weight, bias, eps):
    """The output is exact, and the backward pass omits the gradient through the variance."""
    centered, shape = x.float() - x.float().mean((2, 3), True), (-1, 1, 1)
    inverse_std = (centered.square().mean((2, 3), True) + eps).rsqrt().detach()
    return (centered * inverse_std * weight.view(shape) + bias.view(shape)).to(x.dtype)


@pytest.mark.parametrize("config", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize(
    ("kernel", "tensor"),
    [(normalize_with_wrong_eps, "output 0"), (normalize_with_constant_statistics, "the gradient of")],
)
def test_check_training_rejects_subtly_wrong_kernel(kernel, tensor, config, monkeypatch):
    monkeypatch.setattr(norm, "normalize_instances", kernel)
    verdict = check_with_times(monkeypatch, config)
    assert not verdict.accelerate
    assert verdict.reason.startswith(tensor)


def test_check_in_subprocess_survives_crashing_kernel():
    class CrashingNetwork(nn.Conv2d):  # local, like a class of a trainer module that nnU-Net has unloaded
        def forward(self, x):
            os.abort()

    verdict = autotune.check_in_subprocess(CrashingNetwork(1, 1, 1), FLOAT32, SHAPE)
    assert (verdict.accelerate, verdict.is_final) == (False, False)
    assert verdict.describe().startswith("Using the reference path: the check exited with status -6")


def test_verdict_is_cached_by_network_config_and_shape_unless_transient():
    calls = []

    def get_verdict(width=1, config=FLOAT32, shape=SHAPE, is_final=True):
        verdict = Verdict(True, "", {"key": "kernel"}, is_final)
        return get_cached_verdict(nn.Conv2d(1, width, 1), config, shape, lambda: calls.append(1) or verdict)

    assert get_verdict() == get_verdict()
    assert len(calls) == 1
    for arguments in (
        {"width": 2},
        {"config": BFLOAT16},
        {"shape": (1, 1, 8, 8)},
        *[{"width": 3, "is_final": False}] * 2,
    ):
        get_verdict(**arguments)
    assert len(calls) == 6


@pytest.mark.parametrize("kernel", [normalize_instances, normalize_with_wrong_eps, winograd.is_winograd_faster])
def test_verify_inference_rejects_wrong_or_raising_kernel(kernel, monkeypatch, caplog):
    monkeypatch.setattr(norm, "normalize_instances", kernel)
    network = create_network(TGUNet, 2, 3, 8).eval()
    with torch.no_grad():
        verdict = verify_inference(network, BFLOAT16, SHAPE, lambda config, x: accelerate_network(network, config)(x))
    assert verdict.accelerate == (kernel is normalize_instances)
    assert len(caplog.records) == (not verdict.accelerate)


def test_network_keeps_its_config_when_inference_check_runs_out_of_memory(monkeypatch):
    def exhaust_memory(network, config, shape, run):
        run(replace(config, accelerate=False, dtype=torch.float32), torch.zeros(shape))
        raise torch.OutOfMemoryError

    network, x = accelerate_network(create_network(TGUNet, 2, 3, 8).eval(), BFLOAT16), torch.randn(SHAPE)
    with torch.no_grad():
        expected = network(x)[0]
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            patch.setattr(patching._NetworkForward, "_is_unverified", lambda *arguments: True)  # as on CUDA
            patch.setattr(patching, "verify_inference", exhaust_memory)
            network(x)
        assert torch.equal(network(x)[0], expected)


def test_autotune_kernels_selects_fastest_correct_candidate(monkeypatch):
    def raise_error():
        raise torch.OutOfMemoryError

    values = {"default": 1003.0, "wrong": 900.0, "fast": 1001.0, "slow": 1009.0}  # also their times
    candidates = {name: partial(torch.tensor, value) for name, value in values.items()} | {"broken": raise_error}
    monkeypatch.setattr(kernel_selection, "measure_device_seconds", lambda kernel: kernel().item())
    assert kernel_selection.run_selected_kernel("key", candidates) == 1003
    with kernel_selection.autotune_kernels():
        assert kernel_selection.run_selected_kernel("key", candidates) == 1001
    assert kernel_selection.get_selected_kernels() == {"key": "fast"}
    assert kernel_selection.run_selected_kernel("other key", candidates) == 1003


def test_check_training_retries_with_activation_checkpointing_when_out_of_memory(monkeypatch):
    def measure_step_seconds(network, config, x):
        if "forward" not in vars(network.stages[0]):
            raise torch.OutOfMemoryError
        return 1 if "forward" in vars(network.textures[0].branches[0][0]) else 2

    monkeypatch.setattr(autotune, "_measure_step_seconds", measure_step_seconds)
    assert autotune.check_training(create_network(TGUNet, 2, 3, 8), FLOAT32, SHAPE).accelerate


@requires_cuda
def test_verify_training_checks_in_subprocess_on_cuda():
    config = replace(AccelerationConfig.resolve(DEVICE, training=True), cuda_graphs=True)
    assert "is correct" in autotune.verify_training(create_network(TGUNet, 2, 3, 8), config, SHAPE).reason


@requires_cuda
def test_cuda_graph_function_replays_with_new_inputs():
    total = torch.zeros((), device=DEVICE)
    accumulate = CudaGraphFunction(lambda x: total.add_(x.sum()) * 2, warmup_count=1)
    assert [accumulate(torch.full((2,), n, device=DEVICE)).item() for n in (1.0, 2.0, 3.0)] == [4, 12, 24]
    assert accumulate.is_captured
