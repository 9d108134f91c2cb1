"""nnU-Net's transforms after the spatial one, as operations on a batch on any device.

An operation has three phases. A data worker calls ``sample_parameters`` for each sample, which consumes the random
numbers of the transform's own ``get_parameters``, and then ``collate_parameters`` once. ``apply`` runs on the training
device. It reads no value on the host, and its number of kernel launches does not depend on the batch size.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import BGContrast, ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform
from torch import Tensor
from torch.nn import functional

from nnunet_ext.trainers.data.transfer import Arguments, encode_indices, stack_lazily
from nnunet_ext.trainers.data.transform_config import ChannelStatistics, ZScoreTransform

_EPSILON = 1e-7  # as in batchgeneratorsv2's gamma transform
_BLUR_WIDTH = 6  # batchgeneratorsv2's kernel width, in standard deviations
_ChannelParameters = dict[int, Sequence[np.ndarray]]


class Operation:
    """The batched form of ``transform``. This base class has no random parameters."""

    required_settings: ClassVar[Mapping[str, object]] = {}

    def __init__(self, transform: Any) -> None:
        self.transform = transform

    def sample_parameters(self, placeholder: Tensor) -> Any:
        """Sample the parameters for one image of the shape (channel, *patch) of ``placeholder``."""
        return None

    def collate_parameters(self, parameters: Sequence[Any], channel_count: int) -> Arguments | None:
        """Return the ``arguments`` of ``apply`` for all samples' ``parameters``, or None if it would change nothing."""
        return ()

    def apply(self, image: Tensor, labels: Any, *arguments: Any) -> Any:
        """Modify ``image`` (batch, channel, *patch) in place, and return the new ``labels`` (batch, map, *patch)."""
        raise NotImplementedError


class _IntensityOperation(Operation):
    """Modifies single channels of single samples.

    ``channel_statistics`` and ``mask_channel`` are those of ``ZScoreTransform``. Only noise and brightness need the
    statistics: the other operations commute with a linear map of the intensities.
    """

    random_wrapper: RandomTransform | None = None
    channel_statistics: ChannelStatistics = {}  # noqa: RUF012
    mask_channel: int | None = None

    def sample_channel_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        """Return the float32 parameter arrays of each channel to modify."""
        raise NotImplementedError

    def transform_channels(self, channels: Tensor, *parameters: Tensor) -> Tensor:
        """Return the modified ``channels`` (row, *patch), given their stacked parameters. This may work in place."""
        raise NotImplementedError

    def sample_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        if self.random_wrapper and not self.random_wrapper.get_parameters()["apply_transform"]:
            return {}
        parameters = self.sample_channel_parameters(placeholder)
        return {channel: parameters[channel] for channel in sorted(parameters) if channel != self.mask_channel}

    def collate_parameters(self, parameters: Sequence[_ChannelParameters], channel_count: int) -> Arguments | None:
        rows = {
            index * channel_count + channel: arrays
            for index, sample in enumerate(parameters)
            for channel, arrays in sample.items()
        }
        return (encode_indices(list(rows)), *map(stack_lazily, zip(*rows.values(), strict=True))) if rows else None

    def apply(self, image: Tensor, labels: Any, *arguments: Any) -> Any:
        rows, *parameters = arguments
        channels = image.view(-1, *image.shape[2:])
        channels[rows] = self.transform_channels(channels[rows], *parameters).view(-1, *image.shape[2:])
        return labels


def _zip_scalars(channels: Tensor, *columns: Any) -> _ChannelParameters:
    """Return each channel's entry of each of ``columns``, as an array of the shape (1,)."""
    return {
        channel: [np.array([float(column[index])], np.float32) for column in columns]
        for index, channel in enumerate(channels.tolist())
    }


class _Noise(_IntensityOperation):
    """The noise itself is the parameter, since it consumes random numbers on which all later parameters depend."""

    def sample_channel_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        noise = self.transform(image=torch.zeros(placeholder.shape))["image"].numpy()
        for channel, (_, standard_deviation) in self.channel_statistics.items():
            noise[channel] *= standard_deviation
        return {channel: [values] for channel, values in enumerate(noise)}

    def transform_channels(self, channels: Tensor, *parameters: Tensor) -> Tensor:
        return channels.add_(parameters[0])


class _Brightness(_IntensityOperation):
    def sample_channel_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        sampled = self.transform.get_parameters(image=placeholder)
        channels, factors = sampled["apply_to_channel"], sampled["multipliers"].tolist()
        means = [self.channel_statistics.get(channel, (0, 1))[0] for channel in channels.tolist()]
        return _zip_scalars(
            channels, factors, [mean * (1 - factor) for mean, factor in zip(means, factors, strict=True)]
        )

    def transform_channels(self, channels: Tensor, *parameters: Tensor) -> Tensor:
        factor, offset = parameters
        return channels.flatten(1).mul_(factor).add_(offset)


