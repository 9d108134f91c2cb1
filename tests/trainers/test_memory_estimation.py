import shlex

import pytest
import torch

from nnunet_ext.cli import main
from nnunet_ext.trainers import memory_estimation
from nnunet_ext.trainers.memory_estimation import estimate_memory
from nnunet_ext.trainers.model_summary import list_trainers
from nnunet_ext.trainers.reference_plans import LIVER_DATASET, create_liver_plans
from nnunet_ext.trainers.registry import find_trainer
from nnunet_ext.utils.errors import UserError
from tests.trainers.cohort import make_trainer


def test_estimate_covers_saved_tensors(cohort, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    upstream, saved = make_trainer("nnUNetTrainer"), {}
    upstream.initialize()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        upstream.network(torch.randn(2, 1, 8, 16, 16))
    estimate, minimum = list_trainers(1, "3d_fullres")["nnUNetTrainerFast"], sum(x.nbytes for x in saved.values())
    assert estimate.parameters == sum(parameter.numel() for parameter in upstream.network.parameters())
    assert minimum < estimate.training_bytes < 2 * minimum


@pytest.mark.parametrize("network", ["TGUNet", "MSFANet", "DenseBiFPN"])
def test_activation_checkpointing_is_within_a_tenth_of_upstream_memory(network):
    arguments = (create_liver_plans(), "3d_fullres", LIVER_DATASET)
    upstream_bytes = estimate_memory(find_trainer("nnUNetTrainer"), *arguments).training_bytes
    assert upstream_bytes / 2**30 == pytest.approx(4.6, abs=0.1)
    estimate = estimate_memory(find_trainer(f"nnUNetTrainer{network}"), *arguments, recompute=True)
    assert estimate.training_bytes < 1.1 * upstream_bytes


@pytest.mark.parametrize(("available_bytes", "call_count"), [(2**30, 2), (2**31, 1)])
def test_trainer_checkpoints_activations_when_memory_is_low(available_bytes, call_count, cohort, monkeypatch):
    monkeypatch.setattr(memory_estimation, "get_available_memory", lambda device: available_bytes)
    trainer, calls = make_trainer("nnUNetTrainerTGUNet_1steps"), []
    trainer.initialize()
    trainer.network.stages[1][0].register_forward_hook(lambda *_: calls.append(1))
    trainer.train_step(next(trainer.get_dataloaders()[0]))
    assert len(calls) == call_count


def test_oom_error_suggests_valid_command(cohort, monkeypatch, capsys):
    def raise_memory_error(batch):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(memory_estimation, "get_available_memory", lambda device: 1.7 * 2**30)
    trainer = make_trainer("nnUNetTrainerMSFANet")
    trainer.train_step = raise_memory_error
    with pytest.raises(UserError, match=r"ran out of the 1\.7 GB") as error:
        trainer.run_training()
    program, *arguments = shlex.split(str(error.value).splitlines()[-1])
    assert (program, main(arguments)) == ("nnunet-ext", 0)
    assert "-tr nnUNetTrainerMSFANet -p nnUNetPlans_1.5GB" in capsys.readouterr().out
