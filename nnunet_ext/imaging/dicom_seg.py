"""Writing of a mask as a DICOM SEG that viewers associate with its source series."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.valuerep import DA, TM, format_number_as_ds

from nnunet_ext import __version__
from nnunet_ext.imaging.dicom.coded_concepts import find_segment_codes
from nnunet_ext.imaging.dicom.files import get_frame_value, read_dataset, translate_parse_errors
from nnunet_ext.imaging.dicom.series import Series
from nnunet_ext.imaging.geometry import Grid, reorient_array
from nnunet_ext.imaging.palette import get_display_value, get_label_color
from nnunet_ext.imaging.slice_stack import SliceStack
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import atomic_write
from nnunet_ext.utils.global_state import suppress_dicom_warnings

_PRODUCT = "nnunet-ext"
_SERIES_NUMBER = 900
# highdicom requires these attributes, even if empty. Anonymizers often remove them.
_REQUIRED_KEYWORDS = "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime"


class NoSegError(UserError):
    """No valid SEG can refer to a series, because of its headers. The message contains no path."""


@suppress_dicom_warnings()
def write_seg(
    mask: sitk.Image, series: Series, labels: Mapping[str, int | Sequence[int]], path: Path, algorithm: str = _PRODUCT
) -> None:
    """Write a mask as a DICOM SEG whose frames are aligned with the slices of ``series``.

    The file contains the patient and study attributes of the series, as the standard requires.

    Args:
        mask: A label map on the grid of ``read_series(series)``, in any axis order.
        series: The source series, from ``only_series``.
        labels: Values by name, as in ``dataset.json``; a list of values is a region. Each becomes a binary segment,
            numbered from 1 in this order. The background and the ignore label are omitted.
        path: The output file, which is written atomically.
        algorithm: The algorithm name of each segment, such as the name of the model.

    Raises:
        NoSegError: The series lacks a UID, or its headers violate the standard.
        UserError: ``mask`` is on another grid, or the slices of ``series`` form no volume.
    """
    stack = series.create_stack()
    array = reorient_array(sitk.GetArrayViewFromImage(mask), Grid.from_image(mask), stack.grid, "The mask")
    array = stack.from_grid(array)
    segments = {name: np.ravel(values) for name, values in labels.items() if name != "ignore" and np.any(values)}
    header = _read_source_header(series)
    buffer = io.BytesIO()
    try:
        seg = hd.seg.Segmentation(
            _create_placeholders(series, stack, header),
            _create_segment_array(array, list(segments.values())),
            hd.seg.SegmentationTypeValues.BINARY,
            [
                _describe_segment(number, name, get_display_value(name, segments), algorithm)
                for number, name in enumerate(segments, 1)
            ],
            series_instance_uid=hd.UID(),
            series_number=_SERIES_NUMBER,
            sop_instance_uid=hd.UID(),
            instance_number=1,
            manufacturer=_PRODUCT,
            manufacturer_model_name=_PRODUCT,
            software_versions=__version__,
            device_serial_number="0",
            content_label="SEGMENTATION",
            series_description=f"{_PRODUCT} segmentation",
            omit_empty_frames=bool(array.any()),  # A file needs at least one frame.
            specific_character_set="ISO_IR 192",
        )
        _replace_placeholders(seg, series, is_multi_frame="PerFrameFunctionalGroupsSequence" in header)
        if not stack.is_evenly_spaced:
            del seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices
        seg.save_as(buffer)
    except (ValueError, TypeError, AttributeError, KeyError, IndexError) as error:
        raise NoSegError("No DICOM SEG was written, since the series' headers violate the standard.") from error
    with atomic_write(path) as staging_path:
        staging_path.write_bytes(buffer.getbuffer())


def _read_source_header(series: Series) -> Dataset:
    """Return the header of the first file, with the attributes that a SEG copies present and valid."""
    uids = {"StudyInstanceUID": series.study, "SeriesInstanceUID": series.uid}
    uids["SOPInstanceUID"] = min(dicom_slice.uid for dicom_slice in series.slices)
    if missing := [keyword for keyword, value in uids.items() if not value]:
        raise NoSegError(f"No DICOM SEG was written, since the series lacks {', '.join(missing)}.")
    with translate_parse_errors(entry := series.slices[0].entry):
        header = read_dataset(entry, with_pixels=False)
        for keyword in _REQUIRED_KEYWORDS.split():
            header.setdefault(keyword, None)
        header.decode()  # Its text is copied to a file with another character set.
        if header.PatientSex not in ("M", "F", "O"):
            header.PatientSex = None
        for keyword, value_type in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
            try:
                value_type(header.get(keyword))
            except ValueError:
                setattr(header, keyword, None)
    return header


def _create_placeholders(series: Series, stack: SliceStack, header: Dataset) -> list[Dataset]:
    """Return a single-frame image for each slice, with the slice index in its UID. The first has all of ``header``.

    highdicom accepts only some layouts of source images: not several multi-frame files, part of one, per-frame pixel
    measures, or orientations that differ in their last digit.
    """
    frame, common = series.slices[0].frame, Dataset()
    common.SOPClassUID, common.StudyInstanceUID, common.SeriesInstanceUID = uid.CTImageStorage, series.study, series.uid
    common.FrameOfReferenceUID = series.frame_of_reference or uid.generate_uid(entropy_srcs=[series.uid])
    common.Columns, common.Rows = stack.size
    for group, keyword in (
        ("PlaneOrientationSequence", "ImageOrientationPatient"),
        ("PixelMeasuresSequence", "PixelSpacing"),
    ):
        setattr(common, keyword, get_frame_value(header, frame, group, keyword))
    common.SliceThickness = common.SpacingBetweenSlices = f"{stack.slice_spacing:.10g}"
    images = [Dataset() for _ in series.slices]
    images[0].update({element.tag: element for element in header if "Frame" not in element.keyword})
    for index, (image, origin) in enumerate(zip(images, stack.origins, strict=True)):
        image.update(common)
        image.add_new("SOPInstanceUID", "UI", f"1.{index}")
        image.add_new("ImagePositionPatient", "DS", [format_number_as_ds(float(value)) for value in origin])
    return images


def _replace_placeholders(seg: Dataset, series: Series, is_multi_frame: bool) -> None:
    """Replace the references to the placeholders in ``seg`` by references to the real files and frames."""

    def resolve_reference(placeholder: Dataset) -> Dataset:
        source, reference = series.slices[int(placeholder.ReferencedSOPInstanceUID.removeprefix("1."))], Dataset()
        reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = source.sop_class, source.uid
        if "PurposeOfReferenceCodeSequence" in placeholder:  # the reference of one frame
            reference = Dataset({**placeholder, **reference})
            if is_multi_frame:
                reference.ReferencedFrameNumber = source.frame + 1
        return reference

    for groups in seg.PerFrameFunctionalGroupsSequence:
        derivation = groups.DerivationImageSequence[0] = Dataset({**groups.DerivationImageSequence[0]})
        derivation.add_new("SourceImageSequence", "SQ", [resolve_reference(derivation.SourceImageSequence[0])])
    files = {item.ReferencedSOPInstanceUID: item for item in map(resolve_reference, seg.SourceImageSequence)}
    seg.SourceImageSequence = seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = list(files.values())


def _create_segment_array(array: np.ndarray, segments: list[np.ndarray]) -> np.ndarray:
    """Return a map of segment numbers or, if segments overlap, the much larger stack of one mask per segment."""
    table = np.zeros((max(int(array.max()), *map(max, segments)) + 1, len(segments)), np.uint8)
    for index, values in enumerate(segments):
        table[values, index] = 1
    if table.sum(axis=1).max() == 1:
        table = (table @ np.arange(1, len(segments) + 1)).astype(np.min_scalar_type(len(segments)))
    return table[array]


def _describe_segment(number: int, name: str, value: int, algorithm: str) -> hd.seg.SegmentDescription:
    category, property_type, region, laterality = find_segment_codes(name)
    description = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=_to_long_string(name),
        segmented_property_category=category,
        segmented_property_type=property_type,
        anatomic_regions=[region] if region else None,
        algorithm_type=hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            _to_long_string(algorithm), codes.DCM.ArtificialIntelligence, f"{_PRODUCT} {__version__}"
        ),
        display_color=hd.color.CIELabColor.from_rgb(*get_label_color(value)),
    )
    if laterality:
        modifiers = [hd.sr.CodedConcept.from_code(laterality)]
        if region:
            description.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = modifiers
        else:
            description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = modifiers
    return description


def _to_long_string(text: str) -> str:
    """Convert ``text`` to DICOM's value representation LO, which allows 64 bytes and no backslash."""
    return text.replace("\\", "/").encode(errors="replace")[:64].decode(errors="ignore")
