"""Statistics of each training case, which a fold's record summarizes for prediction."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import SimpleITK as sitk

from nnunet_ext.formats.fold_record import FoldFacts, SizeRanges
from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.hounsfield import ScanIntensities, compute_scan_intensities, summarize_intensities
from nnunet_ext.imaging.lesions import MaskStatistics, compute_mask_statistics, pool_mask_statistics


class CaseFacts(msgspec.Struct, frozen=True, omit_defaults=True):
    """The statistics of one case.

    Attributes:
        orientation: The orientation in which a network sees the case, if it is 3D.
        volume_ml: The volume of each label that the mask contains.
        area_mm2: The same for a 2D image.
        ignored_size: The size of the ignore label, in the same unit. Any label may extend into it.
        mask_statistics: The statistics that distinguish an organ from a lesion.
        intensities: The statistics of each channel of the whole scan, before normalization.
    """

    orientation: str | None = None
    volume_ml: dict[str, float] = {}
    area_mm2: dict[str, float] = {}
    ignored_size: float = 0.0
    mask_statistics: MaskStatistics = {}
    intensities: list[ScanIntensities] = []


def compute_case_facts(
    image: np.ndarray | None, mask: np.ndarray, properties: Mapping[str, Any], labels: Labels, scale: float = 1
) -> CaseFacts:
    """Measure a raw ``image`` (channel, z, y, x) and a ``mask`` (1, z, y, x) of ``scale`` raw voxels per voxel."""
    counts = np.zeros(max(labels.values) + 2, np.int64)  # The ignore label is the last.
    for plane in mask[0]:
        counts += np.bincount(plane[plane > 0].astype(np.intp), minlength=len(counts))[: len(counts)]
    slice_spacing, *pixel_spacing = map(float, properties["spacing"])
    is_2d = slice_spacing >= 999 * min(1, max(pixel_spacing))  # nnU-Net's readers mark a 2D image so.
    voxel_size = scale * math.prod(pixel_spacing) * (1 if is_2d else slice_spacing / 1000)
    label_counts = {name: int(counts[list(values)].sum()) for name, values in labels.structures.items()}
    sizes = {name: float(f"{count * voxel_size:.5g}") for name, count in label_counts.items() if count}
    return CaseFacts(
        orientation=_get_orientation(properties),
        volume_ml={} if is_2d else sizes,
        area_mm2=sizes if is_2d else {},
        ignored_size=int(counts[-1]) * voxel_size,
        mask_statistics=compute_mask_statistics(mask[0], labels.structures, voxel_size, labels.ignore),
        intensities=[] if image is None else [compute_scan_intensities(channel.squeeze()) for channel in image],
    )


def summarize_case_facts(cases: Sequence[CaseFacts]) -> FoldFacts:
    """Return the statistics of a fold whose training cases are ``cases``."""

    def compute_size_ranges(unit: str) -> SizeRanges:
        ranges: SizeRanges = {}
        for case in cases:
            for name, size in getattr(case, unit).items():
                minimum, maximum = ranges.get(name, (size, size))
                ranges[name] = min(minimum, size), max(maximum, size + case.ignored_size)
        return ranges

    channels = zip(*(case.intensities for case in cases), strict=False)
    return FoldFacts(
        cases_measured=len(cases),
        orientations=dict(Counter(case.orientation for case in cases if case.orientation).most_common()),
        volume_ml=compute_size_ranges("volume_ml"),
        area_mm2=compute_size_ranges("area_mm2"),
        label_profiles=pool_mask_statistics(case.mask_statistics for case in cases),
        intensity_profiles=list(map(summarize_intensities, channels)),
    )


def _get_orientation(properties: Mapping[str, Any]) -> str | None:
    direction = properties.get("sitk_stuff", {}).get("direction", ())
    if affines := properties.get("nibabel_stuff"):
        steps = np.diag([-1, -1, 1]) @ affines.get("reoriented_affine", affines["original_affine"])[:3, :3]
        direction = (steps / np.linalg.norm(steps, axis=0)).ravel().tolist()
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(direction) if len(direction) == 9 else None
