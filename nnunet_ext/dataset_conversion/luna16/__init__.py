"""LUNA16 (Setio et al. 2017): chest CT scans with their nodules, and optionally a lung mask as a second channel."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nnunet_ext.dataset_conversion.downloads import (
    build_file_index,
    list_files,
    make_not_found_error,
    report_missing,
    validate_ct_volume,
)
from nnunet_ext.dataset_conversion.luna16.lidc_xml import ReadingSession, read_sessions
from nnunet_ext.dataset_conversion.luna16.nodules import create_nodule_mask
from nnunet_ext.dataset_conversion.writer import CaseData, DatasetMetadata, SourceCase, write_dataset
from nnunet_ext.formats.csv_reader import MAX_CSV_BYTES
from nnunet_ext.formats.luna16_annotations import EXCLUDED_FILE, NODULES_FILE, Finding, read_findings, write_findings
from nnunet_ext.imaging.archives import FileEntry, extract_temporarily
from nnunet_ext.imaging.geometry import Grid, create_image_like
from nnunet_ext.imaging.lungs import lung_mask
from nnunet_ext.imaging.reading import read_image
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import StrPath, expand_path, expand_paths

SCAN_COUNT, NODULE_COUNT = 888, 1186
SUBSETS = range(10)
_UID_PREFIX = "1.3.6.1.4.1.14519.5.2.1.6279.6001."
# LIDC-IDRI-0332 is the only patient with two scans, and they are in different official subsets.
SAME_PATIENT = (f"{_UID_PREFIX}159996104466052855396410079250", f"{_UID_PREFIX}316900421002460665752357657094")

logger = logging.getLogger(__name__)


def convert_luna16(
    sources: StrPath | Sequence[StrPath],
    number: int = 116,
    annotations: StrPath | None = None,
    lidc_xml: StrPath | None = None,
    lungs: bool = False,
    threads: int | None = None,
) -> Path:
    """Convert a LUNA16 download to ``Dataset<number>_LUNA16`` in ``nnUNet_raw``. Cases are named by series UID.

    Args:
        sources: The directories or zip archives that contain ``subset0`` to ``subset9``.
        number: The ID of the new dataset, from 1 to 999.
        annotations: The table of nodules. Default: ``annotations.csv`` in a source.
        lidc_xml: The directory or zip archive of LIDC-IDRI's XML files. With it, a nodule is the consensus of the
            radiologists' contours; without it, a sphere of the listed diameter.
        lungs: Add a lung mask as a second channel.
        threads: The number of cases converted concurrently. Default: one per CPU core, up to 4.

    Returns:
        The directory of the new dataset.

    Raises:
        UserError: ``number`` is in use, the annotations or contours are missing, or a file is invalid. Nothing is
            written in that case.
    """
    sources, xml_sources = expand_paths(sources), expand_paths(lidc_xml or [])
    entries = list_files(sources)
    files = build_file_index(entries, _classify_file)
    headers = {series: entry for (series, role), entry in sorted(files.items()) if role == "header"}
    data_files = {series: entry for (series, role), entry in files.items() if role == "data"}
    if not files:
        raise make_not_found_error(sources, entries, "scans such as subset0/<series UID>.mhd")
    unpaired = [f"{headers[series]} lacks its .raw file." for series in headers if series not in data_files]
    unpaired += [f"{data_files[series]} lacks its .mhd file." for series in data_files if series not in headers]
    if unpaired:
        raise UserError("\n".join([*unpaired, "The download is incomplete. Download or extract those subsets again."]))

    table = FileEntry(expand_path(annotations)) if annotations else _find_table(entries, NODULES_FILE)
    if table is None:
        raise UserError("No source contains annotations.csv, which lists the nodules. Pass its path (--annotations).")
    nodules = _read_table(table)
    annotated = headers.keys() & nodules.keys()
    if not annotated:
        raise UserError(f"{table} has no nodule in any of the {len(headers)} scans. Check the file, or add scans.")
    excluded_table = FileEntry(table.file).find_sibling(EXCLUDED_FILE) or _find_table(entries, EXCLUDED_FILE)
    excluded = _read_table(excluded_table, requires_diameter=False) if excluded_table else None
    sessions = read_sessions(list_files(xml_sources), annotated)
    if lidc_xml and (missing := annotated - sessions.keys()):
        raise UserError(
            f"{lidc_xml} has no contours for {len(missing)} of the scans with nodules, such as {min(missing)}. "
            "Pass LIDC-IDRI's complete XML download."
        )

    subsets = {series: _parse_subset(header) for series, header in headers.items()}
    _log_completeness(subsets, sum(len(nodules[series]) for series in annotated))
    if all(series in subsets for series in SAME_PATIENT):
        subsets.update(dict.fromkeys(SAME_PATIENT, min((subsets[series] for series in SAME_PATIENT), key=str)))
    cases = []
    for series, header in headers.items():
        load = partial(_load_case, header, data_files[series], nodules.get(series, []), sessions.get(series), lungs)
        cases.append(SourceCase(series, load, subsets[series]))

    def write_tables(directory: Path) -> None:
        write_findings(directory / NODULES_FILE, nodules, headers)
        if excluded is not None:
            write_findings(directory / EXCLUDED_FILE, excluded, headers)

    channels, plugin_fields = (["CT", "nonorm"], {"lung_mask_channel": 1}) if lungs else (["CT"], {})
    metadata = DatasetMetadata(number, "LUNA16", "luna16", channels, {"nodule": 1}, plugin_fields=plugin_fields)
    return write_dataset(metadata, cases, [*sources, *xml_sources], threads, write_tables)


def _classify_file(entry: FileEntry) -> tuple[str, str] | None:
    """Return the series UID and the role of a scan's file, or None for any other file."""
    role = {".mhd": "header", ".raw": "data", ".zraw": "data"}.get(entry.path.suffix.lower())
    is_lung_mask = entry.path.parent.name.lower().startswith("seg-lungs")  # These have the file names of the scans.
    return (entry.path.stem, role) if role and not is_lung_mask else None


