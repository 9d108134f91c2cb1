"""nnU-Net's batches from the same random numbers, with the augmentation deferred to the training device.

A worker samples cases, windows and parameters in nnU-Net's order, and reads the boxes that they need. A transform
without a batched form, such as a user's or a cascade's, runs unchanged in the worker, and so must everything before it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform
from threadpoolctl import ThreadpoolController
from torch import Tensor

from nnunet_ext.trainers.data.cropping import PADDING_LABEL, Crop
from nnunet_ext.trainers.data.operations import Operation, create_operation, has_settings
from nnunet_ext.trainers.data.transfer import Arguments, PackedArguments, SharedBuffer, pack_arguments, stack_lazily
from nnunet_ext.upstream.dataloading import WindowSampler, is_upstream_loader

_CPU = torch.device("cpu")
# The settings of the spatial transform that ``Crop`` reproduces. Angles, scales and their probabilities are free.
_SPATIAL_SETTINGS = {
    "random_crop": False,
    "p_elastic_deform": 0,
    "mode_image": "bilinear",
    "padding_mode_image": "zeros",
    "mode_seg": "bilinear",
    "border_mode_seg": "constant",
    "padding_value_seg": PADDING_LABEL,
    "seg_tiebreak": "nearest",
    "align_corners": False,
}


def optimize_dataloader(loader: Any) -> Any:
    """Return a ``PatchLoader`` with the batches of nnU-Net's ``loader``. Any other loader is returned as is."""
    if is_upstream_loader(loader) and type(loader.transforms) is ComposeTransforms:
        return PatchLoader(WindowSampler(loader), loader.transforms.transforms)
    return loader


class PatchLoader:
    """Splits the production of a batch into ``read_batch``, for a worker, and ``augment_batch``, for the device."""

    def __init__(self, sampler: WindowSampler, transforms: Sequence[Any]) -> None:
        self._sampler, self.batch_size = sampler, sampler.batch_size
        spatial, transforms = _split_spatial_transform(transforms)
        self._crop = Crop(sampler.window_shape, spatial, sampler.is_2d)
        operations: list[Any] = [create_operation(transform) for transform in transforms]
        self._worker_pipeline: _Pipeline | None = None
        if custom := [index for index, operation in enumerate(operations) if operation is None]:
            self._worker_pipeline = _Pipeline(self._crop, operations[: custom[0]])
            self._custom_transforms = ComposeTransforms(transforms[custom[0] : custom[-1] + 1])
            self._device_pipeline = _Pipeline(_Stack(), operations[custom[-1] + 1 :])
        else:
            self._device_pipeline = _Pipeline(self._crop, operations)

    def estimate_max_batch_bytes(self) -> int:
        """Return the size of a batch of complete, padded windows, which nearly no result of ``read_batch`` exceeds."""
        voxel_count = math.prod(size + 2 for size in self._sampler.window_shape)
        return self.batch_size * voxel_count * 4 * (self._sampler.count_channels() + 1)

    def generate_train_batch(self) -> dict[str, Any]:
        """Return a complete batch on the CPU, as nnU-Net's loader does."""
        return self.augment_batch(self.read_batch(), _CPU)

    def read_batch(self, shared_buffer: SharedBuffer | None = None) -> dict[str, Any]:
        """Sample a batch, and read it into ``shared_buffer`` if one is given. Return the input of ``augment_batch``."""
        keys = self._sampler.sample_keys()
        samples = [self._sample_parameters(index, key) for index, key in enumerate(keys)]
        return {"keys": keys, "arguments": self._device_pipeline.pack_samples(samples, shared_buffer)}

    def augment_batch(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        """Return nnU-Net's ``data``, ``target`` and ``keys`` on ``device``, without waiting for it."""
        data, target = self._device_pipeline.apply(batch["arguments"], device)
        return {"data": data, "target": target, "keys": batch["keys"]}

    def _sample_parameters(self, index: int, key: str) -> list[Any]:
        window = self._sampler.sample_window(index, key)
        box, shape = self._crop.sample_box(window), (window.image.shape[0], *self._crop.output_shape)
        if self._worker_pipeline is None:
            return self._device_pipeline.sample_parameters(box, shape)
        pipeline = self._worker_pipeline
        with torch.no_grad(), _get_thread_pools().limit(limits=1):  # as in nnU-Net's loader
            image, labels = pipeline.apply(pipeline.pack_samples([pipeline.sample_parameters(box, shape)]), _CPU)
            labels = [level[0] for level in labels] if isinstance(labels, list) else labels[0]
            sample = self._custom_transforms(image=image[0], segmentation=labels)
        return self._device_pipeline.sample_parameters(sample, tuple(sample["image"].shape))


class _Stack:
    """The first stage for samples that a worker has already transformed."""

    def collate_parameters(self, samples: Sequence[dict[str, Any]]) -> Arguments:
        is_list = isinstance(samples[0]["segmentation"], list)
        rows = [[s["image"].float(), *(s["segmentation"] if is_list else [s["segmentation"]])] for s in samples]
        return is_list, *(stack_lazily([tensor.numpy() for tensor in column]) for column in zip(*rows, strict=True))

    def apply(self, is_list: bool, image: Tensor, *labels: Tensor) -> tuple[Tensor, Any]:
        return image, list(labels) if is_list else labels[0]


class _Pipeline:
    """A first stage that produces the image and the labels, followed by ``operations``."""

    def __init__(self, source: Crop | _Stack, operations: Sequence[Operation]) -> None:
        self._source, self._operations = source, operations

    def sample_parameters(self, source_input: Any, image_shape: tuple[int, ...]) -> list[Any]:
        """Return one sample: its channel count, the input of the first stage, and each operation's parameters."""
        placeholder = torch.zeros(()).expand(image_shape)
        return [image_shape[0], source_input, *(step.sample_parameters(placeholder) for step in self._operations)]

    def pack_samples(self, samples: Sequence[list[Any]], shared_buffer: SharedBuffer | None = None) -> PackedArguments:
        channel_counts, source_inputs, *parameters = zip(*samples, strict=True)
        pairs = zip(self._operations, parameters, strict=True)
        arguments = [operation.collate_parameters(column, channel_counts[0]) for operation, column in pairs]
        return pack_arguments([self._source.collate_parameters(source_inputs), *arguments], shared_buffer)

    def apply(self, packed: PackedArguments, device: torch.device) -> tuple[Tensor, Any]:
        source_arguments, *argument_lists = packed.unpack_arguments(device)
        image, labels = self._source.apply(*source_arguments or ())
        for operation, arguments in zip(self._operations, argument_lists, strict=True):
            if arguments is not None:
                labels = operation.apply(image, labels, *arguments)
        return image, labels


def _split_spatial_transform(transforms: Sequence[Any]) -> tuple[SpatialTransform | None, Sequence[Any]]:
    """Return the leading spatial transform if ``Crop`` reproduces it, and the remaining transforms."""
    for prefix in ([SpatialTransform], [Convert3DTo2DTransform, SpatialTransform, Convert2DTo3DTransform]):
        if [type(transform) for transform in transforms[: len(prefix)]] == prefix:
            spatial = transforms[prefix.index(SpatialTransform)]
            if has_settings(spatial, _SPATIAL_SETTINGS):
                return spatial, transforms[len(prefix) :]
    return None, transforms


@functools.cache  # Finding the libraries takes longer than a small batch.
def _get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
