"""Converts streams of logits on the networks' grids to a mask on the scan's grid, slab by slab on their device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor

from nnunet_ext.datasets.case_preprocessing import resample_channels
from nnunet_ext.formats.plans import get_resampling_spacings
from nnunet_ext.imaging.resampling import Resampler, create_planned_resampler
from nnunet_ext.inference.model import Model
from nnunet_ext.inference.sliding_window.slab_stream import SlabStream, get_slab_elements
from nnunet_ext.utils.errors import UserError


def convert_logits_to_mask(
    members: Sequence[tuple[Model, SlabStream]],
    properties: Mapping[str, Any],
    probabilities: Sequence[np.ndarray] | None = None,
) -> np.ndarray:
    """Undo the resampling, cropping and transposing, and return the labels (z, y, x).

    ``members`` has each model with its logits (class, z, y, x). They share ``properties`` and the order of axes, and
    their probabilities are averaged. Those of each class (z, y, x) are written to ``probabilities``, if it is given.
    """
    model, device = members[0][0], members[0][1].device
    labels, forward = model.labels, model.plans.transpose_forward
    full_shape = [properties["shape_before_cropping"][axis] for axis in model.plans.transpose_backward]
    mask = np.zeros(full_shape, np.uint8 if max(labels.all_labels) < 256 else np.uint16)
    box = tuple(slice(*ends) for ends in properties["bbox_used_for_cropping"])
    cropped = mask.transpose(forward)[box]
    if probabilities is not None:
        probabilities = [channel.transpose(forward) for channel in probabilities]
        for outside in [] if labels.has_regions else _iter_outside_boxes(box):
            probabilities[0][outside] = 1

    streams, resamplers = zip(
        *(_plan_resampling(*member, cropped.shape, properties) for member in members), strict=True
    )
    voxel_count = get_slab_elements(device) // labels.num_segmentation_heads
    for rows in max((resampler.split_rows(voxel_count) for resampler in resamplers), key=len):
        sources = [stream[:, each.get_source_rows(rows)] for stream, each in zip(streams, resamplers, strict=True)]
        candidates = _find_candidate_classes(sources, labels)
        if not candidates and probabilities is None:
            continue
        if len(members) == 1 and probabilities is None:
            source = sources[0] if len(candidates) == len(sources[0]) else sources[0][candidates]
            cropped[rows] = assign_labels(resamplers[0].resample_slab(source, rows, torch), labels, 0, candidates)
            continue
        mean = torch.zeros((), device=device)
        for source, resampler in zip(sources, resamplers, strict=True):
            logits = resampler.resample_slab(source, rows, torch)
            mean = torch.add(
                mean, logits.sigmoid() if labels.has_regions else logits.softmax(0), alpha=1 / len(members)
            )
        cropped[rows] = assign_labels(mean, labels, 0.5)
        if probabilities is not None:
            for channel, slab in zip(probabilities, mean.cpu().numpy(), strict=True):
                channel[box][rows] = slab
    for stream in streams:
        stream.finish_stream()
    return mask


def assign_labels(
    scores: Tensor, labels: LabelManager, threshold: float, classes: Sequence[int] | None = None
) -> np.ndarray:
    """Return nnU-Net's labels for logits or probabilities (class, ...) of ``classes``, by default of all classes.

    The class with the highest score wins. Regions are painted in order where their score exceeds ``threshold``.
    """
    classes = classes or range(len(scores))
    dtype = torch.uint8 if max(labels.all_labels) < 256 else torch.int32
    if not labels.has_regions and scores.is_cuda:
        return torch.tensor(classes, dtype=dtype, device=scores.device)[scores.argmax(0)].cpu().numpy()
    # On a CPU, an argmax along the slowest axis takes several times as long as these elementwise passes.
    mask = torch.zeros(scores.shape[1:], dtype=dtype, device=scores.device)
    if labels.has_regions:
        for index, channel in zip(classes, scores, strict=True):
            mask.masked_fill_(channel > threshold, labels.regions_class_order[index])
    else:
        best = scores[0]
        for index, channel in zip(classes[1:], scores[1:], strict=True):
            mask.masked_fill_(channel > best, index)
            best = torch.maximum(best, channel)
    return mask.cpu().numpy()


def _plan_resampling(
    model: Model, logits: SlabStream, shape: Sequence[int], properties: Mapping[str, Any]
) -> tuple[SlabStream, Resampler]:
    """Return a stream, and the resampler that takes it to ``shape``."""
    configuration = model.configuration.configuration
    spacings = get_resampling_spacings(properties, model.plans.plans, configuration)[::-1]
    resampler = create_planned_resampler(configuration, "probabilities", logits.shape[1:], shape, *spacings)
    if resampler and resampler.order <= 1:
        return logits, resampler
    # Other resamplers need the complete volume.
    volume = np.concatenate([logits[:, z : z + 1].cpu().numpy() for z in range(logits.shape[1])], 1)
    logits.finish_stream()
    volume = resample_channels(volume, configuration, "probabilities", shape, *spacings)
    slabs = (plane.to(logits.device) for plane in torch.from_numpy(volume).split(1, 1))
    return SlabStream(slabs, volume.shape, logits.device), Resampler(shape, shape, 0)


def _find_candidate_classes(sources: Sequence[Tensor], labels: LabelManager) -> list[int]:
    """Return the classes that can win in a slab, with the background, or none if only the background can.

    Linear interpolation is a weighted mean, so a class that never exceeds the background before it cannot after it.
    """
    margins = [(source if labels.has_regions else source - source[0]).amax((1, 2, 3)) for source in sources]
    maxima = torch.stack(margins).amax(0).tolist()
    if not all(map(math.isfinite, maxima)):
        raise UserError(
            "The network's output is NaN or infinite. Check the scan's values, and that the training did not diverge."
        )
    classes = [index for index, margin in enumerate(maxima) if margin > 0]
    return classes if labels.has_regions or not classes else [0, *classes]


def _iter_outside_boxes(box: tuple[slice, ...]) -> Iterator[tuple[slice, ...]]:
    """Yield disjoint boxes that cover the complement of ``box``."""
    for axis, side in enumerate(box):
        yield (*box[:axis], slice(side.start))
        yield (*box[:axis], slice(side.stop, None))
