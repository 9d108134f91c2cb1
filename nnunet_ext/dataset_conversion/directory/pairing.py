"""Matching of masks to scans in a user's cohort. An ambiguous or missing match is reported, and never guessed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnunet_ext.dataset_conversion.directory.cohort import Cohort, CohortCase, MaskFile
from nnunet_ext.dataset_conversion.directory.file_discovery import SourceFile, find_source_files
from nnunet_ext.dataset_conversion.directory.holdout_split import mark_test_cases
from nnunet_ext.dataset_conversion.directory.labels import LabelMap
from nnunet_ext.dataset_conversion.directory.path_parser import ParsedPath, join_tokens
from nnunet_ext.dataset_conversion.directory.validation import find_problems
from nnunet_ext.imaging.dicom.discovery import Annotation
from nnunet_ext.imaging.dicom.series import Series
from nnunet_ext.imaging.dicom.structures import read_referenced_uids, read_structure_names
from nnunet_ext.imaging.slicer_segmentation import list_slicer_segments
from nnunet_ext.utils.errors import UserError, format_truncated_list

_MaskMatches = tuple[MaskFile, list[CohortCase], str]  # a mask, its candidate cases, and the reason if there are none


def match_scans_to_masks(
    sources: Sequence[Path],
    labels: LabelMap,
    masks: Sequence[Path] = (),
    channels: Sequence[str] = (),
    *,
    series: Sequence[str] = (),
    keep_test_set: bool = True,
    allow_empty: bool = False,
) -> Cohort:
    """Match by DICOM references, and otherwise by path. Only headers are read."""
    files, annotations = find_source_files(sources, masks, channels)
    if not files:
        raise UserError(f"Found no NIfTI, NRRD, MHA, 3D TIFF or DICOM scan in {', '.join(map(str, sources))}.")
    cohort = Cohort()
    scans, mask_files = _partition_files(files, labels)
    selected = {scan for scan in scans if not series or any(_is_selected(scan, text) for text in series)}
    if series and not any(scan.series for scan in selected):
        raise UserError(f"No DICOM series matches {format_truncated_list(series)} (--series). A dry run lists them.")
    cases = _group_channels([scan for scan in scans if scan in selected], max(len(channels), 1))
    # Unselected series take part in the matching, so that their masks are omitted with them.
    unselected = [CohortCase([scan]) for scan in scans if scan not in selected]
    for mask, matches, reason in (
        *_match_image_masks(mask_files, [*cases, *unselected], labels),
        *_match_dicom_masks(annotations, [*cases, *unselected], cohort),
    ):
        _attach_mask(mask, [case for case in matches if case.scans[0] in selected] or matches[:1], reason, cohort)
    cohort.unselected = [case.scans[0] for case in unselected if case.masks]
    if keep_test_set:
        mark_test_cases(cases)
    has_test_masks = any(case.is_test and case.masks for case in cases)
    for case in cases:
        if not case.masks and (has_test_masks or not case.is_test):
            cohort.unpaired += [f"The scan {scan} has no mask." for scan in case.scans]
        elif case.masks and labels.foreground and not allow_empty and not _may_have_foreground(case, labels):
            cohort.unpaired.append(
                f"The scan {case.scans[0]} has none of the requested structures; it has: "
                f"{format_truncated_list(map(repr, case.structures), 100) or 'none'}. Add the correct names (--labels) "
                "or, if it is a negative case, keep it with an empty mask (--allow-empty)."
            )
        else:
            cohort.cases.append(case)
    cohort.problems += find_problems(cohort.cases, channels, labels)
    return cohort


def _is_selected(scan: SourceFile, text: str) -> bool:
    return not scan.series or scan.series.matches_filter(text) or text == CohortCase([scan]).name


def _may_have_foreground(case: CohortCase, labels: LabelMap) -> bool:
    has_structure = any(labels.find_label(name) in labels.foreground for name in case.structures)
    return has_structure or any(mask.is_label_map for mask in case.masks)


class _CaseIndex:
    """Looks up cases by the key of their own path or, if none has it, by the key of a parent directory."""

    def __init__(self, cases: Sequence[CohortCase]) -> None:
        self._by_path: dict[str, list[CohortCase]] = defaultdict(list)
        self._by_parent: dict[str, list[CohortCase]] = defaultdict(list)
        for case in cases:
            self._by_path[case.scans[0].parsed_path.key].append(case)
            for key in case.scans[0].parsed_path.parent_keys:
                self._by_parent[key].append(case)

    def _get_cases(self, tokens: Sequence[str]) -> list[CohortCase]:
        return self._by_path.get(join_tokens(tokens)) or self._by_parent.get(join_tokens(tokens), [])

    def match_mask(self, path: ParsedPath, labels: LabelMap) -> tuple[list[CohortCase], str | None]:
        """Return the cases that a prefix of a mask's path names, and the structure that the remainder names."""
        tokens = path.tokens
        if matches := self._get_cases(tokens):
            return matches, None
        file_start = len(tokens) - len(path.parts[-1]) if path.parts else 0
        for split in range(len(tokens) - 1, file_start - 1, -1):
            structure = " ".join(tokens[split:])
            is_requested = labels.includes_source(structure) and not structure.isdecimal()
            follows_case = split == file_start > 0 or (split > 0 and join_tokens(tokens[:split]) in self._by_path)
            is_structure = is_requested or (follows_case and structure[0].isalpha())
            if is_structure and (matches := self._get_cases(tokens[:split])):
                return matches, structure
        return [], None


