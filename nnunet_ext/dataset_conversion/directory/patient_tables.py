"""Grouping of a user's cohort by patient, according to a table or a regular expression."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nnunet_ext.dataset_conversion.directory.cohort import CohortCase
from nnunet_ext.dataset_conversion.directory.path_parser import join_tokens, split_tokens
from nnunet_ext.dataset_conversion.directory.patient_grouping import describe_ambiguity, infer_patient_ids
from nnunet_ext.formats.case_list import read_case_list
from nnunet_ext.formats.csv_reader import read_csv
from nnunet_ext.imaging.reading import get_image_stem
from nnunet_ext.imaging.reading.raster import get_raster_stem
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.grouping import Grouping, group_by_keys

logger = logging.getLogger(__name__)


class _RowMatch(NamedTuple):
    key: str
    depths: range  # the components of the scan's relative path that the row names


def group_by_table(cases: Sequence[CohortCase], file: Path) -> Grouping:
    """Group by a CSV file, each row of which names a case, its scan, or a directory that contains the scan."""
    table: dict[str, str] = {}
    for row in read_csv(file, ("case", "patient")):
        patient = join_tokens(split_tokens(row.cells["patient"]))
        if table.setdefault(_to_key(row.cells["case"]), patient) != patient:
            raise UserError(f"{row.location} assigns {row.cells['case']} a second patient. Keep one row for it.")
    patients = _look_up_patients(cases, table, file)
    if missing := [case.scans[0].relative_path for case, key in zip(cases, patients, strict=True) if key is None]:
        raise UserError(
            f"{file} names no patient for {format_truncated_list(missing)}. Add a row for each, with that path as case."
        )
    return group_by_keys(patients)


def group_by_source_records(cases: Sequence[CohortCase], sources: Sequence[Path]) -> Grouping:
    """Group by the ``groups.csv`` or case list of the source directories. If a case is in none, also infer patients."""
    table: dict[str, str] = {}
    for index, source in enumerate(sources):
        try:
            recorded = read_case_list(source).patients if source.is_dir() else {}
        except UserError as error:  # The file may have another purpose.
            logger.warning("Not using the patients recorded in %s: %s", source, error)
            continue
        prefix = f"{source.absolute().name}/" if len(sources) > 1 else ""  # as in a scan's relative path
        table |= {_to_key(prefix + case): f"{index} {patient}" for case, patient in recorded.items()}
    patients = _look_up_patients(cases, table, "the source's groups.csv")
    if None in patients:
        return group_by_keys(patients, infer_patient_ids([case.scans[0] for case in cases]))
    logger.info("Using the patients recorded in the source's groups.csv or case list.")
    return group_by_keys(patients)


def group_by_pattern(cases: Sequence[CohortCase], pattern: str) -> Grouping:
    """Group by what ``pattern``, or its first capturing group, matches in the path of each case's scan."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--patient {pattern!r} is not a regular expression: {error}. Try 'sub-\\d+'.") from error
    paths = [case.scans[0].relative_path for case in cases]
    matches = [expression.search(path) for path in paths]
    if unmatched := [path for path, match in zip(paths, matches, strict=True) if not match]:
        raise UserError(f"--patient {pattern!r} matches nothing in {format_truncated_list(unmatched)}.")
    return group_by_keys([match[min(expression.groups, 1)] for match in matches if match])


def _look_up_patients(cases: Sequence[CohortCase], table: Mapping[str, str], name: object) -> list[str | None]:
    """Return the patient of each case in ``table``, or None.

    A row such as ``1`` may match a patient's directory and a visit's directory. Rows are then taken to name directories
    at one depth: the depth at which every row is used. If that does not determine the grouping, it is an error.
    """
    matches = [[match for match in _iter_row_keys(case) if match.key in table] for case in cases]
    if not any(_has_conflict(row_matches, table) for row_matches in matches):
        return [table[row_matches[0].key] if row_matches else None for row_matches in matches]
    candidates: dict[Grouping, list[str | None]] = {}
    complete: set[Grouping] = set()
    max_depth = max(case.scans[0].relative_path.count("/") for case in cases)
    for depth in range(max_depth + 1):
        keys = [next((match.key for match in row_matches if depth in match.depths), None) for row_matches in matches]
        patients = [None if key is None else table[key] for key in keys]
        if any(keys):
            candidates[grouping := group_by_keys(patients)] = patients
            complete |= {grouping} if table.keys() <= set(keys) else set()
    if len(complete) == 1 or len(candidates) == 1:
        return candidates[min(complete or candidates)]
    raise UserError(
        f"{describe_ambiguity(list(candidates), [case.scans[0] for case in cases])}\nThe rows of {name} match "
        "directories at several depths. Write the path of each scan as its case, or pass a pattern (--patient)."
    )


def _iter_row_keys(case: CohortCase) -> Iterator[_RowMatch]:
    """Yield the keys by which a row may name ``case``, from the most specific to the least."""
    scan = case.scans[0]
    components = scan.relative_path.split("/")
    all_depths = range(len(components))
    yield _RowMatch(_to_key(str(scan.series.source if scan.series else scan)), all_depths)
    yield _RowMatch(_to_key(scan.relative_path), all_depths)
    yield _RowMatch(_to_key(case.name), all_depths)
    for stop in range(len(components), 0, -1):
        yield from (_RowMatch(_to_key("/".join(components[start:stop])), range(start, stop)) for start in range(stop))


def _has_conflict(matches: Sequence[_RowMatch], table: Mapping[str, str]) -> bool:
    """Return whether a row with another patient matches a part of the path outside that of the most specific row."""
    return any(
        table[match.key] != table[matches[0].key] and not set(match.depths) & set(matches[0].depths)
        for match in matches
    )


def _to_key(text: str) -> str:
    name = text.lstrip(".")
    key = join_tokens(split_tokens(get_image_stem(name) or get_raster_stem(name) or text))
    return key.lstrip("0") or "0" if key.isdecimal() else key  # Spreadsheets remove the leading zeros of a number.
