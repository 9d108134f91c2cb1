"""The output directory of a report. It contains one complete report or none, and a user's file is never replaced."""

import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.formats.provenance import compute_json_digest
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import create_staging_directory, read_json, replace_file, write_json

SUMMARY_FILE = "summary.json"
FIGURES = ("cases", "differences", "cost", "curves", "froc")
_TEXT_FILES = ("report.html", "metrics.csv", "table.tex")
_FILES = (*_TEXT_FILES, *(f"figures/{name}.{extension}" for name in FIGURES for extension in ("svg", "pdf")))


class _StoredSummary(msgspec.Struct):
    nnunet_ext_version: str
    files: dict[str, str] | None = None  # the digest of each file; format 1 has none


def validate_report_directory(output: Path) -> list[str]:
    """Reject an ``output`` in which a report would replace a file that a user or another program wrote.

    Returns the files of a format 1 report. Edits to those cannot be detected, so they must be kept.
    """
    for directory in (output, output / "figures"):
        if directory.exists() and not directory.is_dir():
            raise UserError(f"{directory} is a file, expected a directory. Choose another output (-o).")
    path = output / SUMMARY_FILE
    try:
        digests = msgspec.convert(read_json(path), _StoredSummary).files if path.exists() else {}
    except msgspec.ValidationError as error:
        raise UserError(f"{path} was written by another program. Choose another output (-o).") from error
    existing = [name for name in _FILES if (output / name).exists()]
    if digests is None:
        return [*existing, SUMMARY_FILE]
    if modified := [output / name for name in existing if digests.get(name) != _compute_digest(output / name)]:
        raise UserError(
            f"{modified[0]} is not from a previous report, or has been edited since, and would be overwritten. "
            "Move it, or choose another output (-o)."
        )
    return []


def replace_report(output: Path, summary: Summary, write_files: Callable[[Path], None]) -> None:
    """Replace the report once ``write_files`` has written all files but the summary to a staging directory."""
    with create_staging_directory(output) as staging:
        (staging / "figures").mkdir()
        write_files(staging)
        summary["files"] = {name: _compute_digest(staging / name) for name in _FILES if (staging / name).exists()}
        write_json(staging / SUMMARY_FILE, summary)
        if retained := validate_report_directory(output):
            backup = output / f"previous_{_compute_digest(output / SUMMARY_FILE)[:8]}"
            for name in retained:
                (backup / name).parent.mkdir(parents=True, exist_ok=True)
                replace_file(output / name, backup / name)
        (output / "figures").mkdir(exist_ok=True)
        for name in _FILES:
            (output / name).unlink(missing_ok=True)
        for name in (SUMMARY_FILE, *summary["files"]):
            replace_file(staging / name, output / name)


def _compute_digest(path: Path) -> str:
    content = path.read_bytes()
    return compute_json_digest([len(content), zlib.crc32(content)])
