"""Discovery of the scans and annotations in a tree of DICOM files, from their headers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset
from pydicom.tag import Tag

from nnunet_ext.imaging.archives import FileEntry, walk_files
from nnunet_ext.imaging.dicom.files import (
    get_frame_count,
    get_frame_plane,
    get_frame_value,
    get_nested_items,
    is_dicom,
    read_dataset,
    translate_parse_errors,
)
from nnunet_ext.imaging.dicom.series import Series, Slice
from nnunet_ext.imaging.dicom.sorting import is_coplanar, is_secondary_capture, split_into_scans
from nnunet_ext.imaging.input_validation import check_size, make_corrupt_file_error
from nnunet_ext.utils.errors import UserError

_KEYWORDS = """SOPClassUID SOPInstanceUID ImageType Modality SeriesDescription ReferencedSeriesSequence PatientName
PatientID SliceThickness StudyInstanceUID SeriesInstanceUID SeriesNumber ImagePositionPatient ImageOrientationPatient
FrameOfReferenceUID SamplesPerPixel NumberOfFrames Rows Columns PixelSpacing ReferencedFrameOfReferenceSequence
SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence"""
_TAGS = [Tag(keyword) for keyword in _KEYWORDS.split()]
# Values of ImageType that mark scouts, screenshots and a scanner's reports.
_AUXILIARY_TYPES = re.compile("LOCALIZER|SCOUT|SURVIEW|TOPOGRAM|SCREEN.?(SAVE|SHOT)|SUMMARY|DOSE.?INFO|CT_SOM. PROT")
_MAX_SUMMARY_PAGES = 5

_ReadErrors = dict[Path, dict[FileEntry, str]]  # error messages by directory and file


@dataclass(frozen=True)
class Annotation:
    """A DICOM SEG or RTSTRUCT file, with the series and frames of reference that it refers to."""

    entry: FileEntry
    series_uids: frozenset[str] = field(repr=False)
    frames_of_reference: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class Inventory:
    series: list[Series]
    annotations: list[Annotation]


def find_series(source: Path | Iterable[FileEntry]) -> list[Series]:
    """Return the scans in a directory tree, zip archive or list of files, but no scout, screenshot, report or mask.

    An unreadable scan is listed too, and has a ``problem``.
    """
    return find_dicom(source).series


def find_dicom(source: Path | Iterable[FileEntry]) -> Inventory:
    """Return the scans as ``find_series`` does, and the annotations."""
    headers: dict[tuple[str, ...], Series] = {}
    slices: dict[tuple[str, ...], list[Slice]] = defaultdict(list)
    errors: _ReadErrors = defaultdict(dict)
    annotations = []
    for entry in walk_files(source) if isinstance(source, Path) else source:
        try:
            if not is_dicom(entry):
                continue
            with translate_parse_errors(entry):
                dataset = read_dataset(entry, with_pixels=False, tags=_TAGS)
                if dataset.get("Modality") in ("SEG", "RTSTRUCT"):
                    annotations.append(_parse_annotation(entry, dataset))
                elif file_slices := _parse_slices(entry, dataset):
                    header = _parse_series_header(dataset)
                    key = (header.patient, header.study, header.uid or f"{entry.path.parent} {header.number}")
                    headers.setdefault(key, header)
                    slices[key] += file_slices
        except (UserError, OSError) as error:
            errors[entry.path.parent][entry] = str(error)

    series = _remove_auxiliary_images([_split_series(headers[key], slices[key], errors) for key in headers])
    series = _attach_read_errors(series, errors)
    return Inventory(sorted(series, key=lambda scan: (scan.source, scan.number or 0)), annotations)


def _parse_slices(entry: FileEntry, dataset: Dataset) -> list[Slice]:
    """Return the frames of a file that are part of a scan."""
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID
    if "Rows" not in dataset:
        has_no_series = "SeriesInstanceUID" not in dataset and "Directory" not in sop_class.name
        if "Image Storage" in sop_class.name or has_no_series:
            raise make_corrupt_file_error(entry)
        return []
    image_type = str(dataset.get("ImageType"))
    is_auxiliary = _AUXILIARY_TYPES.search(image_type) or dataset.get("Modality") in ("RTDOSE", "RTIMAGE")
    if is_auxiliary or dataset.get("SamplesPerPixel", 1) != 1:
        return []
    size, frame_count = (int(dataset.Columns), int(dataset.Rows)), get_frame_count(dataset)
    check_size((*size, frame_count), entry)
    has_positions = frame_count == len(dataset.get("PerFrameFunctionalGroupsSequence") or [None])
    slices, instance_uid = [], str(dataset.get("SOPInstanceUID") or "")
    for frame in range(frame_count if has_positions else 1):
        plane = get_frame_plane(dataset, frame) if has_positions else None
        thickness = abs(float(get_frame_value(dataset, frame, "PixelMeasuresSequence", "SliceThickness") or 0)) or 1.0
        slices.append(Slice(entry, frame, instance_uid, sop_class, "SECONDARY" in image_type, size, plane, thickness))
    if slices[0].plane is None and "PixelData" not in read_dataset(entry):
        raise make_corrupt_file_error(entry)
    return [] if is_secondary_capture(slices[0]) and slices[0].plane is None else slices


def _parse_series_header(dataset: Dataset) -> Series:
    modality, number = str(dataset.get("Modality")), dataset.get("SeriesNumber")
    return Series(
        slices=(),
        modality=modality if re.fullmatch("[A-Z]{2,3}", modality) else "DICOM",
        number=int(number) if isinstance(number, int) else None,
        uid=str(dataset.get("SeriesInstanceUID") or ""),
        description=str(dataset.get("SeriesDescription") or ""),
        patient=str(dataset.get("PatientID") or dataset.get("PatientName") or ""),
        study=str(dataset.get("StudyInstanceUID") or ""),
        frame_of_reference=str(dataset.get("FrameOfReferenceUID") or ""),
    )


def _parse_annotation(entry: FileEntry, dataset: Dataset) -> Annotation:
    frames = get_nested_items([dataset], "ReferencedFrameOfReferenceSequence")
    series = get_nested_items(frames, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
    series += get_nested_items([dataset], "ReferencedSeriesSequence")
    return Annotation(
        entry,
        frozenset(str(item.SeriesInstanceUID) for item in series if item.get("SeriesInstanceUID")),
        frozenset(str(item.FrameOfReferenceUID) for item in [dataset, *frames] if item.get("FrameOfReferenceUID")),
    )


def _split_series(header: Series, slices: list[Slice], errors: _ReadErrors) -> list[Series]:
    try:
        return [replace(header, slices=stack, duplicate_count=count) for stack, count in split_into_scans(slices)]
    except (UserError, OSError) as error:
        errors[slices[0].entry.path.parent][slices[0].entry] = str(error)
        return [replace(header, slices=tuple(slices))]


def _remove_auxiliary_images(groups: list[list[Series]]) -> list[Series]:
    """Omit single slices and summaries from studies that have a volume, and number the remaining scans of a series."""
    volumes = [scan for group in groups for scan in group if not is_coplanar(scan.slices)]
    volume_studies = {scan.study for scan in volumes}
    acquired_studies = {scan.study for scan in volumes if not is_secondary_capture(scan.slices[0])}

    def is_auxiliary(scan: Series) -> bool:
        is_capture = is_secondary_capture(scan.slices[0])
        if is_coplanar(scan.slices):
            return scan.study in volume_studies or (is_capture and bool(scan.problem or acquired_studies))
        # Some programs save complete scans as secondary captures.
        is_derived = is_capture and scan.study in acquired_studies
        return is_derived and (len(scan.slices) <= _MAX_SUMMARY_PAGES or bool(scan.problem))

    series = []
    for group in groups:
        scans = [scan for scan in group if not is_auxiliary(scan)]
        series += [replace(scan, part=part) for part, scan in enumerate(scans, 1)] if len(scans) > 1 else scans
    return series


def _attach_read_errors(series: list[Series], errors: _ReadErrors) -> list[Series]:
    """Attach an error to every series in the file's directory, since a missing first or last slice leaves no gap."""
    result, unattached = [], dict(errors)
    for scan in series:
        directories = sorted({entry.path.parent for entry in scan.entries} & errors.keys()) if errors else []
        result.append(replace(scan, read_errors=dict(pair for path in directories for pair in errors[path].items())))
        for directory in directories:
            unattached.pop(directory, None)
    return result + [Series((), "DICOM", None, "", "", "", "", "", messages) for messages in unattached.values()]
