import blosc2
import numpy as np
import pytest
import torch

from nnunet_ext.trainers.callbacks import interface, non_finite_guard
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.utils.errors import UserError
from tests.trainers.cohort import call_before_step, make_trainer, run_train_command


@pytest.mark.parametrize(("read_intervals", "last_step"), [({}, 8), ({"cpu": 4}, 12)])
def test_guard_stops_after_consecutive_skips(read_intervals, last_step, cohort, monkeypatch):
    """The skipped step 3 is followed by finite ones, so it does not count."""
    monkeypatch.setattr(non_finite_guard, "MAX_CONSECUTIVE_SKIPS", 3)
    monkeypatch.setattr(interface, "LOSS_READ_INTERVALS", read_intervals)
    trainer = make_trainer("nnUNetTrainerFast_50steps")
    trainer.initialize()
    loss, weights = trainer.loss, []
    trainer.loss = lambda *inputs: loss(*inputs) * (torch.nan if trainer.step == 2 or trainer.step >= 5 else 1)
    call_before_step(trainer, 5, lambda: weights.extend(weight.clone() for weight in trainer.network.parameters()))
    with pytest.raises(UserError, match=r"3 consecutive steps .* lower learning rate"):
        trainer.run_training()
    assert (trainer.step, trainer.progress.skipped_steps) == (last_step, 4)
    torch.testing.assert_close(list(trainer.network.parameters()), weights, rtol=0, atol=0)


def test_train_command_stops_after_25_skips_and_names_case(cohort):
    def corrupt_cases():
        for path in cohort.glob("nnUNetPlans_3d_fullres/cube_?.b2nd"):
            blosc2.asarray(np.full_like(blosc2.open(path)[:], np.nan), urlpath=str(path), mode="w")

    class nnUNetTrainerCorrupted(get_trainer_class("nnUNetTrainerFast_50steps")):
        def get_dataloaders(self):
            corrupt_cases()
            return super().get_dataloaders()

    with pytest.raises(UserError, match=r"25 consecutive steps .* input of cube_\d.* contains NaN"):
        run_train_command(nnUNetTrainerCorrupted)
