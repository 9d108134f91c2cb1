"""The optimizer and the learning rates that actually train."""

from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.lr_scheduler.polylr import PolyLRScheduler
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.trainers.baseline import BaselineTrainer
from nnunet_ext.trainers.schedule import MUON_SCHEDULE, Schedule
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.utils.errors import UserError
from tests.trainers.cohort import interrupt_training, make_trainer, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(scheduler.step|epoch parameter)")

SCHEDULERS = {
    "poly": lambda optimizer: PolyLRScheduler(optimizer, 3e-4, 3),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 3),
    "recursive": lambda optimizer: lr_scheduler.MultiplicativeLR(optimizer, lambda epoch: 0.5),
    "none": lambda optimizer: None,
}


def create_trainer_class(bases, scheduler, **attributes):
    """Three epochs of two steps, with a user's AdamW whose second group has a tenth of the learning rate."""

    class nnUNetTrainerOwnOptimizer(*bases):
        def initialize(self):
            self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 3, 2, 1
            super().initialize()

        def configure_optimizers(self):
            first, *others = self.network.parameters()
            optimizer = torch.optim.AdamW([{"params": others}, {"params": [first], "lr": 3e-5}], 3e-4)
            return optimizer, SCHEDULERS[scheduler](optimizer)

    return type("nnUNetTrainerOwnOptimizer", (nnUNetTrainerOwnOptimizer,), attributes)


@pytest.fixture
def step_rates():
    """The learning rates of all parameter groups at each optimizer step."""
    rates = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: rates.append([g["lr"] for g in optimizer.param_groups])
    ):
        yield rates


@pytest.mark.parametrize("scheduler", ["poly", "cosine", "recursive"])
def test_user_scheduler_matches_upstream_through_resuming(scheduler, cohort, step_rates, monkeypatch, tmp_path):
    trainer_class = create_trainer_class([ExtTrainer], scheduler, seed=1)
    train(create_trainer_class([nnUNetTrainer], scheduler), "2d")
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "uninterrupted"))
    expected_weights = train(trainer_class, "2d").network.state_dict()
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "interrupted"))
    for step in (2, 3):  # before the first epoch's validation, and in the middle of the second epoch
        interrupt_training(make_trainer(trainer_class, "2d", resume=True), step)
    resumed = train(trainer_class, "2d", resume=True)
    assert step_rates[:6] == step_rates[6:12] == step_rates[12:]
    assert len({rates[0] for rates in step_rates}) == 3
    torch.testing.assert_close(resumed.network.state_dict(), expected_weights, rtol=0, atol=0)


def test_user_optimizer_without_scheduler_decays_from_its_own_rates(cohort, step_rates):
    trainer_class = create_trainer_class([ExtTrainer], "none")
    interrupt_training(make_trainer(trainer_class, "2d"), 3)
    train(trainer_class, "2d", resume=True)
    np.testing.assert_allclose(step_rates, np.outer((1 - np.arange(6) / 6) ** 0.9, [3e-4, 3e-5]))


def test_learning_rate_override_takes_precedence_over_scheduler(cohort, step_rates):
    train(create_trainer_class([ExtTrainer], "cosine", learning_rate=lambda self, step: 1e-3 * (step + 1)), "2d")
    np.testing.assert_allclose(step_rates, np.outer(np.arange(1, 7), [1e-3, 1e-4]))


@pytest.mark.parametrize("base", [ExtTrainer, BaselineTrainer])
def test_rate_suffixes_scale_user_scheduler(base, cohort, step_rates):
    pretrained = find_checkpoint(Path(train("nnUNetTrainerFast_1steps", "2d").output_folder))
    trainer_class = create_trainer_class([base], "cosine", peak_learning_rate=2e-3, finetune=True)
    trainer = train(trainer_class, "2d", pretrained=pretrained)
    np.testing.assert_allclose(trainer.logger.get_value("lrs", None), [2e-4, 1.5e-4, 0.5e-4])
    np.testing.assert_allclose(step_rates[1:], np.outer([1, 1, 0.75, 0.75, 0.25, 0.25], [2e-4, 2e-5]))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"schedule": MUON_SCHEDULE}, "returns AdamW, expected Muon"),
        ({"peak_learning_rate": 1e-3, "learning_rate": lambda self, step: 0.1}, "_lr would have no effect"),
    ],
)
def test_ineffective_suffix_is_rejected(attributes, message, cohort):
    with pytest.raises(UserError, match=message):
        train(create_trainer_class([ExtTrainer], "none", **attributes), "2d")


def test_adamw_schedule_builds_adamw(cohort, step_rates):
    class nnUNetTrainerAdamW(ExtTrainer):
        schedule, steps = Schedule("AdamW", 3e-4, "cosine", momentum=0.8, weight_decay=0.05), 3

    optimizer = train(nnUNetTrainerAdamW, "2d").optimizer
    assert type(optimizer) is torch.optim.AdamW
    assert (optimizer.defaults["betas"], optimizer.defaults["weight_decay"]) == ((0.8, 0.999), 0.05)
    np.testing.assert_allclose(step_rates, [[3e-4], [2.25e-4], [0.75e-4]])
