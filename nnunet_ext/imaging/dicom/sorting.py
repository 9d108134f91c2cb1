"""Splitting of one DICOM series into scans. It may contain several orientations, phases or echoes, and screenshots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset, uid

from nnunet_ext.imaging.dicom.files import get_frame_value, read_dataset, translate_parse_errors
from nnunet_ext.imaging.dicom.series import POSITION_TOLERANCE_MM, Slice, compute_normal, stack_slices

# Attributes that may distinguish the scans of a series, each with its functional group in an enhanced file.
_SPLITTING_KEYWORDS = {
    "EchoNumbers": "",
    "EchoTime": "",
    "EffectiveEchoTime": "MREchoSequence",
    "ImageType": "",
    "FrameType": "MRImageFrameTypeSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "TemporalPositionIdentifier": "",
    "TemporalPositionIndex": "FrameContentSequence",
    "NominalPercentageOfCardiacPhase": "CardiacSynchronizationSequence",
    "AcquisitionNumber": "",
    "StackID": "FrameContentSequence",
    "ConvolutionKernel": "",
}
_ORDER_KEYWORDS = ("InstanceNumber", "TriggerTime", "AcquisitionTime", "ContentTime")
_GROUP_KEYWORDS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")


@dataclass(frozen=True)
class _TaggedSlice:
    source: Slice
    depth: float
    tags: tuple[str, ...]  # the values of _SPLITTING_KEYWORDS
    order: tuple[float, ...]  # increases with the time of acquisition


def split_into_scans(slices: list[Slice]) -> Iterator[tuple[tuple[Slice, ...], int]]:
    """Yield the slices of each scan, sorted along their normal, with the number of duplicates that were omitted."""
    for stack in _group_by_direction([item for item in slices if not is_secondary_capture(item)] or slices):
        primary = [item for item in stack if not item.is_secondary]
        if len(primary) > 3 * (len(stack) - len(primary)) > 0 and not _is_one_scan(stack):
            stack = primary  # omits a few summaries and screenshots
        if _is_one_scan(stack) or is_coplanar(stack) or any(item.plane is None for item in stack):
            yield tuple(stack), 0
            continue
        for phase in _split_phases(_read_tags(stack)):
            unique = _remove_duplicates(phase)
            yield tuple(item.source for item in unique), len(phase) - len(unique)


def is_secondary_capture(dicom_slice: Slice) -> bool:
    return dicom_slice.sop_class.startswith(uid.SecondaryCaptureImageStorage)  # includes the multi-frame classes


def is_coplanar(slices: Sequence[Slice]) -> bool:
    """Return whether sorted slices are all in one plane, as in a single image or in bolus tracking."""
    first, last = slices[0].plane, slices[-1].plane
    if first is None or last is None:
        return len(slices) == 1
    return abs((last[2] - first[2]) @ compute_normal(first)) < POSITION_TOLERANCE_MM


def _group_by_direction(slices: list[Slice]) -> list[list[Slice]]:
    """Group slices by their normal, omit copies of a file, and sort each group along its normal."""
    groups: list[tuple[np.ndarray, dict[object, tuple[float, Slice]]]] = []
    unpositioned = []
    for item in slices:
        if (plane := item.plane) is None:
            unpositioned.append(item)
            continue
        normal = compute_normal(plane)
        group = next((group for group in groups if abs(group[0] @ normal) > 0.9), None)
        if group is None:
            groups.append(group := (normal, {}))
        identity = (item.uid or item.entry, item.frame, plane.tobytes())
        group[1].setdefault(identity, (plane[2] @ group[0], item))
    stacks = [[item for _, item in sorted(group.values(), key=lambda pair: pair[0])] for _, group in groups]
    return [stack + unpositioned for stack in stacks or [[]]]  # A slice without a position could belong to any.


def _is_one_scan(slices: list[Slice]) -> bool:
    """Return whether the positions alone show that ``slices`` are one scan."""
    if (stack := stack_slices(slices)) is None:
        return False
    return bool(
        stack.is_evenly_spaced or (np.diff(stack.depths).min() >= POSITION_TOLERANCE_MM and stack.missing_count)
    )


def _read_tags(slices: list[Slice]) -> list[_TaggedSlice]:
    """Read the headers a second time, so that a regular series does not need to parse these attributes."""
    planes = np.array([item.plane for item in slices])
    slices_by_file = defaultdict(list)
    for item, depth in zip(slices, planes[:, 2] @ compute_normal(planes[0]), strict=True):
        slices_by_file[item.entry].append((item, depth))
    tagged, keywords = [], [*_SPLITTING_KEYWORDS, *_ORDER_KEYWORDS, *_GROUP_KEYWORDS]
    for entry, items in slices_by_file.items():
        with translate_parse_errors(entry):
            dataset = read_dataset(entry, with_pixels=False, tags=keywords)
            order = [_parse_number(dataset, keyword) for keyword in _ORDER_KEYWORDS]
            for item, depth in items:
                tags = (get_frame_value(dataset, item.frame, group, key) for key, group in _SPLITTING_KEYWORDS.items())
                tagged.append(_TaggedSlice(item, depth, tuple(map(str, tags)), (*order, item.frame)))
    return sorted(tagged, key=lambda item: item.depth)


def _parse_number(dataset: Dataset, keyword: str) -> float:
    try:
        return float(str(dataset.get(keyword)).replace(":", ""))
    except ValueError:
        return 0.0


def _split_phases(slices: list[_TaggedSlice]) -> list[list[_TaggedSlice]]:
    """Split by the first partition that gives scans of one body region. The scans are in the order of acquisition."""
    if _is_one_scan([item.source for item in slices]):
        return [slices]
    for keys in _iter_partitions(slices):
        groups: dict[Any, list[_TaggedSlice]] = defaultdict(list)
        for key, item in zip(keys, slices, strict=True):
            groups[key].append(item)
        longest = max(groups.values(), key=lambda group: group[-1].depth - group[0].depth)
        if len(groups) > 1 and all(_is_overlapping_scan(group, longest) for group in groups.values()):
            ordered = sorted(groups.values(), key=lambda group: (min(item.order for item in group), group[0].tags))
            return [phase for group in ordered for phase in _split_phases(group)]
    return [slices]


def _iter_partitions(slices: list[_TaggedSlice]) -> Iterator[Sequence[Any]]:
    """Yield candidate partitions. Each has a key for every slice, which is equal for the slices of one scan."""
    yield from zip(*(item.tags for item in slices), strict=True)
    orders = [[item.order for item in group] for group in _group_by_position(slices)]
    if len(set(map(len, orders))) == 1 and all(len(set(group)) == len(group) for group in orders):
        yield [sorted(group).index(order) for group in orders for order in group]
    if len({item.order for item in slices}) == len(slices):  # A new pass begins where the table moves back.
        acquisition_order = sorted(range(len(slices)), key=lambda index: slices[index].order)
        moves = np.diff([slices[index].depth for index in acquisition_order])
        passes = np.cumsum([0, *(moves * np.sign(np.median(moves)) < POSITION_TOLERANCE_MM)])
        yield passes[np.argsort(acquisition_order)].tolist()


def _is_overlapping_scan(group: list[_TaggedSlice], longest: list[_TaggedSlice]) -> bool:
    """Return whether ``group`` has more than a few slices, and most of its depth range overlaps that of ``longest``."""
    overlap = min(group[-1].depth, longest[-1].depth) - max(group[0].depth, longest[0].depth)
    is_scan = len(group) > 2 or len(group) == len(longest)
    return is_scan and overlap > max(POSITION_TOLERANCE_MM, (group[-1].depth - group[0].depth) / 2)


def _group_by_position(slices: list[_TaggedSlice]) -> list[list[_TaggedSlice]]:
    groups: list[list[_TaggedSlice]] = []
    for item in slices:
        if not groups or item.depth - groups[-1][-1].depth >= POSITION_TOLERANCE_MM:
            groups.append([])
        groups[-1].append(item)
    return groups


def _remove_duplicates(slices: list[_TaggedSlice]) -> list[_TaggedSlice]:
    """Where two passes overlap by a few slices, keep the earlier ones. More duplicates remain, and are rejected."""
    groups = _group_by_position(slices)
    duplicate_count = len(slices) - len(groups)
    if duplicate_count > max(2, len(groups) / 4) or duplicate_count >= len(groups) / 2:
        return slices
    return [min(group, key=lambda item: item.order) for group in groups]
