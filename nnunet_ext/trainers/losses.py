"""The four papers' losses, for classes or regions and with nnU-Net's ignore label, computed in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.upstream.all_reduce import sum_over_ranks

# Two papers' losses have small gradients, on which nnU-Net's SGD converges slowly. They are multiplied by this factor.
_GAIN = 4


class SegmentationLoss(nn.Module):
    """Base class that converts logits (batch, class, *space) and nnU-Net's target to the arguments of ``score``.

    No loss of this module synchronizes with the host, so all can be captured in a CUDA graph.

    Args:
        regions: If false, the target is (batch, 1, *space) and probabilities are a softmax. If true, the target has one
            channel for each region, then one for the ignored voxels if any, and probabilities are sigmoids.
        ignore_label: The label of the voxels to exclude, or None.
        batch_dice: Whether a Dice score pools all samples of the batch.
        ddp: Whether pooled sums include the samples of all DDP ranks.
    """

    def __init__(
        self, *, regions: bool = False, ignore_label: int | None = None, batch_dice: bool = False, ddp: bool = False
    ) -> None:
        super().__init__()
        self.regions, self.ignore_label, self.batch_dice, self.ddp = regions, ignore_label, batch_dice, ddp

    def score(self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the scalar loss. Subclasses implement this.

        Args:
            logits: (batch, channel, voxel), in float32.
            one_hot: (batch, channel, voxel); 1 where the channel is the target, and 0 elsewhere and at ignored voxels.
            valid_mask: (batch, 1, voxel); 0 at ignored voxels and 1 elsewhere.
        """
        raise NotImplementedError

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits, target = logits.float().flatten(2), target.flatten(2)
        if self.ignore_label is None:
            valid_mask = torch.ones_like(logits[:, :1])
        else:
            valid_mask = (target[:, -1:] == 0 if self.regions else target != self.ignore_label).float()
        classes = torch.arange(logits.shape[1], device=logits.device)[:, None]
        one_hot = target[:, : len(classes)] if self.regions else target == classes
        return self.score(logits, one_hot * valid_mask, valid_mask)

    def compute_cross_entropy(self, logits: Tensor, one_hot: Tensor) -> Tensor:
        """Return the negative log-likelihood of the target: (batch, 1, voxel), or (batch, region, voxel)."""
        if self.regions:
            return functional.binary_cross_entropy_with_logits(logits, one_hot, reduction="none")
        return -(logits.log_softmax(1) * one_hot).sum(1, keepdim=True)

    def compute_weighted_cross_entropy(self, logits: Tensor, one_hot: Tensor, weights: Tensor) -> Tensor:
        """Return the cross-entropy, multiplied by ``weights`` (..., channel, 1) where that channel is the target."""
        extra = one_hot * (weights - 1)
        return (1 + (extra if self.regions else extra.sum(1, keepdim=True))) * self.compute_cross_entropy(
            logits, one_hot
        )

    def compute_masked_mean(self, values: Tensor, valid_mask: Tensor) -> Tensor:
        """Return the mean of ``values`` (batch, channel, voxel) over all channels of the valid voxels."""
        return (values * valid_mask).sum() / (valid_mask.sum().clamp(min=1) * values.shape[1])

    def sum_across_ranks(self, sums: Tensor) -> Tensor:
        return sum_over_ranks(sums) if self.ddp else sums

    def compute_dice_loss(
        self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor, smooth: float, power: int = 1
    ) -> Tensor:
        """Return 1 - soft Dice for each foreground class or region: (batch, class), or (1, class) if pooled."""
        predicted, one_hot = (logits.sigmoid(), one_hot) if self.regions else (logits.softmax(1)[:, 1:], one_hot[:, 1:])
        sums = torch.stack([(predicted * one_hot).sum(2), (predicted**power * valid_mask + one_hot).sum(2)])
        if self.batch_dice:
            sums = self.sum_across_ranks(sums.sum(1, keepdim=True))
        return 1 - (2 * sums[0] + smooth) / (sums[1] + smooth)


class CrossEntropySquaredDice(SegmentationLoss):
    """TGU-Net's loss: cross-entropy + (1 - 2 sum(p g) / (sum(p^2) + sum(g^2))).

    p is the probability of a foreground class and g its one-hot target; sums are over voxels. The classes are averaged.
    """

    def score(self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor) -> Tensor:
        dice = self.compute_dice_loss(logits, one_hot, valid_mask, smooth=1e-5, power=2)
        return self.compute_masked_mean(self.compute_cross_entropy(logits, one_hot), valid_mask) + dice.mean()


