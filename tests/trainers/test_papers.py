"""The comparators, losses and schedules that the papers' tables need in addition to the four networks."""

import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from torch import nn
from torch.nn import functional

from nnunet_ext.architectures import NetworkSpec
from nnunet_ext.trainers import losses
from nnunet_ext.trainers.batch_norm_recalibration import recalibrate_batch_norm
from nnunet_ext.trainers.papers import COMPARATORS, PAPERS
from nnunet_ext.trainers.registry import get_trainer_class
from tests.trainers.cohort import create_upstream_predictor, load_fold_checkpoint, make_trainer, train


@pytest.mark.parametrize("network", COMPARATORS)
def test_comparator_trains_with_paper_settings_and_loads_upstream(network, cohort):
    trainer = train(f"nnUNetTrainer{network}_TGUNet_paper_1steps", "2d")
    assert isinstance(trainer.optimizer, torch.optim.Adam)
    assert any(isinstance(loss, losses.CrossEntropySquaredDice) for loss in trainer.loss.modules())
    assert trainer.progress.skipped_steps == 0
    network = create_upstream_predictor(trainer).network.eval()
    assert network(torch.randn(1, 1, 16, 16)).shape == (1, 3, 16, 16)
    two_classes = trainer.build_network_architecture(
        trainer.plans_manager, trainer.configuration_manager, 1, 2
    ).state_dict()
    assert all(
        ".seg_layers." in key for key, value in network.state_dict().items() if value.shape != two_classes[key].shape
    )


def test_bifpn_paper_length_is_hundred_passes():
    steps, batch = get_trainer_class("nnUNetTrainerDenseBiFPN_paper").steps, PAPERS["densebifpn"].recipe.batch
    assert steps * batch == 100 * 0.8 * 1186


def test_bifpn_loss_omits_dice_term_only_with_paper_suffix():
    loss_classes = [
        get_trainer_class(f"nnUNetTrainer{name}").loss_class
        for name in ("DenseBiFPN", "DenseBiFPN_paper", "VNet_DenseBiFPN_paper")
    ]
    assert loss_classes == [losses.WeightedCrossEntropyDice, losses.WeightedCrossEntropy, losses.WeightedCrossEntropy]


@pytest.mark.upstream
def test_true_ratio_weights_match_training_cases(cohort):
    trainer = make_trainer("nnUNetTrainerDenseBiFPN_trueRatio")
    trainer.initialize()
    cases = nnUNetDatasetBlosc2(str(cohort / "nnUNetPlans_3d_fullres"))
    labels = np.stack([cases.load_case(case)[1][:] for case in trainer.do_split()[0]])
    weights = torch.tensor([(labels <= 0).sum() / (labels.clip(min=0) == value).sum() for value in range(3)]).float()
    logits, target = torch.randn(2, 3, 4, 4, 4), torch.randint(3, (2, 1, 4, 4, 4))
    expected = functional.cross_entropy(logits, target[:, 0], weights, reduction="sum") / target.numel()
    torch.testing.assert_close(trainer.loss.loss(logits, target), expected)


def test_bifpn_plain_variant_is_classic_unet():
    trainer = get_trainer_class("nnUNetTrainerDenseBiFPN_plain")
    network = trainer.network_class(NetworkSpec.default(3, 1, 2, width=2), **trainer.network_options)
    assert not [layer for layer in network.modules() if isinstance(layer, nn.Mish | nn.Dropout)]
    assert [output.weight for output in network.decoder.supervision] == [1, 0, 0]


def test_batch_norm_recalibration_corrects_for_dropout():
    torch.manual_seed(0)
    network, batches = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(1)), torch.randn(60, 500, 1) + 1
    with torch.no_grad():
        for batch in batches:
            network(batch)
        assert network.eval()(batches[0]).std() == pytest.approx(3**-0.5, abs=0.05)
        recalibrate_batch_norm(network, batches[:16])
        assert network(batches[-1]).std() == pytest.approx(1, abs=0.1)
    assert network[1].momentum == 0.1


def test_training_stores_batch_norm_statistics_without_dropout(cohort):
    class nnUNetTrainerDropping(get_trainer_class("nnUNetTrainerFast_3steps")):
        network_class = staticmethod(lambda spec: nn.Sequential(nn.Dropout(0.9), nn.BatchNorm3d(1), spec.conv(1, 3)))

    trainer = train(nnUNetTrainerDropping)
    expected = torch.stack([trainer.dataloader_train.get_batch(step)["data"].var() for step in range(3)]).mean()
    stored = load_fold_checkpoint(trainer.output_folder)["network_weights"]["1.running_var"]
    assert stored.item() == pytest.approx(expected.item(), rel=1e-3)
