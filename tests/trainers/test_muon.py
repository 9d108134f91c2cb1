import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nnunet_ext.architectures import TGUNet
from nnunet_ext.trainers.muon import Muon, find_hidden_weights, orthogonalize_matrices
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.utils.errors import UserError
from tests.architectures.contract import create_spec
from tests.trainers.cohort import interrupt_training, make_trainer, train


@given(st.lists(st.tuples(st.sampled_from([2, 8, 31]), st.integers(2, 90)), min_size=1, max_size=4), st.data())
def test_orthogonalize_matrices_changes_only_singular_values(shapes, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    scale, rank = 10.0 ** data.draw(st.integers(-9, 4)), data.draw(st.sampled_from([1, 99]))
    matrices = [scale * torch.randn(rows, rank) @ torch.randn(rank, columns) for rows, columns in shapes]
    for matrix, actual in zip(matrices, orthogonalize_matrices(matrices), strict=True):
        left, values, right = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(actual.double(), left * values @ right, atol=0.01, rtol=0)


def test_orthogonalize_matrices_keeps_zero():
    assert not orthogonalize_matrices([torch.zeros(4, 9)])[0].any()


@pytest.mark.parametrize("fused", [False, True])
def test_muon_matches_torch_muon_and_adamw(fused):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 6))
    reference, initial = copy.deepcopy(network), copy.deepcopy(network)
    options, x = {"lr": 0.01, "weight_decay": 0.5}, torch.randn(64, 12)
    weights, biases = ([p for p in reference.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizers = [
        Muon(network, 1, momentum=0.9, fused=fused, **options),
        torch.optim.Muon(weights, momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(biases, betas=(0.9, 0.98), **options),
    ]
    for _ in range(5):
        reference.zero_grad()
        (reference(x) - x[:, :6]).square().mean().backward()
        for actual, expected in zip(network.parameters(), reference.parameters(), strict=True):
            actual.grad = expected.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, start in zip(*(n.parameters() for n in (network, reference, initial)), strict=True):
        tolerance = 0.05 if actual.ndim == 2 else 1e-5  # torch iterates in bfloat16.
        assert (actual - expected).norm() < tolerance * (expected - start).norm()


def test_muon_update_is_independent_of_memory_format():
    torch.manual_seed(0)
    contiguous, gradient = nn.Conv3d(4, 6, 3, bias=False), torch.randn(6, 4, 3, 3, 3)
    channels_last = copy.deepcopy(contiguous).to(memory_format=torch.channels_last_3d)
    for layer in (contiguous, channels_last):
        layer.weight.grad = torch.empty_like(layer.weight).copy_(gradient)
        Muon(layer, 1, lr=1, momentum=0.9, weight_decay=0, fused=True).step()
    torch.testing.assert_close(channels_last.weight, contiguous.weight)


def test_find_hidden_weights_excludes_input_layer_heads_and_depthwise_layers():
    network = TGUNet(create_spec(input_channels=2))
    hidden = {id(weight) for weight in find_hidden_weights(network, 2)}
    others = [name for name, p in network.named_parameters() if p.ndim > 1 and id(p) not in hidden]
    assert [name for name in others if "branches" not in name and "seg_layers" not in name] == [
        "stages.0.0.0.weight",
        "local.body.2.weight",
    ]
    assert len(others) == 2 + 3 * 4 + 2


def test_muon_outperforms_sgd_in_forty_steps(cohort):
    muon, sgd = (train(f"nnUNetTrainerFast{suffix}_40steps_seed0").logger for suffix in ("_Muon", ""))
    assert muon.get_value("mean_fg_dice", -1) > max(0.85, sgd.get_value("mean_fg_dice", -1))


@pytest.mark.upstream
def test_muon_resumes_to_same_weights_with_scaler(cohort, monkeypatch, tmp_path):
    def create_trainer():
        trainer = make_trainer("nnUNetTrainerTGUNet_paper_Muon_6steps_seed2", "2d", resume=True)
        if not trainer.was_initialized:
            trainer.initialize()
        trainer.grad_scaler = torch.GradScaler("cpu", init_scale=1024)
        return trainer

    (expected := create_trainer()).run_training()
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "interrupted"))
    interrupt_training(create_trainer(), 3)
    (actual := create_trainer()).run_training()
    assert isinstance(actual.optimizer, Muon)
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), atol=0, rtol=0)


def test_baseline_with_muon_suggests_fast():
    with pytest.raises(UserError, match="Did you mean nnUNetTrainerFast_Muon_200steps"):
        get_trainer_class("nnUNetTrainer_Muon_200steps")