class _Contrast(_IntensityOperation):
    required_settings: ClassVar = {"preserve_range": True}

    def sample_channel_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        sampled = self.transform.get_parameters(image=placeholder)
        return _zip_scalars(sampled["apply_to_channel"], sampled["multipliers"])

    def transform_channels(self, channels: Tensor, *parameters: Tensor) -> Tensor:
        values = channels.flatten(1)
        mean, minimum, maximum = values.mean(1, True), values.amin(1, True), values.amax(1, True)
        return values.sub_(mean).mul_(parameters[0]).add_(mean).clamp_(minimum, maximum)


class _Gamma(_IntensityOperation):
    required_settings: ClassVar = {"p_retain_stats": 1}

    def sample_channel_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        sampled = self.transform.get_parameters(image=placeholder)
        channels = sampled["apply_to_channel"]
        signs = [-1 if sampled["invert_image"][index] else 1 for index in range(len(channels))]
        return _zip_scalars(channels, sampled["gamma"], signs)

    def transform_channels(self, channels: Tensor, *parameters: Tensor) -> Tensor:
        (gamma, sign), values = parameters, channels.flatten(1)
        mean = values.mean(1, True)
        variance = (values - mean).square_().mean(1, True)
        values.mul_(sign).sub_(values.amin(1, True)).div_(values.amax(1, True).clamp_(min=_EPSILON))
        values.clamp_(min=1e-20).log_().mul_(gamma).exp_()  # On a CPU, pow_ is several times slower.
        values.sub_(values.mean(1, True))
        gain = variance.div_(values.square().mean(1, True).clamp_(min=_EPSILON**2)).sqrt_().mul_(sign)
        return values.mul_(gain).add_(mean)


class _SeparableFilter(_IntensityOperation):
    """Its parameters are one matrix (input index, output index) for each axis."""

    def transform_channels(self, channels: Tensor, *parameters: Tensor) -> Tensor:
        for matrices in parameters:  # Each product moves the first spatial axis to the end.
            channels = torch.bmm(channels.view(*matrices.shape[:2], -1).mT, matrices)
        return channels


class _Blur(_SeparableFilter):
    def sample_channel_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        sampled = self.transform.get_parameters(image=placeholder)
        channels = np.flatnonzero(sampled["apply_to_channel"].numpy()).tolist()
        sigmas = [sampled["sigmas"]] * len(channels) if self.transform.synchronize_channels else sampled["sigmas"]
        return {
            channel: [*map(_create_blur_matrix, placeholder.shape[1:], channel_sigmas)]
            for channel, channel_sigmas in zip(channels, sigmas, strict=True)
        }


