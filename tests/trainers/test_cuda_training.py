"""Training on a GPU. The compiler is off, since it would take minutes."""

import json
import signal
from pathlib import Path

import pytest
import torch

from nnunet_ext.acceleration.verdict import Verdict
from nnunet_ext.trainers.name_parser import NETWORKS
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.utils.errors import UserError
from tests.trainers.cohort import call_before_step, make_trainer, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "0")


@pytest.fixture
def unchecked_acceleration(monkeypatch):
    """Skips the subprocess, whose timing would reject the accelerated path on some of these tiny networks."""
    monkeypatch.setattr("nnunet_ext.trainers.base.verify_training", lambda *_: Verdict(True, "not checked"))


def create_trainer(name, **attributes):
    trainer = make_trainer(type(name, (get_trainer_class(name),), attributes), device="cuda")
    trainer.initialize()
    return trainer


def flatten_weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.network.parameters()])


@pytest.mark.usefixtures("cohort", "unchecked_acceleration")
@pytest.mark.parametrize("name", [*NETWORKS, "Fast_Muon", "MSFANet_paper"])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_cuda_step_never_synchronizes_and_skips_nan(name, cuda_graphs):
    trainer = create_trainer(f"nnUNetTrainer{name}", cuda_graphs=cuda_graphs)
    loader = trainer.get_dataloaders()[0]
    batches = [next(loader) for _ in range(7)]
    batches[-1]["data"][0] = torch.nan
    for batch in batches[:5]:
        trainer.train_step(batch)
    assert getattr(trainer._train_step._function, "is_captured", False) == cuda_graphs
    losses, weights = [], [flatten_weights(trainer)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches[5:]:
            losses.append(trainer.train_step(batch)["loss"])
            weights.append(flatten_weights(trainer))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [loss.isfinite().item() for loss in losses] == [True, False]
    assert not torch.equal(weights[0], weights[1])
    assert torch.equal(weights[1], weights[2])
    assert all(buffer.isfinite().all() for buffer in trainer.network.buffers())


@pytest.mark.usefixtures("cohort", "unchecked_acceleration")
@pytest.mark.parametrize("suffix", ["", "_Muon"])
def test_cuda_graph_matches_eager_steps(suffix, monkeypatch, tmp_path):
    """The learning rate changes at every step, so a graph that froze it would differ."""
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    updates = []
    for cuda_graphs in (False, True):
        monkeypatch.setenv("nnUNet_results", str(tmp_path / str(cuda_graphs)))
        trainer = create_trainer(f"nnUNetTrainerFast{suffix}_12steps_seed1", cuda_graphs=cuda_graphs)
        initial_weights = flatten_weights(trainer)
        trainer.run_training()
        updates.append(flatten_weights(trainer) - initial_weights)
    assert (updates[0] - updates[1]).norm() < 0.1 * updates[0].norm()


@pytest.mark.usefixtures("cohort", "unchecked_acceleration")
def test_cuda_float16_scaler_recovers_in_graph(monkeypatch):
    monkeypatch.setattr("nnunet_ext.acceleration.config.get_autocast_dtype", lambda *_, **__: torch.float16)
    trainer = create_trainer("nnUNetTrainerFast_40steps_seed1", cuda_graphs=True)
    trainer.grad_scaler = torch.GradScaler("cuda", init_scale=2.0**28)
    trainer.run_training()
    assert 4 < trainer.progress.skipped_steps < 25
    assert trainer.grad_scaler.get_scale() == 2.0 ** (28 - trainer.progress.skipped_steps)


@pytest.mark.usefixtures("cohort", "unchecked_acceleration")
def test_cuda_training_stops_after_consecutive_skips():
    trainer = make_trainer("nnUNetTrainerFast_100steps", device="cuda")
    call_before_step(trainer, 10, lambda: next(trainer.network.parameters()).data.fill_(torch.nan))
    with pytest.raises(UserError, match="25 consecutive"):
        trainer.run_training()


def test_cuda_training_resumes_after_sigterm_and_learns(cohort):
    name = "nnUNetTrainerFast_Muon_60steps_seed0"
    trainer = make_trainer(name, device="cuda")
    call_before_step(trainer, 16, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer.run_training()
    assert len(make_trainer(name, resume=True, device="cuda").progress.epoch_losses) == 17
    trainer = train(name, resume=True, device="cuda")
    assert trainer.logger.get_value("mean_fg_dice", -1) > 0.85
    acceleration = json.loads(Path(trainer.output_folder, "run.json").read_text())["acceleration"]
    assert acceleration["cuda_graphs"]
    assert acceleration["accelerate"] == acceleration["verdict"]["accelerate"]
