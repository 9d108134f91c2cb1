"""LiTS (Bilic et al. 2023) in its official, Kaggle and Decathlon layouts."""

import logging
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_ext.dataset_conversion.downloads import (
    build_file_index,
    format_ranges,
    list_files,
    make_not_found_error,
    report_missing,
    validate_ct_volume,
)
from nnunet_ext.dataset_conversion.liver import TUMOR, LiverLabels, create_liver_case, create_liver_metadata
from nnunet_ext.dataset_conversion.writer import CaseData, SourceCase, write_dataset
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.geometry import align_to_reference, reorient_image
from nnunet_ext.imaging.reading import convert_to_mask, get_image_stem, read_entry
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, expand_paths

CASES = range(131)
# The cases that are 3D-IRCADb's patients 1-20: pixel and slice spacing in mm, and slice count, from its headers.
IRCADB = {
    28: (0.570000, 1.6, 129), 29: (0.782000, 1.6, 172), 30: (0.625000, 1.25, 200), 31: (0.742188, 2.0, 91),
    32: (0.782000, 1.6, 139), 33: (0.782000, 1.6, 135), 34: (0.782000, 1.6, 151), 35: (0.561000, 1.6, 124),
    36: (0.873047, 2.0, 111), 37: (0.736000, 1.6, 122), 38: (0.720000, 1.6, 132), 39: (0.679688, 1.0, 260),
    40: (0.671000, 1.6, 122), 41: (0.720000, 1.6, 113), 42: (0.782000, 1.6, 125), 43: (0.698000, 1.6, 155),
    44: (0.743000, 1.6, 119), 45: (0.742188, 2.5, 74), 46: (0.703125, 4.0, 124), 47: (0.808594, 2.0, 225),
}  # fmt: skip
# Cases of one patient, each mapped to that patient's first case. LiTS publishes no patient IDs: this grouping is
# model-labeled from the appearance of 27 of the scans, so there may be more.
SAME_PATIENT = {8: 7, 9: 7, 10: 7, 15: 14, 23: 22}
_CASES_WITH_WRONG_LABEL_HEADER = range(28, 53)
_DECATHLON_ROLES = {"imagestr": "volume", "labelstr": "segmentation", "imagests": "unlabeled"}

logger = logging.getLogger(__name__)


def convert_lits(
    sources: StrPath | Sequence[StrPath],
    number: int = 3,
    labels: LiverLabels = "liver-tumour",
    without_ircadb: bool = False,
    threads: int | None = None,
) -> Path:
    """Convert a LiTS download to ``Dataset<number>_Liver`` in ``nnUNet_raw``, and repair its known header errors.

    Args:
        sources: The directories, zip archives or files of the official, Kaggle or Decathlon copy.
        number: The ID of the new dataset, from 1 to 999.
        labels: ``"liver-tumour"`` for two classes, ``"liver"`` for the liver including its tumors, ``"tumour"`` for the
            tumors alone, or ``"regions"`` for nested regions.
        without_ircadb: Omit cases 28-47, which are the patients of 3D-IRCADb.
        threads: The number of cases converted concurrently. Default: one per CPU core, up to 4.

    Returns:
        The directory of the new dataset.

    Raises:
        UserError: ``number`` is in use, a volume or its segmentation is missing, or a file is invalid. Nothing is
            written in that case.
    """
    sources = expand_paths(sources)
    entries = list_files(sources)
    excluded = IRCADB.keys() if without_ircadb else ()
    files = build_file_index(entries, partial(_classify_file, excluded=excluded))
    volumes, masks = ({case for role, case in files if role == name} for name in ("volume", "segmentation"))
    if not volumes and not masks:
        condition = " outside cases 28-47" if without_ircadb else ""
        raise make_not_found_error(sources, entries, f"volume-N.nii or imagesTr/liver_N.nii.gz{condition}")
    if volumes != masks:
        missing = {"volume": masks - volumes, "segmentation": volumes - masks}
        listing = " and ".join(f"the {role} of case {format_ranges(cases)}" for role, cases in missing.items() if cases)
        raise UserError(
            f"The download in {', '.join(map(str, sources))} is incomplete: it lacks {listing}. Download those files. "
            "Kaggle's copy has two parts: pass both as sources."
        )
    report_missing("cases", [case for case in CASES if case not in excluded], volumes)

    cases = [
        SourceCase(
            f"liver_{case}",
            partial(_load_case, case, files["volume", case], files["segmentation", case], labels),
            same_as=f"ircadb_{case - 27}" if case in IRCADB else None,
        )
        for case in sorted(volumes)
    ]
    prefixes = {"test-volume": "liver_test", "unlabeled": "liver"}
    cases += [
        SourceCase(f"{prefixes[role]}_{case}", partial(_load_test_case, entry), is_test=True)
        for (role, case), entry in files.items()
        if role in prefixes
    ]
    logger.info("LiTS repeats patients. Cases 7-10, 14-15 and 22-23 each share a fold, but there may be more.")
    return write_dataset(create_liver_metadata(number, "Liver", "lits", labels), cases, sources, threads)