class SmoothDice(SegmentationLoss):
    """MSFA-Net's loss: 1 - (2 sum(p g) + 1) / (sum(p) + sum(g) + 1), with no cross-entropy.

    The smoothing terms give an empty prediction of an empty patch a loss of 0.
    """

    def score(self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor) -> Tensor:
        return self.compute_dice_loss(logits, one_hot, valid_mask, smooth=1).mean()


class FocalDice(SegmentationLoss):
    """CA-UNet++'s loss: the focal loss + D^gamma log(cosh(D)), where D is the Dice loss.

    The focal loss is -(1 - p)^2 log(p) for the probability p of the target, which emphasizes hard voxels.
    The paper gives no ``gamma``. Values below 1 give similar results, and 0 would remove the factor.
    """

    gamma = 0.5

    def score(self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor) -> Tensor:
        cross_entropy = self.compute_cross_entropy(logits, one_hot)
        focal = self.compute_masked_mean(torch.expm1(-cross_entropy).square() * cross_entropy, valid_mask)
        dice = self.compute_dice_loss(logits, one_hot, valid_mask, smooth=1e-5)
        dice = dice.clamp(min=1e-12)  # The gradient of the root is infinite at 0.
        return _GAIN * (focal + (dice**self.gamma * dice.cosh().log()).mean())


class WeightedCrossEntropy(SegmentationLoss):
    """The Bi-FPN network's loss: cross-entropy, with each class weighted by the batch's ratio of negatives to it.

    The ratio is limited to ``max_weight``. A weight of w multiplies the learned odds by w, which dilates the masks. The
    part of that factor above ``odds_bias`` is therefore added to the logits, so that the network does not learn it.
    """

    max_weight, odds_bias = 2.5, 1.5

    def score(self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor) -> Tensor:
        counts = self.sum_across_ranks(torch.cat([one_hot, valid_mask], 1).sum((0, 2), keepdim=True))
        positives, voxels = counts[:, :-1], counts[:, -1:]
        negatives = voxels - positives if self.regions else positives[:, :1]
        ratios = (negatives / positives.clamp(min=1)).clamp(1, self.max_weight)
        shifted = logits + (ratios / self.odds_bias).clamp(min=1).log()
        return _GAIN * self.compute_masked_mean(
            self.compute_weighted_cross_entropy(shifted, one_hot, ratios), valid_mask
        )


class WeightedCrossEntropyDice(WeightedCrossEntropy):
    """``WeightedCrossEntropy`` plus a Dice loss, which the paper lacks. Without it, small nodules are underweighted."""

    def score(self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor) -> Tensor:
        dice = self.compute_dice_loss(logits, one_hot, valid_mask, smooth=1e-5)
        return super().score(logits, one_hot, valid_mask) / _GAIN + dice.mean()


class TrueRatioCrossEntropy(SegmentationLoss):
    """The Bi-FPN paper's own loss: cross-entropy with the weight ``ratios[channel]`` on positive voxels.

    The paper takes the ratio of negative to positive voxels in the training set. With classes, ``ratios[0]`` is 1.
    """

    def __init__(self, ratios: Tensor, *, regions: bool = False, ignore_label: int | None = None) -> None:
        super().__init__(regions=regions, ignore_label=ignore_label)
        self.ratios = ratios

    def score(self, logits: Tensor, one_hot: Tensor, valid_mask: Tensor) -> Tensor:
        return self.compute_masked_mean(
            self.compute_weighted_cross_entropy(logits, one_hot, self.ratios[:, None]), valid_mask
        )


class DeepSupervisionLoss(nn.Module):
    """The weighted sum of a loss over a network's outputs. Unlike nnU-Net's, it rejects lists of unequal length."""

    def __init__(self, loss: nn.Module, weights: Sequence[float]) -> None:
        super().__init__()
        self.loss, self.weights = loss, weights

    def forward(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        terms = zip(self.weights, outputs, targets, strict=True)
        return torch.stack([weight * self.loss(logits, target) for weight, logits, target in terms]).sum()
