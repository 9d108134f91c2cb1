import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_ext.trainers import train_step
from nnunet_ext.trainers.muon import Muon
from nnunet_ext.trainers.name_parser import NETWORKS
from nnunet_ext.trainers.train_step import TrainStep
from tests.trainers.cohort import make_trainer, run_train_command

OPTIMIZERS = {
    "SGD": lambda net, **options: torch.optim.SGD(net.parameters(), 0.1, 0.9, 0, 0.1, nesterov=True, **options),
    "Adam": lambda net, **options: torch.optim.Adam(net.parameters(), 0.01, weight_decay=0.1, **options),
    "AdamW": lambda net, **options: torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.1, **options),
    "Muon": lambda net, **options: Muon(net, 1, lr=0.01, momentum=0.9, weight_decay=0.1, **options),
}


def create_network():
    torch.manual_seed(0)
    layers = (nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 3))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def compute_loss(logits, target):
    return 100 * (logits - target).square().mean()  # The factor makes the gradient norm exceed the limit of 12.


def take_reference_step(network, optimizer, images, target):
    optimizer.zero_grad()
    (loss := compute_loss(network(images), target)).backward()
    assert nn.utils.clip_grad_norm_(network.parameters(), 12) > 12
    optimizer.step()
    return loss


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["unfused", "fused", "scaler", "graph"])
def test_train_step_equals_reference_without_non_finite_batches(optimizer_name, mode, monkeypatch):
    """Steps 0 and 3 have a NaN in the input, and step 4 has an infinite loss with a finite gradient."""
    monkeypatch.setattr(train_step, "CudaGraphFunction", lambda function: function)  # This leaves the tensor rates.
    network, reference = create_network(), create_network()
    optimizer = OPTIMIZERS[optimizer_name](network, fused=mode != "unfused")
    reference_optimizer = OPTIMIZERS[optimizer_name](reference)
    scaler = torch.GradScaler("cpu", init_scale=64) if mode == "scaler" else None

    def compute_offset_loss(logits, target):
        return compute_loss(logits, target) + (torch.inf if index == 4 else 0)

    step = TrainStep(network, compute_offset_loss, optimizer, scaler, cuda_graph=mode == "graph")
    for index in range(7):
        images, target = torch.randn(2, 1, 8, 8), torch.randn(2, 3, 4, 4)
        for group in (*optimizer.param_groups, *reference_optimizer.param_groups):
            group["lr"] *= 0.9
        if index in (0, 3, 4):
            images[0, 0, 4, 4] = 0 if index == 4 else torch.nan
            previous_state = copy.deepcopy(network.state_dict())
            assert step(images, target).isnan()
            torch.testing.assert_close(network.state_dict(), previous_state, rtol=0, atol=0)
        else:
            expected_loss = take_reference_step(reference, reference_optimizer, images, target)
            torch.testing.assert_close(step(images, target), expected_loss, rtol=1e-4, atol=0)
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-5)
    assert scaler is None or scaler.get_scale() == 8


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_train_step_accepts_optimizer_state_with_other_strides(optimizer_name):
    """safetensors stores tensors contiguously, and the weights are channels-last."""
    images, target, weights = torch.randn(2, 1, 8, 8), torch.randn(2, 3, 4, 4), []
    for convert_state in (torch.clone, torch.Tensor.contiguous):
        optimizer = OPTIMIZERS[optimizer_name](network := create_network(), fused=True)
        for _ in range(2):
            TrainStep(network, compute_loss, optimizer)(images, target)
            for state in optimizer.state.values():
                state.update({name: convert_state(value) for name, value in state.items()})
        weights.append(network.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


class HostReadRecorder(TorchDispatchMode):
    """Records the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.operations.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [*NETWORKS, "Fast_Muon", "MSFANet_paper"])
def test_train_step_reads_no_tensor_on_host(name, cohort, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_ACCELERATE", "0")  # The CPU's own kernels may read values.
    trainer = make_trainer(f"nnUNetTrainer{name}", "2d")
    trainer.initialize()
    batch = next(trainer.get_dataloaders()[0])
    with HostReadRecorder() as recorder:
        loss = trainer.train_step(batch)["loss"]
        assert not recorder.operations
        assert loss.isfinite()
    assert recorder.operations


@pytest.mark.parametrize("network", [pytest.param("Fast", marks=pytest.mark.upstream), "TGUNet"])
def test_loss_of_all_outputs_compiles_as_one_graph(network, cohort):
    trainer = make_trainer(f"nnUNetTrainer{network}", "2d")
    trainer.initialize()
    batch = next(trainer.get_dataloaders()[0])
    inputs = ([logits.detach() for logits in trainer.network(batch["data"])], batch["target"])
    actual = torch.compile(trainer.loss, fullgraph=True, backend="eager")(*inputs)
    torch.testing.assert_close(actual, trainer.loss(*inputs))


def test_train_command_continues_without_compiler(cohort, monkeypatch):
    def compile_without_triton(function):
        def fail_call(*arguments):
            raise RuntimeError("Cannot find a working triton installation")

        return fail_call

    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.nnUNetTrainer._do_i_compile", lambda self: True)
    monkeypatch.setattr(torch, "compile", compile_without_triton)
    monkeypatch.setattr("nnunet_ext.trainers.base.can_compile", train_step.can_compile.__wrapped__)
    run_train_command("nnUNetTrainerFast_2steps")
    assert list(cohort.parents[1].glob("nnUNet_results/*/*/fold_0/validation/summary.json"))
