"""Whether plans still fit their dataset. A few corrected or added cases leave them valid; other data does not."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.plans import (
    INTENSITY_PROPERTIES_KEY,
    Plans,
    get_intensity_properties,
    list_plans_files,
    resolve_configuration,
)
from nnunet_ext.formats.provenance import METADATA_DIRECTORY, Provenance, compute_json_digest
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.preprocessing.fingerprint import FINGERPRINT_FILE
from nnunet_ext.upstream.preprocessing_components import get_default_normalization
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json

MAX_RELATIVE_DRIFT = 0.2  # of the median spacing and shape, and of the width of a CT window
_NORMALIZATION_SOURCE = "kind of channels"


class _FingerprintSummary(msgspec.Struct, rename={"spacing": "median spacing", "shape": "median shape"}):
    """``windows`` has each channel's foreground range. Before nnU-Net 2.9, the ignore label counted as foreground."""

    spacing: list[float] = []
    shape: list[float] = []
    windows: list[list[float]] = []
    excludes_ignore_label: bool = False


@dataclass(frozen=True)
class _PlansRecord(Provenance):
    facts: _FingerprintSummary = field(default_factory=_FingerprintSummary)


def record_plans(file: Path, plans: Plans, raw: RawDatasetIndex, fingerprint: Mapping[str, Any]) -> None:
    summary = _summarize_fingerprint(fingerprint, excludes_ignore_label=True)
    _write_record(file, plans, _get_sources(raw.dataset_json, raw.channels), summary)


def record_existing_plans(directory: Path) -> None:
    """Attribute plans without a record to the stored fingerprint and ``dataset.json``, before those change."""
    for file, plans in list_plans_files(directory).items():
        with suppress(UserError, FileNotFoundError, LookupError, TypeError, AttributeError):
            if not _read_record(file, plans):
                dataset = DatasetJson.read(directory / "dataset.json")
                summary = _summarize_fingerprint(read_json(directory / FINGERPRINT_FILE), excludes_ignore_label=False)
                # nnU-Net does not strip the channel names.
                _write_record(file, plans, _get_sources(dataset, dataset.get_sources()["channels"]), summary)


def validate_plans_fit(
    file: Path, plans: Plans, raw: RawDatasetIndex, reader: str, fingerprint: Mapping[str, Any]
) -> None:
    """Reject the ``plans`` in ``file`` if the channels, the reader or the fingerprint of ``raw`` have changed much."""
    if not (record := _read_record(file, plans)):
        return
    current = _get_sources(raw.dataset_json, raw.channels)
    schemes = [resolve_configuration(plans, name)["normalization_schemes"] for name in plans["configurations"]]
    if plans["image_reader_writer"] == reader:  # The user may have edited the plans to match.
        del current["reader"]
    if all(channel_schemes == current[_NORMALIZATION_SOURCE] for channel_schemes in schemes):
        del current[_NORMALIZATION_SOURCE]
    is_comparable = raw.labels.ignore is None or record.facts.excludes_ignore_label
    windowed = [is_comparable and "CTNormalization" in names for names in zip(*schemes, strict=True)]
    drifts = _describe_drifts(record.facts, _summarize_fingerprint(fingerprint, excludes_ignore_label=True), windowed)
    if changes := [*record.find_changes(current), *drifts]:
        raise UserError(
            f"{file} no longer fits {raw.directory} (changed: {'; '.join(changes)}). Delete it to plan from scratch. "
            f"To keep these plans nevertheless, delete {_get_record_file(file)}."
        )


def _get_sources(dataset: DatasetJson, channels: Sequence[str]) -> dict[str, Any]:
    schemes = list(map(get_default_normalization, channels))
    return {_NORMALIZATION_SOURCE: schemes, "reader": dataset.reader or dataset.file_ending}


def _summarize_fingerprint(fingerprint: Mapping[str, Any], excludes_ignore_label: bool) -> _FingerprintSummary:
    channels = fingerprint[INTENSITY_PROPERTIES_KEY].values()
    spacing, shape = (np.median(fingerprint[key], 0).tolist() for key in ("spacings", "shapes_after_crop"))
    windows = [[channel["percentile_00_5"], channel["percentile_99_5"]] for channel in channels]
    return _FingerprintSummary(spacing, shape, windows, excludes_ignore_label)


def _describe_drifts(old: _FingerprintSummary, new: _FingerprintSummary, windowed: list[bool]) -> Iterator[str]:
    def format_drift(name: str, before: list[float], after: list[float]) -> str:
        return f"{name}, from {np.round(before, 2).tolist()} to {np.round(after, 2).tolist()}"

    for name, before, after in (("spacing", old.spacing, new.spacing), ("shape", old.shape, new.shape)):
        if not np.allclose(after, before, rtol=MAX_RELATIVE_DRIFT):
            yield format_drift(f"median {name}", before, after)
    for is_windowed, before, after in zip(windowed, old.windows, new.windows, strict=False):
        if is_windowed and not np.allclose(after, before, rtol=0, atol=MAX_RELATIVE_DRIFT * (before[1] - before[0])):
            yield format_drift("range of the foreground", before, after)


def _read_record(file: Path, plans: Plans) -> _PlansRecord | None:
    return _PlansRecord.read(_get_record_file(file), _compute_planned_digest(plans))


def _write_record(file: Path, plans: Plans, sources: dict[str, Any], summary: _FingerprintSummary) -> None:
    _PlansRecord(sources, summary, _compute_planned_digest(plans)).write(_get_record_file(file))


def _compute_planned_digest(plans: Plans) -> str:
    """Cover what a planner takes from the fingerprint. That survives a user's edits, but not planning from scratch."""
    medians = [plans.get(f"original_median_{key}_after_transp") for key in ("spacing", "shape")]
    return compute_json_digest([plans["plans_name"], medians, get_intensity_properties(plans)])


def _get_record_file(file: Path) -> Path:
    return file.parent / METADATA_DIRECTORY / file.name