def _classify_file(entry: FileEntry, excluded: Collection[int]) -> tuple[str, int] | None:
    """Return a file's role and case number. None for an unrelated file, or for one of the ``excluded`` cases."""
    stem = (get_image_stem(entry.name) or "").lower()
    match = re.fullmatch(r"(volume|segmentation|test-volume)-(\d+)|liver_(\d+)(_0000)?", stem)
    if not match or not (role := match[1] or _DECATHLON_ROLES.get(entry.path.parent.name.lower())):
        return None
    case = int(match[2] or match[3])
    return None if case in excluded and role != "test-volume" else (role, case)


def _load_case(case: int, volume: FileEntry, segmentation: FileEntry, labels: LiverLabels) -> CaseData:
    scan, mask = validate_ct_volume(read_entry(volume), volume), convert_to_mask(read_entry(segmentation), segmentation)
    if (maximum := sitk.GetArrayViewFromImage(mask).max()) > TUMOR:
        raise UserError(f"{segmentation} contains the value {maximum}, expected 0, 1 or 2. Download it again.")
    try:
        mask = align_to_reference(mask, scan, segmentation)
    except UserError:
        if not (
            case in _CASES_WITH_WRONG_LABEL_HEADER and _has_unit_spacing(mask) and mask.GetSize() == scan.GetSize()
        ):
            raise
        mask.CopyInformation(scan)
        logger.info("liver_%d: copied the geometry of the volume to its segmentation", case)

    patient = f"liver_{SAME_PATIENT.get(case, case)}"
    if case in IRCADB and _has_unit_spacing(scan):
        *spacings, expected_count = IRCADB[case]
        if (slice_count := reorient_image(mask).GetDepth()) == expected_count:
            logger.info("liver_%d: repaired the spacing and the left-right direction in the header", case)
            scan, mask = (_repair_geometry(image, *spacings) for image in (scan, mask))
            return create_liver_case(scan, mask, labels, patient)
        logger.warning(
            "%s has %d slices, expected %d, so its 1 mm spacing is kept.", volume, slice_count, expected_count
        )
    return create_liver_case(_select_channel_source(volume, scan), mask, labels, patient)


def _load_test_case(volume: FileEntry) -> CaseData:
    return CaseData([_select_channel_source(volume, validate_ct_volume(read_entry(volume), volume))])


def _has_unit_spacing(image: sitk.Image) -> bool:
    return np.allclose(image.GetSpacing(), 1, atol=1e-4)


def _repair_geometry(image: sitk.Image, pixel_spacing: float, slice_spacing: float) -> sitk.Image:
    """Set 3D-IRCADb's spacing and origin. The axes that the header declares as RAS are really LAS."""
    image = reorient_image(image, "RAS")
    image.SetDirection((1, 0, 0, 0, -1, 0, 0, 0, 1))
    image.SetSpacing((pixel_spacing, pixel_spacing, slice_spacing))
    image.SetOrigin((0, (image.GetHeight() - 1) * pixel_spacing, 0))
    return image


def _select_channel_source(volume: FileEntry, scan: sitk.Image) -> sitk.Image | Path:
    """Return the path of a ``.nii.gz`` that nnU-Net reads as ``scan``, to avoid recompression, or else ``scan``."""
    if volume.members or not volume.name.endswith(".nii.gz"):
        return scan
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(volume.file))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        return scan
    getters = ("GetSpacing", "GetOrigin", "GetDirection")
    return volume.file if all(getattr(reader, name)() == getattr(scan, name)() for name in getters) else scan
