"""3D-IRCADb-01 (Soler et al. 2010). Each of its zip archives may be extracted or not."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from nnunet_ext.dataset_conversion.downloads import (
    build_file_index,
    list_files,
    make_not_found_error,
    report_missing,
    validate_ct_volume,
)
from nnunet_ext.dataset_conversion.liver import LIVER, TUMOR, LiverLabels, create_liver_case, create_liver_metadata
from nnunet_ext.dataset_conversion.writer import CaseData, SourceCase, write_dataset
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.dicom import only_series, read_series
from nnunet_ext.imaging.dicom.files import iter_stored_frames, read_dataset, translate_parse_errors
from nnunet_ext.imaging.geometry import create_image_like
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, expand_paths

PATIENTS = range(1, 21)
_PATIENTS_WITHOUT_TUMOR = (5, 7, 11, 14, 20)
_SCAN_DIRECTORY = "PATIENT_DICOM"
# Matched in full, since "tumor" and "leftsurretumor" are adrenal, and "liverkyst" is a cyst.
_STRUCTURE_PATTERN = re.compile(r"liver|livertumor(s|\d+)?")

_PatientFiles = Mapping[str, dict[str, FileEntry]]  # slices by directory name and file name


def convert_ircadb(
    sources: StrPath | Sequence[StrPath],
    number: int = 103,
    labels: LiverLabels = "liver-tumour",
    threads: int | None = None,
) -> Path:
    """Convert a 3D-IRCADb-01 download to ``Dataset<number>_IRCADb`` in ``nnUNet_raw``.

    Args:
        sources: The directories or zip archives of the download. The names ``3Dircadb1.N`` must be unchanged.
        number: The ID of the new dataset, from 1 to 999.
        labels: ``"liver-tumour"`` for two classes, ``"liver"`` for the liver including its tumors, ``"tumour"`` for the
            tumors alone, or ``"regions"`` for nested regions.
        threads: The number of cases converted concurrently. Default: one per CPU core, up to 4.

    Returns:
        The directory of the new dataset.

    Raises:
        UserError: ``number`` is in use, a patient's files are incomplete, or a file is invalid. Nothing is written in
            that case.
    """
    sources = expand_paths(sources)
    entries = list_files(sources)
    patients: dict[int, _PatientFiles] = {match[0]: defaultdict(dict) for match in map(_find_patient, entries) if match}
    for (patient, structure, name), entry in build_file_index(entries, _classify_file).items():
        patients[patient][structure][name] = entry
    if not patients:
        raise make_not_found_error(sources, entries, "directory or zip archive named 3Dircadb1.N")
    if errors := [error for patient in sorted(patients) if (error := _describe_missing(patient, patients[patient]))]:
        raise UserError("\n".join(errors))
    report_missing("patients", PATIENTS, patients)
    cases = [
        SourceCase(f"ircadb_{patient}", partial(_load_case, files, labels), same_as=f"ircadb_{patient}")
        for patient, files in sorted(patients.items())
    ]
    return write_dataset(create_liver_metadata(number, "IRCADb", "ircadb", labels), cases, sources, threads)


def _find_patient(entry: FileEntry) -> tuple[int, list[str]] | None:
    """Return the patient number, and the names of the directories from that patient's down to the file."""
    directories = [part.lower().removesuffix(".zip") for part in entry.path.parent.parts]
    for depth in reversed(range(len(directories))):
        if match := re.fullmatch(r"3dircadb1\.(\d+)", directories[depth]):
            return int(match[1]), directories[depth:]
    return None


def _classify_file(entry: FileEntry) -> tuple[int, str, str] | None:
    """Return the patient number, the structure or _SCAN_DIRECTORY, and the slice name. None for an unrelated file."""
    name, match = entry.name.lower().removesuffix(".dcm"), _find_patient(entry)
    if match and re.fullmatch(r"image_\d+", name):
        patient, directories = match
        if directories[-1] == _SCAN_DIRECTORY.lower():
            return patient, _SCAN_DIRECTORY, name
        if "masks_dicom" in directories and _STRUCTURE_PATTERN.fullmatch(directories[-1]):
            return patient, directories[-1], name
    return None


def _describe_missing(patient: int, files: _PatientFiles) -> str | None:
    required = {_SCAN_DIRECTORY: _SCAN_DIRECTORY, "liver": "MASKS_DICOM/liver"}
    missing = [path for name, path in required.items() if name not in files]
    if patient in PATIENTS and patient not in _PATIENTS_WITHOUT_TUMOR and not files.keys() - required:
        missing.append("MASKS_DICOM/livertumor")
    names = set().union(*files.values())
    missing += [f"{name}/{min(names - slices.keys())}" for name, slices in files.items() if names - slices.keys()]
    return f"3Dircadb1.{patient} lacks {', '.join(missing)}. Download or extract it again." if missing else None


def _load_case(files: _PatientFiles, labels: LiverLabels) -> CaseData:
    series = only_series(files[_SCAN_DIRECTORY].values())
    scan = validate_ct_volume(read_series(series), series.source)
    names = {entry: name for name, entry in files[_SCAN_DIRECTORY].items()}
    if unused := names.keys() - series.entries:
        raise UserError(f"{min(unused)} is not a slice of the scan in its directory. Download or extract it again.")
    mask = np.zeros(scan.GetSize()[::-1], np.uint8)
    for structure in sorted(files.keys() - {_SCAN_DIRECTORY}):  # The liver sorts first, so tumors overwrite it.
        for plane, dicom_slice in zip(mask, series.slices, strict=True):
            entry = files[structure][names[dicom_slice.entry]]
            with translate_parse_errors(entry):
                (values,) = iter_stored_frames(read_dataset(entry), entry)
            if values.shape != plane.shape:
                raise UserError(f"{entry} has the shape {values.shape}, expected {plane.shape}. Download it again.")
            plane[values > 0] = LIVER if structure == "liver" else TUMOR
    return create_liver_case(scan, create_image_like(mask, scan), labels)
