"""Detection, from the headers, of errors that would make a cohort train on wrong masks. Each yields one message."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from nnunet_ext.dataset_conversion.directory.cohort import CohortCase
from nnunet_ext.dataset_conversion.directory.labels import BACKGROUND, LabelMap
from nnunet_ext.imaging.reading import count_channels
from nnunet_ext.utils.errors import UserError, format_truncated_list


def find_problems(cases: Sequence[CohortCase], channels: Sequence[str], labels: LabelMap) -> Iterator[str]:
    for case in cases:
        yield from _find_case_problems(case, channels, labels)
    for name, count in Counter(case.name for case in cases).items():
        if count > 1:
            yield f"{count} scans would be named {name}. Remove the copies."
    yield from _find_unmapped_structures(cases, labels)
    yield from _find_swapped_segments(cases, labels)


def _find_case_problems(case: CohortCase, channels: Sequence[str], labels: LabelMap) -> Iterator[str]:
    yield from (problem for file in case.images if file.series and (problem := file.series.problem))
    if not _has_all_channels(case, max(len(channels), 1)):
        yield (
            f"The case {case.name} should have one scan for each channel ({', '.join(channels) or 'one by default'}) "
            f"or one 4D file with all, but has {format_truncated_list(case.scans)}. Name every channel (--channels), "
            "and keep one file for each."
        )
    structure_counts = Counter(name.casefold() for name in case.structures if labels.includes_source(name))
    has_label_map = any(mask.is_label_map for mask in case.masks)
    if (has_label_map and len(case.masks) > 1) or max(structure_counts.values(), default=0) > 1:
        masks = format_truncated_list(mask.source for mask in case.masks)
        yield f"{case.scans[0]} has conflicting masks: {masks}. Keep one label map, or one copy of each structure."


def _has_all_channels(case: CohortCase, channel_count: int) -> bool:
    indices = [scan.parsed_path.channel or 0 for scan in case.scans]
    if indices == [0] and channel_count > 1 and (entry := case.scans[0].entry) and not case.scans[0].is_tiff:
        with suppress(UserError):
            return count_channels(entry) == channel_count
    return indices == list(range(channel_count))


def _find_unmapped_structures(cases: Sequence[CohortCase], labels: LabelMap) -> Iterator[str]:
    """Report a structure that never occurs with a label that its case lacks: it may be that label, misspelled."""
    if not labels.foreground:
        names = sorted({repr(name) for case in cases for name in case.structures})
        example = f"NAME=STRUCTURE. The structures are {format_truncated_list(names, 100)}" if names else "liver=1"
        yield f"No labels are specified. Pass them (--labels), as in {example}."
        return
    case_labels = {case: set(map(labels.find_label, case.structures)) for case in cases if case.structures}
    cooccurring_labels: dict[str, set[str | None]] = defaultdict(set)
    for case, available in case_labels.items():
        for name in case.structures:
            cooccurring_labels[name.casefold()] |= available
    for case, available in case_labels.items():
        missing = [label for label in labels.foreground if label not in available]
        unmapped = [name for name in case.structures if labels.find_label(name) is None]
        if candidates := [repr(name) for name in unmapped if set(missing) - cooccurring_labels[name.casefold()]]:
            yield (
                f"The scan {case.scans[0]} has no structure for {', '.join(missing)}, but has "
                f"{format_truncated_list(candidates, 100)}. Add each to its label (--labels), or to {BACKGROUND}=..."
            )


def _find_swapped_segments(cases: Sequence[CohortCase], labels: LabelMap) -> Iterator[str]:
    """Report a segment whose value maps to different labels. Slicer numbers segments in the order of their creation."""
    expected: dict[str, str | None] = {}
    for mask in (mask for case in cases for mask in case.masks if mask.is_label_map):
        for segment in (segment for segment in mask.segments if not segment.is_unnamed):
            label = labels.find_label(segment.value)
            if label != expected.setdefault(segment.name.casefold(), labels.find_label_by_name(segment.name) or label):
                yield (
                    f"In {mask.source}, the segment {segment.name!r} has the value {segment.value}, which maps to the "
                    "wrong label. Select the segments by name (--labels), as in liver=Liver 'tumor=GTV*'."
                )