def _partition_files(files: list[SourceFile], labels: LabelMap) -> tuple[list[SourceFile], list[SourceFile]]:
    """Return scans and masks. ``p1/liver.nii.gz`` is a mask if ``labels`` maps liver and p1 has another scan."""

    def ends_with_structure(path: ParsedPath) -> bool:
        suffixes = (" ".join(path.parts[-1][split:]) for split in range(len(path.parts[-1]) if path.parts else 0))
        return any(not suffix.isdecimal() and labels.find_label(suffix) in labels.values for suffix in suffixes)

    masks = {file for file in files if file.parsed_path.is_mask}
    mask_keys = {file.parsed_path.key for file in masks}
    unmarked = (file for file in files if file.entry and file.parsed_path.is_mask is None)
    candidates = {f for f in unmarked if f.parsed_path.key not in mask_keys and ends_with_structure(f.parsed_path)}
    index = _CaseIndex([CohortCase([file]) for file in files if file not in masks and file not in candidates])
    masks |= {file for file in candidates if index.match_mask(file.parsed_path, labels)[0]}
    return [file for file in files if file not in masks], [file for file in files if file in masks]


def _group_channels(scans: list[SourceFile], channel_count: int) -> list[CohortCase]:
    groups: dict[object, list[SourceFile]] = defaultdict(list)
    for scan in scans:
        is_channel = scan.entry or (channel_count > 1 and scan.parsed_path.channel is not None)
        groups[(scan.parsed_path.key, scan.parsed_path.is_test) if is_channel else scan].append(scan)
    return [CohortCase(sorted(group, key=lambda scan: scan.parsed_path.channel or 0)) for group in groups.values()]


def _match_image_masks(files: list[SourceFile], cases: list[CohortCase], labels: LabelMap) -> Iterator[_MaskMatches]:
    index = _CaseIndex(cases)
    for file in files:
        matches, structure = index.match_mask(file.parsed_path, labels)
        matches = [case for case in matches if case.scans[0].parsed_path.is_test == file.parsed_path.is_test] or matches
        yield _create_mask_file(file, structure, labels), matches, "none has a matching name"


def _create_mask_file(file: SourceFile, structure: str | None, labels: LabelMap) -> MaskFile:
    """Take the structure names from a Slicer header, or else ``structure`` from the path. Without any, a label map."""
    segments = tuple(list_slicer_segments(file.entry)) if file.entry else ()
    names = tuple(dict.fromkeys(segment.name for segment in segments))
    if any(map(labels.includes_source, names)) or any(segment.layer for segment in segments):
        return MaskFile(file, names, segments)
    if labels.has_only_values:
        return MaskFile(file, (), segments)
    is_unnamed = all(segment.is_unnamed for segment in segments)
    if structure and (labels.includes_source(structure) or is_unnamed):
        return MaskFile(file, (structure,))
    return MaskFile(file, () if is_unnamed else names, segments)


def _match_dicom_masks(
    annotations: list[Annotation], cases: list[CohortCase], cohort: Cohort
) -> Iterator[_MaskMatches]:
    index: dict[str | Path, list[tuple[CohortCase, Series]]] = defaultdict(list)  # by UID and by directory
    for case in cases:
        for series in (scan.series for scan in case.scans if scan.series):
            keys: list[str | Path] = [series.uid, series.frame_of_reference, series.source, *series.source.parents]
            for key in keys:
                index[key].append((case, series))
    for annotation in annotations:
        entry, uids = annotation.entry, annotation.series_uids or annotation.frames_of_reference
        matches = [match for uid in sorted(uids) for match in index[uid]]
        if not matches:  # If an anonymizer has removed the UIDs, only the directories relate the files.
            neighbors = index[entry.path.parent] or index[entry.path.parent.parent]
            matches = [(case, series) for case, series in neighbors if not (uids and series.uid)]
        try:
            names = tuple(read_structure_names(entry))
            instance_uids = read_referenced_uids(entry) if len(matches) > 1 else set()
        except UserError as error:
            cohort.problems.append(str(error))
            continue
        referenced = [case for case, series in matches if instance_uids & {item.uid for item in series.slices}]
        if names or matches:
            candidates = list(dict.fromkeys(referenced or [case for case, _ in matches]))
            yield MaskFile(entry, names), candidates, "the DICOM series that it refers to was not found"


def _attach_mask(mask: MaskFile, matches: list[CohortCase], reason: str, cohort: Cohort) -> None:
    if len(matches) == 1:
        matches[0].masks.append(mask)
    elif matches:
        scans = format_truncated_list(case.scans[0] for case in matches)
        cohort.problems.append(
            f"The mask {mask.source} matches several scans: {scans}. Name it after one, or select one (--series)."
        )
    else:
        cohort.unpaired.append(f"The mask {mask.source} has no scan: {reason}.")
