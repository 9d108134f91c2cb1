"""The foreground voxels on which training patches are centered."""

from math import ceil
from typing import Any

import numpy as np

from nnunet_ext.datasets.case_preprocessing import OUTSIDE_LABEL
from nnunet_ext.formats.labels import Label, Labels, get_label_values
from nnunet_ext.upstream.preprocessed_cases import SAMPLING_PARAMETERS


def get_sampled_classes(labels: Labels) -> list[Label]:
    """Return the labels or regions. With an ignore label, all annotated voxels follow as one more region."""
    classes: list[Label] = [*labels.entries.values()] if labels.has_regions else [*labels.values[1:]]
    return classes if labels.ignore is None else [*classes, (OUTSIDE_LABEL, *labels.values)]


def sample_class_locations(seg: np.ndarray, labels: Labels) -> dict[Label, Any]:
    """Return the same random (channel, z, y, x) rows of ``seg`` as nnU-Net for each sampled class, or ``[]``."""
    classes, flat = get_sampled_classes(labels), seg.ravel()
    values = {value for label in classes for value in get_label_values(label)}
    voxels = np.arange(flat.size) if 0 in values else np.flatnonzero(flat > 0)
    voxels = voxels[np.argsort(flat[voxels], kind="stable")]
    ordered = flat[voxels]
    ends = {value: int(np.searchsorted(ordered, value, "right")) for value in range(OUTSIDE_LABEL - 1, max(values) + 1)}

    seed, min_count, min_fraction = SAMPLING_PARAMETERS.values()
    random = np.random.RandomState(seed)
    locations: dict[Label, Any] = {}
    for label in classes:
        candidates = np.concatenate([voxels[ends[value - 1] : ends[value]] for value in get_label_values(label)])
        count = max(min(min_count, len(candidates)), ceil(len(candidates) * min_fraction))
        selected = candidates[random.choice(len(candidates), count, replace=False)]
        locations[label] = np.stack(np.unravel_index(selected, seg.shape), axis=1) if count else []
    return locations
