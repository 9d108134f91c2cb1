"""LUNA16's CSV files of annotated findings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.csv_reader import read_csv
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import write_csv

NODULES_FILE, EXCLUDED_FILE = "annotations.csv", "annotations_excluded.csv"
COLUMNS = ("seriesuid", "coordX", "coordY", "coordZ", "diameter_mm")
MAX_DIAMETER_MM = 100
MAX_COORDINATE_MM = 10_000


class Finding(NamedTuple):
    """A center in world coordinates (LPS) and a diameter, in mm. An excluded finding may have -1 for an unknown one."""

    x: float
    y: float
    z: float
    diameter: float


def read_findings(file: Path, *, requires_diameter: bool = True) -> dict[str, list[Finding]]:
    """Return the findings of each case, which the column ``seriesuid`` names."""
    findings = defaultdict(list)
    for row in read_csv(file, COLUMNS):
        case, finding = normalize_case_name(row.cells["seriesuid"]), Finding(*map(row.parse_number, COLUMNS[1:]))
        if re.fullmatch(r"\d[.,]?\d*E\+\d+", case):  # A spreadsheet has converted it to a number.
            raise UserError(f"{row.location}: {case[:80]!r} is not a series UID. Correct or delete the line.")
        if finding.diameter > MAX_DIAMETER_MM or (requires_diameter and finding.diameter <= 0):
            raise UserError(f"{row.location}: diameter_mm is {finding.diameter:g}, expected 0 to {MAX_DIAMETER_MM}.")
        if max(map(abs, finding[:3])) > MAX_COORDINATE_MM:
            raise UserError(
                f"{row.location}: the coordinates {finding[:3]} exceed the limit of {MAX_COORDINATE_MM} mm. Has one "
                "lost its decimal point?"
            )
        findings[case].append(finding)
    return dict(findings)


def find_annotations_file(dataset: Path) -> Path | None:
    """Return the nodule table that the LUNA16 converter stores in the raw ``dataset``, if there is one."""
    file = dataset / NODULES_FILE
    return file if file.exists() and DatasetJson.read(dataset / "dataset.json").is_converted else None


def write_findings(path: Path, findings: Mapping[str, Iterable[Finding]], cases: Iterable[str]) -> None:
    rows = (dict(zip(COLUMNS, (case, *row), strict=True)) for case in cases for row in findings.get(case, ()))
    write_csv(path, COLUMNS, rows)
