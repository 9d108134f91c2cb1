"""The five trainers from which the other names are derived. ``papers.py`` has their variants and schedules."""

from typing import cast

import numpy as np
import torch
from torch import nn

from nnunet_ext.architectures.caunetpp import CAUNetPP
from nnunet_ext.architectures.dense_bifpn import DenseBiFPN, LungMasking
from nnunet_ext.architectures.msfanet import MSFANet
from nnunet_ext.architectures.tgunet import TGUNet
from nnunet_ext.formats.plans import get_intensity_properties
from nnunet_ext.trainers import losses
from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.upstream.dataloading import load_case_arrays


class nnUNetTrainerFast(ExtTrainer):
    """The network that the plans name, with nnU-Net's loss. Its checkpoints load into nnU-Net's own trainer."""


class nnUNetTrainerTGUNet(ExtTrainer):
    """TGU-Net with its paper's loss, cross-entropy plus a Dice loss of squares. The paper is on liver CT."""

    network_class = TGUNet
    loss_class = losses.CrossEntropySquaredDice
    revision = 2


class nnUNetTrainerMSFANet(ExtTrainer):
    """MSFA-Net with its paper's loss, a smoothed Dice loss alone. The paper is on liver CT.

    ``threshold`` is the probability from which a voxel is foreground. It is stored with the weights, so that
    ``nnUNetv2_predict`` applies it too.
    """

    network_class = MSFANet
    loss_class = losses.SmoothDice
    threshold: float | None = None

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.threshold is not None:
            cast(MSFANet, self.unwrapped_network).set_threshold(self.threshold, regions=self.label_manager.has_regions)


class nnUNetTrainerCAUNetPP(ExtTrainer):
    """CA-UNet++ with its paper's loss, a focal loss plus a fading Dice term. The paper is on brain MRI in 2D."""

    network_class = CAUNetPP
    loss_class = losses.FocalDice
    revision = 2


class nnUNetTrainerDenseBiFPN(ExtTrainer):
    """The dense U-Net with Bi-FPN, for lung nodules in CT. Its loss has a Dice term, which ``_paper`` omits.

    With ``true_ratio`` the weight is the paper's: the ratio of negative to positive voxels in the training cases. If
    the dataset's second channel is a lung mask, the network masks the CT outside it.
    """

    network_class = DenseBiFPN
    loss_class = losses.WeightedCrossEntropyDice
    paper_loss_class = losses.WeightedCrossEntropy
    true_ratio = False
    revision = 2

    def _build_output_loss(self) -> nn.Module:
        if not self.true_ratio:
            return super()._build_output_loss()
        labels = self.label_manager
        return losses.TrueRatioCrossEntropy(
            self._compute_class_ratios().to(self.device), regions=labels.has_regions, ignore_label=labels.ignore_label
        )

    def _compute_class_ratios(self) -> torch.Tensor:
        """Return for each output channel the training cases' negative voxels over its positive ones."""
        labels, cases = self.label_manager, self.get_tr_and_val_datasets()[0]
        counts = np.zeros(max(labels.all_labels) + 1)
        for case in cases.identifiers:
            values = load_case_arrays(cases, case)[1][:].ravel().clip(min=0)
            counts += np.bincount(values, minlength=len(counts))[: len(counts)]  # The ignore label comes last.
        if labels.has_regions:
            positives = np.array([counts[np.atleast_1d(region)].sum() for region in labels.foreground_regions])
            return torch.tensor((counts.sum() - positives) / positives.clip(min=1)).float()
        return torch.tensor(counts[0] / counts.clip(min=1)).float()

    def on_train_start(self) -> None:
        """Set the lung masking after loading, since pretrained weights contain the setting of their own dataset."""
        super().on_train_start()
        if isinstance(lungs := self.unwrapped_network.lungs, LungMasking):
            lungs.enabled.fill_(self.lung_mask_channel == 1)
            if lungs.enabled:
                ct = get_intensity_properties(self.plans_manager.plans)["0"]
                lungs.air.fill_((ct["percentile_00_5"] - ct["mean"]) / max(ct["std"], 1e-8))