def _find_table(entries: Sequence[FileEntry], name: str) -> FileEntry | None:
    """Return the file ``name`` with the shortest path, since the directory of the evaluation script has copies."""
    depths = {entry: len(entry.path.parts) for entry in entries if entry.name.lower() == name}
    min_depth = min(depths.values(), default=0)
    return build_file_index(depths, lambda entry: depths[entry] == min_depth or None).get(True)


def _read_table(table: FileEntry, *, requires_diameter: bool = True) -> dict[str, list[Finding]]:
    table.read_bytes(MAX_CSV_BYTES)  # rejects an oversized archive member before it is extracted
    with extract_temporarily(table) as path:
        findings = read_findings(path, requires_diameter=requires_diameter)
    if invalid := [series for series in findings if not re.fullmatch(r"\w[\w.-]*", series)]:
        raise UserError(f"{table}: {invalid[0][:80]!r} is not a series UID. Correct or delete its rows.")
    return findings


def _parse_subset(header: FileEntry) -> int | None:
    match = re.fullmatch(r"subset(\d)(\.zip)?", header.path.parent.name.lower())
    return int(match[1]) if match else None


def _log_completeness(subsets: dict[str, int | None], nodule_count: int) -> None:
    available = {subset for subset in subsets.values() if subset is not None}
    if None in subsets.values():
        logger.warning("Some scans are outside subset0 to subset9, so the folds are not the official ones.")
    else:
        report_missing("subsets", SUBSETS, available)
        if 1 < len(available) <= max(available):
            logger.warning("Folds 0-%d are subsets %s.", len(available) - 1, ", ".join(map(str, sorted(available))))
    logger.info("Found %d of %d scans, with %d of %d nodules.", len(subsets), SCAN_COUNT, nodule_count, NODULE_COUNT)


def _load_case(
    header: FileEntry, data_file: FileEntry, findings: list[Finding], sessions: list[ReadingSession] | None, lungs: bool
) -> CaseData:
    with extract_temporarily(header, data_file) as path:
        scan = validate_ct_volume(read_image(path), header)
    mask = create_image_like(create_nodule_mask(Grid.from_image(scan), findings, sessions, header), scan)
    patient = SAME_PATIENT[0] if header.path.stem in SAME_PATIENT else ""
    return CaseData([scan, lung_mask(scan, header)] if lungs else [scan], mask, patient)
