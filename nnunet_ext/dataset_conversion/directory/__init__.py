"""Conversion of a user's cohort: scans as DICOM or image files, and masks as image files, DICOM SEG or RTSTRUCT."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nnunet_ext.dataset_conversion.directory.case_loader import CaseLoader
from nnunet_ext.dataset_conversion.directory.cohort import CohortCase
from nnunet_ext.dataset_conversion.directory.holdout_split import sample_test_cases, validate_disjoint_patients
from nnunet_ext.dataset_conversion.directory.labels import LabelMap
from nnunet_ext.dataset_conversion.directory.pairing import match_scans_to_masks
from nnunet_ext.dataset_conversion.directory.patient_tables import (
    group_by_pattern,
    group_by_source_records,
    group_by_table,
)
from nnunet_ext.dataset_conversion.writer import DatasetMetadata, SourceCase, resolve_output_directory, write_dataset
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import StrPath, expand_path, expand_paths, write_csv

logger = logging.getLogger(__name__)


def convert_folder(
    sources: StrPath | Sequence[StrPath],
    labels: Sequence[str] = (),
    *,
    number: int = 500,
    name: str = "Cohort",
    masks: StrPath | Sequence[StrPath] = (),
    channels: Sequence[str] = (),
    series: Sequence[str] = (),
    patient_pattern: str | None = None,
    groups: StrPath | None = None,
    test_share: float | None = None,
    skip_unpaired: bool = False,
    allow_empty: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
) -> Path | None:
    """Convert a cohort of scans and masks to ``Dataset<number>_<name>`` in ``nnUNet_raw``, with folds by patient.

    Args:
        sources: Directories or zip archives, which are searched recursively.
        labels: Each label with its mask values or structure names, such as ``["liver=1", "tumor=GTV*"]``. Where labels
            overlap, the later one wins. ``"background=..."`` discards values or structures, and ``"ignore=..."`` maps
            them to nnU-Net's ignore label.
        number: The ID of the new dataset, from 1 to 999.
        name: The name of the new dataset, of letters, digits, ``-`` and ``_``.
        masks: The paths of the masks. Default: the files with a word such as ``mask`` or ``seg`` in their path.
        channels: The channel names, such as ``["T1", "T2"]``. Default: one channel, named after its modality.
        series: Selects DICOM series by number, modality, case name or description.
        patient_pattern: A regular expression that matches the patient in each scan's path.
        groups: A CSV file with the columns ``case`` and ``patient``, instead of ``patient_pattern``. By default,
            patients come from a source's ``groups.csv``, the DICOM patient IDs or the paths.
        test_share: The fraction of patients to hold out as a test set. 0 trains on all cases. Default: hold out the
            scans whose path has a word such as ``test`` or ``imagesTs``.
        skip_unpaired: Omit scans without a mask and masks without a scan.
        allow_empty: Keep cases that have none of the structures in ``labels``.
        dry_run: Print and validate the pairing, and write nothing.
        threads: The number of cases converted concurrently. Default: one per CPU core, up to 4.

    Returns:
        The directory of the new dataset, or None with ``dry_run``.

    Raises:
        UserError: An argument or file is invalid, ``number`` is in use, or the pairing, the labels or the patients are
            ambiguous. The message lists all problems, and nothing is written.
    """
    sources, masks, label_map = expand_paths(sources), expand_paths(masks), LabelMap.parse(labels)
    series, channels = ([value] if isinstance(value, str) else value for value in (series, channels))
    channels = [channel.strip() for channel in channels]  # nnU-Net selects the normalization by the exact name.
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII):
        raise UserError(f"name (--name) is {name!r}, expected only letters, digits, - and _.")
    if test_share is not None and not 0 <= test_share < 1:
        raise UserError(f"test_share (--test-share) is {test_share:g}, expected a fraction below 1, such as 0.2.")
    if groups and patient_pattern:
        raise UserError("Identify the patients by a table (--groups) or by a pattern (--patient), not by both.")
    if not dry_run:
        resolve_output_directory(number, name, [*sources, *masks])
    cohort = match_scans_to_masks(
        sources, label_map, masks, channels, series=series, keep_test_set=test_share != 0, allow_empty=allow_empty
    )
    try:
        if cohort.cases:
            _assign_patients(cohort.cases, sources, groups, patient_pattern)
            if test_share:
                sample_test_cases(cohort.cases, test_share)
            validate_disjoint_patients(cohort.cases)
    except UserError as error:
        cohort.problems.append(str(error))
    if dry_run:
        print(*cohort.describe(label_map), sep="\n", flush=True)
    cohort.validate(skip_unpaired)
    if dry_run:
        return None
    loader = CaseLoader.from_first_case(cohort.cases[0], label_map, channels)
    logger.info("%s; channels: %s", cohort.summary, ", ".join(loader.channels))

    def finalize_dataset(directory: Path) -> None:
        case_counts = Counter(loader.observed_values)
        if missing := [label for label, value in label_map.foreground.items() if not case_counts[value]]:
            raise UserError(
                f"No mask has a voxel of {', '.join(missing)} to train on. Check the labels. Nothing was written."
            )
        counts = (f"{label} {case_counts[value]}" for label, value in label_map.values.items())
        logger.info("Training cases with each label: %s", format_truncated_list(counts, 20))
        rows = (
            {"case": case.name, "patient": case.patient, "role": role, "source": str(file)}
            for case in cohort.cases
            for role, files in (("scan", case.scans), ("mask", [mask.source for mask in case.masks]))
            for file in files
        )
        write_csv(directory / "sources.csv", ("case", "patient", "role", "source"), rows)

    is_tiff = cohort.cases[0].scans[0].is_tiff
    metadata = DatasetMetadata(number, name, "folder", loader.channels, label_map.values, loader.dimension, is_tiff)
    cases = [SourceCase(case.name, partial(loader.load, case), is_test=case.is_test) for case in cohort.cases]
    return write_dataset(metadata, cases, [*sources, *masks], threads, finalize_dataset)


def _assign_patients(cases: list[CohortCase], sources: list[Path], groups: StrPath | None, pattern: str | None) -> None:
    if groups:
        patients = group_by_table(cases, expand_path(groups))
    else:
        patients = group_by_pattern(cases, pattern) if pattern else group_by_source_records(cases, sources)
    for case, patient in zip(cases, patients, strict=True):
        case.patient = f"patient_{patient + 1:03d}"
