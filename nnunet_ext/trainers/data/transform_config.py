"""Adaptations of nnU-Net's list of training transforms to a trainer's settings."""

from collections.abc import Mapping
from typing import Any

from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform, ImageOnlyTransform
from batchgeneratorsv2.transforms.nnunet import remove_connected_components
from batchgeneratorsv2.transforms.nnunet.random_binary_operator import ApplyRandomBinaryOperatorTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from torch import Tensor

from nnunet_ext.trainers.papers import Augmentation

ChannelStatistics = Mapping[int, tuple[float, float]]  # the foreground's mean and standard deviation, by channel
_CASCADE_TRANSFORMS = (
    ApplyRandomBinaryOperatorTransform,
    remove_connected_components.RemoveRandomConnectedComponentFromOneHotEncodingTransform,
)


def configure_transforms(
    transforms: ComposeTransforms,
    augmentation: Augmentation,
    channel_statistics: ChannelStatistics,
    mask_channel: int | None,
) -> None:
    """Adapt nnU-Net's training ``transforms`` in place, and make them depend only on the random generators.

    Args:
        transforms: The result of ``get_training_transforms``.
        augmentation: The transforms to keep. Flips are controlled by the trainer's mirroring.
        channel_statistics: For each channel that is not in z-scores, such as a recipe's window from 0 to 1.
        mask_channel: A channel that only spatial transforms may modify, or None.
    """
    if augmentation != "nnU-Net's":
        transforms.transforms = [step for step in transforms.transforms if not _is_intensity_step(step)]
    for step in transforms.transforms:
        inner = getattr(step, "transform", None)
        if isinstance(step, SpatialTransform) and augmentation != "nnU-Net's":
            step.p_scaling = 0
            step.p_rotation = step.p_rotation if augmentation == "rotations and flips" else 0
        elif isinstance(inner, GaussianBlurTransform):
            inner.benchmark = False  # It would select its algorithm by timing.
        elif isinstance(inner, _CASCADE_TRANSFORMS):
            step.transform = _FixedChannelOrderTransform(inner)
        if _is_intensity_step(step) and (channel_statistics or mask_channel is not None):
            step.transform = ZScoreTransform(step.transform, channel_statistics, mask_channel)


def _is_intensity_step(step: object) -> bool:
    """Return whether ``step`` is a wrapper, such as ``RandomTransform``, of a transform of the image's intensities."""
    inner = getattr(step, "transform", None)
    return isinstance(inner, ImageOnlyTransform) and not isinstance(inner, _CASCADE_TRANSFORMS)


class _FixedChannelOrderTransform(BasicTransform):
    """Resets the channel list of a cascade's ``transform``, which shuffles it in place, before each sample."""

    def __init__(self, transform: Any) -> None:
        super().__init__()
        self.transform, self.channels = transform, list(transform.channel_idx)

    def __call__(self, **sample: Any) -> dict[str, Any]:
        self.transform.channel_idx = list(self.channels)
        return self.transform(**sample)


class ZScoreTransform(BasicTransform):
    """Applies ``transform`` to z-scores, for which its strengths are designed, and preserves ``mask_channel``."""

    def __init__(self, transform: Any, channel_statistics: ChannelStatistics, mask_channel: int | None) -> None:
        super().__init__()
        self.transform, self.channel_statistics, self.mask_channel = transform, channel_statistics, mask_channel

    def __call__(self, **sample: Any) -> dict[str, Any]:
        image: Tensor = sample["image"]
        mask = None if self.mask_channel is None else image[self.mask_channel].clone()
        for channel, (mean, standard_deviation) in self.channel_statistics.items():
            image[channel].sub_(mean).div_(standard_deviation)
        sample = self.transform(**sample)
        for channel, (mean, standard_deviation) in self.channel_statistics.items():
            sample["image"][channel].mul_(standard_deviation).add_(mean)
        if mask is not None:
            sample["image"][self.mask_channel] = mask
        return sample
