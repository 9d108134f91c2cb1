"""The tables and the HTML page that summarize an output directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from nnunet_ext.imaging.lesions import Structures
from nnunet_ext.inference.jobs.records import CaseRecord, Status
from nnunet_ext.inference.jobs.templates import render_template
from nnunet_ext.inference.measurement.label_context import MIN_VALIDATION_DICE
from nnunet_ext.inference.measurement.volumetry import LesionRow, VolumeRow
from nnunet_ext.utils.files import write_csv

SUMMARY_FILES = ("volumes.csv", "lesions.csv", "sources.csv", "index.html")
_STATUS_ORDER = get_args(Status)
_RELEASED_COLUMN_COUNT = 6  # of ``VolumeRow``. Later ones follow ``model``, so that no column changes its position.


def write_summaries(directory: Path, records: Sequence[CaseRecord], structures: Structures) -> None:
    """Write ``SUMMARY_FILES``. The tables keep the order of ``records``, and the page lists the doubtful first."""
    leading, trailing, key = ("case", "status"), ("error", "note", "model"), ("case", "source", "series", "detail")
    volumes = [
        {name: getattr(record, name) for name in (*leading, *trailing)} | row
        for record in records
        for row in [dict(row) for row in record.volumes] or [{}]
    ]
    lesions = [{"case": record.case, **row} for record in records for row in record.lesions]
    columns = [*leading, *VolumeRow.__annotations__]
    position = len(leading) + _RELEASED_COLUMN_COUNT
    write_csv(directory / "volumes.csv", [*columns[:position], *trailing, *columns[position:]], volumes)
    write_csv(directory / "lesions.csv", ["case", *LesionRow.__annotations__], lesions)
    write_csv(directory / "sources.csv", key, [{name: getattr(record, name) for name in key} for record in records])
    page = render_template(
        "summary.html.j2",
        structures,
        cases=sorted(records, key=lambda record: (_STATUS_ORDER.index(record.status), compute_case_agreement(record))),
        counts={status: sum(record.status == status for record in records) for status in _STATUS_ORDER},
        models=sorted({record.model for record in records if record.model}),
        has_agreement=any("agreement" in row for record in records for row in record.volumes),
    )
    (directory / "index.html").write_bytes(page)


def compute_case_agreement(record: CaseRecord) -> float:
    """Return the mean agreement over the labels that the model has learned, or 1 if none has one."""
    learned = [row for row in record.volumes if row.get("validation_dice", 1) >= MIN_VALIDATION_DICE]
    scores = [row["agreement"] for row in learned if "agreement" in row]
    return sum(scores) / len(scores) if scores else 1
