import math
from dataclasses import replace

import pytest
import torch

from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.trainers.papers import PAPERS
from nnunet_ext.trainers.schedule import MUON_SCHEDULE, NNUNET_SCHEDULE, Schedule
from nnunet_ext.utils.errors import UserError


def compute_rates(schedule, *steps, **options):
    return [schedule.rate * schedule.compute_multiplier(step, 1000, **options) for step in steps]


def test_schedules_match_reference_values():
    assert compute_rates(PAPERS["tgunet"].schedule, 0, 500, 1000) == pytest.approx([1e-3, 5.05e-4, 1e-5])
    assert compute_rates(PAPERS["msfanet"].schedule, 19, 20, 999) == pytest.approx([1e-4, 0.95e-4, 1e-4 * 0.95**49])
    assert compute_rates(PAPERS["caunetpp"].schedule, 0, 999) == pytest.approx([1e-3, 1e-3])
    assert compute_rates(PAPERS["densebifpn"].schedule, 249, 250, 500, 999) == pytest.approx([1e-3, 1e-4, 1e-5, 1e-6])
    assert compute_rates(NNUNET_SCHEDULE, 0, 99, finetune=True) == pytest.approx([1e-5, 1e-3 * 0.901**0.9])
    multipliers = [MUON_SCHEDULE.compute_multiplier(step, 1000) for step in (0, 29, 500, 999)]
    assert multipliers == pytest.approx([1 / 30, 1 - 0.99 * 0.029, 0.505, 1 - 0.99 * 0.999])


def test_cosine_decay_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], 3e-4)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000), []
    optimizer.step()
    for _ in range(1000):
        expected += scheduler.get_last_lr()
        scheduler.step()
    assert compute_rates(Schedule("AdamW", 3e-4, "cosine"), *range(1000)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("optimizer", ["adamw", "RMSprop", torch.optim.AdamW, None]),
        ("decay", ["Cosine", "exponential", 0.9]),
        ("rate", [0, -1e-3, "3e-4", math.nan, math.inf, True, None]),
        ("stairs", [0, 2.5, 4]),
        ("factor", [0, 0.1]),
        ("momentum", [-0.1, 1, (0.9, 0.99)]),
        ("nesterov", [True, "no"]),
        ("weight_decay", [-1, None]),
        ("warm_up", [-0.1, 500]),
    ],
)
def test_schedule_rejects_invalid_or_ineffective_field(field, values):
    for value in values:
        with pytest.raises(UserError, match=f"{field}=.*expected"):
            replace(Schedule("AdamW", 3e-4, "poly"), **{field: value})


@pytest.mark.parametrize("attributes", [{"schedule": "AdamW"}, {"steps": 0}, {"steps": 1e4}])
def test_trainer_class_definition_rejects_invalid_attribute(attributes):
    with pytest.raises(UserError, match=f"nnUNetTrainerInvalid.{next(iter(attributes))} is"):
        type("nnUNetTrainerInvalid", (ExtTrainer,), attributes)