def _create_blur_matrix(size: int, sigma: float) -> np.ndarray:
    """Return the matrix of a Gaussian filter with reflection at the borders."""
    radius = int((_BLUR_WIDTH * sigma + 0.5) // 2)
    taps, outputs = np.arange(-radius, radius + 1), np.arange(size)[:, None]
    kernel = np.exp(-0.5 * (taps / sigma) ** 2)
    inputs = size - 1 - np.abs((outputs + taps) % max(1, 2 * size - 2) - (size - 1))
    matrix = np.zeros((size, size), np.float32)
    np.add.at(matrix, (inputs, outputs), (kernel / kernel.sum()).astype(np.float32))
    return matrix


class _LowResolution(_SeparableFilter):
    def sample_channel_parameters(self, placeholder: Tensor) -> _ChannelParameters:
        sampled = self.transform.get_parameters(image=placeholder)
        return {
            int(channel): [*map(_create_low_resolution_matrix, placeholder.shape[1:], scales)]
            for channel, scales in zip(sampled["apply_to_channel"], sampled["scales"].tolist(), strict=True)
        }


def _create_low_resolution_matrix(size: int, scale: float) -> np.ndarray:
    """Return the matrix of nearest-neighbor downsampling by ``scale``, followed by linear upsampling."""
    downsampled = functional.interpolate(torch.eye(size)[None], round(size * scale), mode="nearest-exact")
    return functional.interpolate(downsampled, size, mode="linear")[0].numpy()


class _Mirror(Operation):
    def sample_parameters(self, placeholder: Tensor) -> Sequence[int]:
        return self.transform.get_parameters(image=placeholder)["axes"]

    def collate_parameters(self, parameters: Sequence[Sequence[int]], channel_count: int) -> Arguments:
        samples_by_axis = (
            [i for i, axes in enumerate(parameters) if axis in axes] for axis in self.transform.allowed_axes
        )
        return [encode_indices(samples) if samples else None for samples in samples_by_axis]

    def apply(self, image: Tensor, labels: Tensor, *arguments: Any) -> Tensor:
        for axis, samples in zip(self.transform.allowed_axes, arguments, strict=True):
            for tensor in (image, labels) if samples is not None else ():
                tensor[samples] = tensor[samples].flip(2 + axis)
        return labels


class _MaskImage(Operation):
    def apply(self, image: Tensor, labels: Tensor, *arguments: Any) -> Tensor:
        is_outside = labels[:, self.transform.channel_idx_in_seg] < 0
        for channel in self.transform.apply_to_channels:
            image[:, channel].masked_fill_(is_outside, self.transform.set_outside_to)
        return labels


class _RemoveLabel(Operation):
    required_settings: ClassVar = {"segmentation_channels": None}

    def apply(self, image: Tensor, labels: Tensor, *arguments: Any) -> Tensor:
        old_label, new_label = self.transform.label_value, self.transform.set_to
        is_old = torch.eq(labels, old_label, out=torch.empty_like(labels))
        return labels.add_(is_old, alpha=new_label - old_label)  # On a CPU, masked_fill_ is several times slower.


class _ConvertToRegions(Operation):
    def apply(self, image: Tensor, labels: Tensor, *arguments: Any) -> Tensor:
        label_map = labels[:, self.transform.channel_in_seg]
        masks = ((label_map == int(label) for label in region.tolist()) for region in self.transform.regions)
        return torch.stack([functools.reduce(operator.or_, region_masks) for region_masks in masks], 1)


class _DownsampleLabels(Operation):
    def apply(self, image: Tensor, labels: Tensor, *arguments: Any) -> list[Tensor]:
        return [_downsample_labels(labels, scale) for scale in self.transform.ds_scales]


def _downsample_labels(labels: Tensor, scale: float | Sequence[float]) -> Tensor:
    """Resize ``labels`` (batch, map, *patch) by nearest neighbors, which for integer factors are a strided slice."""
    scales = scale if isinstance(scale, Sequence) else [scale] * (labels.ndim - 2)
    sizes = [(size, round(size * axis_scale)) for size, axis_scale in zip(labels.shape[2:], scales, strict=True)]
    if any(size % new_size for size, new_size in sizes):
        return functional.interpolate(labels.float(), [new for _, new in sizes], mode="nearest-exact").to(labels.dtype)
    slices = [slice(size // new_size // 2, None, size // new_size) for size, new_size in sizes]
    return labels[(slice(None), slice(None), *slices)].contiguous()


_OPERATIONS: dict[type, type[Operation]] = {
    GaussianNoiseTransform: _Noise,
    GaussianBlurTransform: _Blur,
    MultiplicativeBrightnessTransform: _Brightness,
    ContrastTransform: _Contrast,
    SimulateLowResolutionTransform: _LowResolution,
    GammaTransform: _Gamma,
    MirrorTransform: _Mirror,
    MaskImageTransform: _MaskImage,
    RemoveLabelTansform: _RemoveLabel,
    ConvertSegmentationToRegionsTransform: _ConvertToRegions,
    DownsampleSegForDSTransform: _DownsampleLabels,
}


def has_settings(transform: object, required_settings: Mapping[str, object]) -> bool:
    """Return whether ``transform`` has ``required_settings``, and no callback that could read the image's values."""
    settings = vars(transform)
    has_callback = any(callable(value) and type(value) is not BGContrast for value in settings.values())
    return not has_callback and all(settings.get(name, ...) == value for name, value in required_settings.items())


def create_operation(transform: Any) -> Operation | None:
    """Return the batched form of ``transform``, or None if it has none. A user's subclass has none."""
    wrapper_settings: dict[str, Any] = {}
    if type(transform) is RandomTransform:
        wrapper_settings["random_wrapper"], transform = transform, transform.transform
    if type(transform) is ZScoreTransform:
        wrapper_settings |= {"channel_statistics": transform.channel_statistics, "mask_channel": transform.mask_channel}
        transform = transform.transform
    operation_class = _OPERATIONS.get(type(transform))
    if operation_class is None or not has_settings(transform, operation_class.required_settings):
        return None
    if wrapper_settings and not issubclass(operation_class, _IntensityOperation):
        return None
    operation = operation_class(transform)
    vars(operation).update(wrapper_settings)
    return operation
