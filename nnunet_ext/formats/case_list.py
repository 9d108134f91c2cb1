"""Which cases of a dataset share a patient, and which scans are in other datasets too.

Case names may be people's names, so the list stays with the dataset and is not in ``dataset.json``, which nnU-Net
copies into checkpoints and prediction directories.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.patient_groups import GROUPS_FILE, read_patient_table
from nnunet_ext.formats.provenance import compute_json_digest, parse_schema
from nnunet_ext.utils.files import read_json, write_json
from nnunet_ext.utils.grouping import group_by_keys

CASE_LIST_FILE = "nnunet_ext_cases.json"
PLUGIN_KEY = "nnunet_ext"  # in dataset.json
SPLITS_FILE = "splits_final.json"
_LEGACY_KEYS = ("patients", "same_as")  # under PLUGIN_KEY, where release 0.1.0 stored the list
_SOURCES_WITH_PUBLISHED_SPLITS = ("figshare", "luna16")

logger = logging.getLogger(__name__)


class CaseList(msgspec.Struct, frozen=True):
    """The content of ``CASE_LIST_FILE``. Case names are normalized.

    Attributes:
        patients: For each case, an opaque key that the cases of one patient share.
        same_as: For each case whose scan is in other datasets too, the identity of that scan.
        published_splits: The ``compute_splits_digest`` of published folds, which alone may divide a patient.
        converted_cases: The cases that a converter wrote. Any other case was added later.
    """

    patients: dict[str, str] = {}
    same_as: dict[str, str] = {}
    published_splits: str | None = None
    converted_cases: list[str] = []
    format: int = 1

    def write(self, dataset_directory: Path) -> None:
        write_json(dataset_directory / CASE_LIST_FILE, msgspec.to_builtins(self))


def write_case_list(
    dataset_directory: Path,
    patients: Mapping[str, str],
    same_as: Mapping[str, str],
    published_splits: Sequence[Mapping[str, Sequence[str]]] | None = None,
) -> None:
    """Store the case list of a new raw dataset."""
    digest = compute_splits_digest(published_splits) if published_splits else None
    CaseList(dict(patients), dict(same_as), digest, sorted(patients)).write(dataset_directory)


def read_case_list(*dataset_directories: Path | None) -> CaseList:
    """Return the list of the first directory that has one, with the patients of each ``groups.csv`` merged into it."""
    directories = list(filter(None, dataset_directories))
    stored = next(filter(None, map(_read_stored_case_list, directories)), CaseList())
    patients = {normalize_case_name(case): key for case, key in stored.patients.items()}
    if tables := [read_patient_table(file) for path in directories if (file := path / GROUPS_FILE).exists()]:
        patients = _merge_patients(patients, *tables)
    same_as = {normalize_case_name(case): identity for case, identity in stored.same_as.items()}
    return CaseList(patients, same_as, stored.published_splits, list(map(normalize_case_name, stored.converted_cases)))


def strip_case_list(dataset_json: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a ``dataset.json`` without the case list of release 0.1.0."""
    if not isinstance(entries := dataset_json.get(PLUGIN_KEY), dict):
        return dataset_json
    return dataset_json | {PLUGIN_KEY: {key: value for key, value in entries.items() if key not in _LEGACY_KEYS}}


def migrate_case_list(dataset_directory: Path) -> None:
    """Move the case list of release 0.1.0 from the directory's ``dataset.json`` to ``CASE_LIST_FILE``."""
    if case_list := _read_legacy_case_list(dataset_directory):
        file = dataset_directory / "dataset.json"
        try:
            case_list.write(dataset_directory)
            write_json(file, strip_case_list(read_json(file)))
        except OSError as error:
            logger.warning("%s lists case names, which nnU-Net's trainers copy, and is not writable: %s", file, error)


def compute_splits_digest(splits: Sequence[Mapping[str, Sequence[str]]]) -> str:
    """Return a digest that does not depend on the order of the cases in a fold."""
    return compute_json_digest(
        [[sorted(map(normalize_case_name, fold[subset])) for subset in ("train", "val")] for fold in splits]
    )


def _read_stored_case_list(dataset_directory: Path) -> CaseList | None:
    file = dataset_directory / CASE_LIST_FILE
    legacy = _read_legacy_case_list(dataset_directory)
    return legacy or (parse_schema(read_json(file), CaseList, file) if file.exists() else None)


def _read_legacy_case_list(dataset_directory: Path) -> CaseList | None:
    file, splits_file = dataset_directory / "dataset.json", dataset_directory / SPLITS_FILE
    json_data = read_json(file) if file.exists() else None
    entries = json_data.get(PLUGIN_KEY) if isinstance(json_data, dict) else None
    if not isinstance(entries, dict) or not entries.keys() & _LEGACY_KEYS:
        return None
    stored = {key: entries[key] for key in _LEGACY_KEYS if entries.get(key) is not None}
    if entries.get("source") in _SOURCES_WITH_PUBLISHED_SPLITS and splits_file.exists():
        stored["published_splits"] = compute_splits_digest(read_json(splits_file))
    case_list = parse_schema(stored, CaseList, f'"{PLUGIN_KEY}" in {file}')
    return msgspec.structs.replace(case_list, converted_cases=sorted(case_list.patients))


def _merge_patients(*groupings: Mapping[str, str]) -> dict[str, str]:
    """Join cases that share a key in any of ``groupings``. The new keys are numbers, as a user's may be names."""
    cases = sorted({case for grouping in groupings for case in grouping})
    groups = group_by_keys(*([grouping.get(case) for case in cases] for grouping in groupings))
    return dict(zip(cases, map(str, groups), strict=True))
