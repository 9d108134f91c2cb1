from math import cosh, log

import pytest
import torch
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss

from nnunet_ext.architectures.reference_networks import import_monai
from nnunet_ext.trainers import losses

LOSS_CLASSES = [
    losses.CrossEntropySquaredDice,
    losses.SmoothDice,
    losses.FocalDice,
    losses.WeightedCrossEntropy,
    losses.WeightedCrossEntropyDice,
]
# Four voxels, of which the first is foreground, and the probability of the foreground at each.
P = torch.tensor([0.8, 0.4, 0.1, 0.2])
P_TARGET = [0.8, 0.6, 0.9, 0.8]
DICE_LOSS = 1 - 2 * 0.8 / (1.5 + 1)
EXPECTED_LOSSES = {
    losses.CrossEntropySquaredDice: -sum(map(log, P_TARGET)) / 4 + 1 - 2 * 0.8 / (0.85 + 1),
    losses.SmoothDice: 1 - (2 * 0.8 + 1) / (1.5 + 1 + 1),
    losses.FocalDice: 4 * (-sum((1 - p) ** 2 * log(p) for p in P_TARGET) / 4 + DICE_LOSS**0.5 * log(cosh(DICE_LOSS))),
    # The weight is capped at 2.5. Times 2.5 / 1.5, the foreground's odds are 20/3, 10/9, 5/27 and 5/12.
    losses.WeightedCrossEntropy: -(2.5 * log(20 / 23) + log(9 / 19 * 27 / 32 * 12 / 17)),
}
EXPECTED_LOSSES[losses.WeightedCrossEntropyDice] = EXPECTED_LOSSES[losses.WeightedCrossEntropy] / 4 + DICE_LOSS


@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("loss", LOSS_CLASSES)
def test_losses_match_reference_values(loss, regions, ignore):
    p, labels = P, torch.tensor([1, 0, 0, 0])
    if ignore:
        p, labels = torch.cat([p, torch.tensor([0.99, 0.3])]), torch.cat([labels, torch.tensor([2, 2])])
    logits = p.logit()[None] if regions else torch.stack([1 - p, p]).log()
    target = torch.stack([labels == 1, labels == 2][: 1 + ignore]) if regions else labels[None]
    value = loss(regions=regions, ignore_label=2 if ignore else None)(logits[None, :, None], target[None, :, None])
    assert value.item() == pytest.approx(EXPECTED_LOSSES[loss], abs=1e-5)


@pytest.mark.parametrize("batch", [False, True])
def test_squared_dice_matches_monai_with_several_classes(batch):
    torch.manual_seed(0)
    logits, target = torch.randn(3, 4, 5, 6, 7), torch.randint(4, (3, 1, 5, 6, 7))
    expected = import_monai().losses.DiceCELoss(
        include_background=False, to_onehot_y=True, softmax=True, squared_pred=True, batch=batch
    )
    torch.testing.assert_close(
        losses.CrossEntropySquaredDice(batch_dice=batch)(logits, target), expected(logits, target)
    )


def test_weighted_cross_entropy_limits_class_ratios():
    torch.manual_seed(0)
    logits, target = torch.randn(1, 3, 1, 91), torch.tensor([0] * 60 + [1] * 30 + [2]).view(1, 1, 1, 91)
    weights, shifts = torch.tensor([1, 2, 2.5]), torch.tensor([1, 2 / 1.5, 2.5 / 1.5]).log().view(3, 1, 1)
    expected = 4 * torch.nn.functional.cross_entropy(logits + shifts, target[:, 0], weights, reduction="sum") / 91
    torch.testing.assert_close(losses.WeightedCrossEntropy()(logits, target), expected)


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("negatives", [2, 4, 50])
def test_weighted_cross_entropy_biases_odds_independently_of_weight(regions, negatives):
    target = torch.tensor([1] + [0] * negatives).view(1, 1, 1, -1)
    optimum = torch.tensor(log(1.5 / negatives), requires_grad=True)
    logits = torch.stack([0 * optimum, optimum][regions:]).view(1, -1, 1, 1).expand(-1, -1, 1, 1 + negatives)
    losses.WeightedCrossEntropy(regions=regions)(logits, target).backward()
    assert optimum.grad.item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("label", [0, 1, 2], ids=["background", "foreground", "ignored"])
@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("loss", LOSS_CLASSES)
def test_losses_are_finite_on_uniform_patches(loss, regions, label):
    target = torch.full((2, 1, 4, 4), label)
    target = torch.cat([target == 1, target == 2], 1) if regions else target
    values = []
    for score in (60.0, -60.0):  # confident foreground, then confident background
        logits = torch.tensor([0.0, score][regions:]).view(1, -1, 1, 1).repeat(2, 1, 4, 4).bfloat16().requires_grad_()
        value = loss(regions=regions, ignore_label=2)(logits, target)
        value.backward()
        assert value.dtype == torch.float32
        assert logits.grad.isfinite().all()
        assert label != 2 or not logits.grad.any()
        values.append(value.item())
    correct, wrong = values if label == 1 else values[::-1]
    assert correct == pytest.approx(0, abs=1e-5)
    assert wrong == pytest.approx(0, abs=1e-5) if label == 2 else wrong > 0.9


def test_deep_supervision_loss_rejects_unequal_lengths():
    loss, pair = losses.DeepSupervisionLoss(torch.nn.L1Loss(), [0.75, 0.25]), [torch.tensor(4.0), torch.tensor(8.0)]
    assert loss(pair, [torch.tensor(0.0)] * 2) == 5
    with pytest.raises(ValueError, match="shorter"):
        loss(pair, pair[:1])


@pytest.mark.upstream(since="2.9")
def test_masked_region_cross_entropy_matches_upstream():
    torch.manual_seed(0)
    logits, target = torch.randn(2, 3, 5, 6), torch.rand(2, 4, 5, 6) < 0.3
    expected = DC_and_BCE_loss({}, {"ddp": False}, weight_dice=0, use_ignore_label=True)(logits, target)
    actual = losses.TrueRatioCrossEntropy(torch.ones(3), regions=True, ignore_label=4)(logits, target)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("loss", LOSS_CLASSES)
def test_losses_read_no_value_on_the_host(loss, regions):
    """A tensor on the meta device has no values, so any operation that would synchronize with a GPU raises."""
    logits = torch.empty(2, 2, 4, 4, device="meta", requires_grad=True)
    target = torch.empty(2, 3 if regions else 1, 4, 4, dtype=torch.bool if regions else torch.int16, device="meta")
    losses.DeepSupervisionLoss(loss(regions=regions, ignore_label=2), [1.0])([logits], [target]).backward()
    assert logits.grad.shape == logits.shape
