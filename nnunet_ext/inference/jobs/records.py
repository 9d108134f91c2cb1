"""The schema of a case's record in the manifest of an output directory."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec

from nnunet_ext.formats.provenance import parse_schema
from nnunet_ext.inference.jobs.cases import Case
from nnunet_ext.inference.measurement.volumetry import LesionRow, VolumeRow
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json

MANIFEST_FORMAT = 3

Status = Literal["doubtful", "failed", "outdated", "unfinished", "ok", "kept", "measured"]
"""In the order in which the summary page lists cases."""
FileDigests = dict[str, list[str]]
"""For each path relative to the output directory, the digests of the content that nnunet-ext wrote there.

There are two while a file is being replaced, and none for a file of an older release, which recorded no digest.
"""


class PredictionInputs(msgspec.Struct, frozen=True):
    """The digests of everything that determines a mask. For another program's mask, only ``scan`` is known."""

    scan: str
    model: str | None = None
    settings: dict[str, Any] = {}
    first_stage: str | None = None


class LegacyProvenance(msgspec.Struct):
    sources: dict[str, Any] = {}


class LegacyDigests(msgspec.Struct, omit_defaults=True):
    """The checksums of formats 1 and 2, which identified files by their bytes or timestamps."""

    made_from: LegacyProvenance = msgspec.field(default_factory=LegacyProvenance)
    inputs: int | None = None
    mask: int | None = None
    masks: list[int] = []
    checked: int | None = None


class CaseRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The state of one case.

    Attributes:
        error: The message of the last attempt, if that failed. It names no directory, whereas ``detail`` may.
        inputs: What the mask was made from, if that is known.
        files: The files of this case that nnunet-ext wrote.
        mask: The name of the mask's file.
        mask_digest: The digest of the mask that ``status``, ``volumes`` and ``lesions`` describe. It is not among
            ``files`` if that mask was edited, or written by another program.
        report_digest: The digest of the options with which the mask was measured.
        agreement: By label, the agreement between the passes of the prediction.
        legacy: The checksums of a record of an older format, until a call with this case migrates them.
    """

    format: int
    case: str
    source: str
    series: str | None = None
    status: Status
    note: str = ""
    error: str | None = None
    detail: str | None = None
    model: str | None = None
    inputs: PredictionInputs | None = None
    files: FileDigests = {}
    mask: str | None = None
    mask_digest: str | None = None
    report_digest: str | None = None
    agreement: dict[str, float] = {}
    volumes: list[VolumeRow] = []
    lesions: list[LesionRow] = []
    legacy: LegacyDigests | None = None

    def __post_init__(self) -> None:
        validate_relative_paths([self.case, self.mask or "", *self.files])

    def write(self, file: Path) -> None:
        write_json(file, msgspec.to_builtins(self))


def validate_relative_paths(names: Iterable[str]) -> None:
    """A record may come with a directory from elsewhere, and must not make a call move files outside it."""
    if outside := [name for name in names if os.path.isabs(name) or ".." in name.replace(os.sep, "/").split("/")]:
        raise ValueError(f"the path {outside[0]!r} is outside the output directory")


class SharedFiles(msgspec.Struct):
    """The files of an output directory that belong to no ``CaseRecord``."""

    files: FileDigests

    def __post_init__(self) -> None:
        validate_relative_paths(self.files)


def create_record(case: Case, status: Status, **fields: Any) -> CaseRecord:
    series = case.series.full_number if case.series else None
    return CaseRecord(
        format=MANIFEST_FORMAT, case=case.name, source=str(case.source), series=series, status=status, **fields
    )


def read_record(file: Path) -> CaseRecord:
    """Read a record of any format up to ``MANIFEST_FORMAT``."""
    data = read_json(file)
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > MANIFEST_FORMAT:
        raise UserError(f"{file} has format {version}, expected at most {MANIFEST_FORMAT}. Upgrade nnunet-ext.")
    if version == 1 and "error" in data:  # It named the directory.
        data["error"] = data["error"].replace(f"{Path(data['source']).parent}{os.sep}", "")
        if data["status"] == "no SEG":
            data |= {"status": "ok", "note": data.pop("error")}
    if version in (1, 2):
        legacy = {key: data.pop(key) for key in LegacyDigests.__struct_fields__ if key in data}
        data |= {"format": MANIFEST_FORMAT, "legacy": legacy}
    return parse_schema(data, CaseRecord, file)
