"""A configuration's preprocessed data, and whether it corresponds to the current plans and raw dataset."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from nnunet_ext.datasets.case_facts import CaseFacts, compute_case_facts
from nnunet_ext.datasets.case_preprocessing import preprocess_case
from nnunet_ext.datasets.raw_reader import CaseArrays, read_raw_case
from nnunet_ext.formats.case_files import MASKS_DIRECTORY
from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.digests import compute_legacy_digest, compute_mask_file_digest
from nnunet_ext.formats.labels import Labels
from nnunet_ext.formats.plans import Plans, compute_resampled_shape, get_data_settings, resolve_configuration
from nnunet_ext.formats.provenance import METADATA_DIRECTORY, Provenance
from nnunet_ext.formats.raw_dataset_index import RawCase, RawDatasetIndex
from nnunet_ext.upstream import preprocessed_cases
from nnunet_ext.upstream.image_readers import read_with_upstream
from nnunet_ext.utils.errors import UserError, format_truncated_list

# The record is in a subdirectory, since nnU-Net infers the data format from the extensions of the directory's files.
DATA_RECORD_FILE = Path(METADATA_DIRECTORY, "made_from.json")
_OUTDATED = "outdated"  # replaces the unknown digest of content that is known to differ from the raw dataset's
_MAX_CHECKED_CASES, _MAX_MEASURED_CASES = 3, 40  # of data without a record, if there is no raw dataset
# nnU-Net's releases differ in rounding, and so in the label of a voxel that is equally close to two.
_IMAGE_TOLERANCE, _MAX_RELABELED_FRACTION = 1e-3, 0.01


class DataFacts(msgspec.Struct, frozen=True):
    """The statistics of the ``cases``, the size of their arrays, and the ``RawDatasetIndex.legacy_digests``."""

    cases: dict[str, CaseFacts] = {}
    byte_count: int = 0
    legacy_digests: dict[str, str] = {}


@dataclass(frozen=True)
class DataRecord(Provenance):
    facts: DataFacts = field(default_factory=DataFacts)

    @property
    def is_complete(self) -> bool:
        """Whether it has the content digests of the raw scans."""
        return self.format > 1 and "images" in self.sources


class PreprocessedData:
    """The data of ``configuration``. ``dataset_directory`` is in ``nnUNet_preprocessed``."""

    def __init__(self, dataset_directory: Path, plans: Plans, configuration: str) -> None:
        self.plans, self.name, self.configuration = plans, configuration, resolve_configuration(plans, configuration)
        self.directory = dataset_directory / self.configuration["data_identifier"]

    @cached_property
    def cases(self) -> dict[str, str]:
        """The file stem of each stored case, by normalized name."""
        return {normalize_case_name(case): case for case in preprocessed_cases.list_cases(self.directory)}

    @property
    def has_record(self) -> bool:
        return (self.directory / DATA_RECORD_FILE).exists()

    @cached_property
    def record(self) -> DataRecord:
        """The stored record, or else what the files of data from nnU-Net's own preprocessor reveal."""
        stored = DataRecord.read(self.directory / DATA_RECORD_FILE)
        if stored and stored.format > 1:
            return stored
        copied = read_copied_record(self.directory.parent)
        if stored:
            return replace(stored.replace_digests(copied.facts.legacy_digests), facts=copied.facts)
        has_planned_shapes = all(map(self._has_planned_shape, self._sample_cases(list(self.cases), _MAX_CHECKED_CASES)))
        plans = {} if has_planned_shapes else {"plans": {"spacing": "other"}}
        return replace(copied, sources=copied.sources | plans)

    def is_current(self, raw: RawDatasetIndex | None) -> bool:
        """Return whether training can start on this data."""
        dataset_directory = self.directory.parent
        is_present = self.cases and (dataset_directory / MASKS_DIRECTORY).is_dir()
        return bool(is_present) and self.plans["dataset_name"] == dataset_directory.name and not self.find_changes(raw)

    def find_plans_changes(self) -> list[str]:
        return self.record.find_changes({"plans": get_data_settings(self.plans, self.name)})

    def find_changes(self, raw: RawDatasetIndex | None) -> list[str]:
        """Describe what has changed in the plans and in ``raw``, or without ``raw`` in the copies of its masks.

        If the record does not identify the raw scans, this completes it by preprocessing them again in memory.
        """
        if changes := self.find_plans_changes():
            return changes
        if raw is None:
            return self.record.find_changes(read_copied_record(self.directory.parent).sources)
        raw_cases = {normalize_case_name(case.name) for case in raw.cases}
        differences = {"added": raw_cases - self.cases.keys(), "removed": self.cases.keys() - raw_cases}
        changes = [f"{kind} cases ({format_truncated_list(sorted(s), 3)})" for kind, s in differences.items() if s]
        if not self.record.is_complete and self.cases:
            self._complete_record(raw)
        return changes + self.record.find_changes(raw.sources | {"cases": self.record.sources.get("cases")})

    def validate_unchanged(self, changes: Sequence[str]) -> None:
        """Raise a ``UserError`` with the command that preprocesses again, if there are ``changes``."""
        if changes:
            raise UserError(
                f"{self.directory} was created from other plans or raw data than the current ones (changed: "
                f"{'; '.join(changes)}). Preprocess again: nnunet-ext preprocess -d {self.directory.parent.name} "
                f"-c {self.name} -p {self.plans['plans_name']}"
            )

    def create_record(self, raw: RawDatasetIndex, cases: Mapping[str, CaseFacts], directory: Path) -> DataRecord:
        """Return the record of the data in ``directory``, which was created from ``raw`` and replaces this data."""
        legacy_digests = (self.record.facts.legacy_digests if self.has_record else {}) | raw.legacy_digests
        facts = DataFacts(dict(cases), preprocessed_cases.count_array_bytes(directory), legacy_digests)
        return DataRecord({"plans": get_data_settings(self.plans, self.name), **raw.sources}, facts)

    def get_case_facts(self, cases: Sequence[str], labels: Labels) -> list[CaseFacts]:
        """Return the recorded facts of ``cases``, or else measure the stored masks of a sample."""
        if recorded := self.record.facts.cases:
            return [recorded[case] for case in cases if case in recorded]
        return [self._measure_case(case, labels) for case in self._sample_cases(cases, _MAX_MEASURED_CASES)]

    def _complete_record(self, raw: RawDatasetIndex) -> None:
        """Record the digest of each raw scan that yields the stored arrays. The record is saved if all of them do."""

        def compare_case(case: RawCase) -> tuple[CaseFacts, bool, bool]:
            try:
                arrays = read_raw_case(raw, case, reader)
            except UserError:  # nnU-Net accepts more, such as a mask with a wrong header.
                image, properties, mask, _ = read_with_upstream(reader, case.images, case.mask)
                arrays = CaseArrays(image, mask, properties)
            return compute_case_facts(*arrays, raw.labels), *self._compare_arrays(case.name, arrays)

        previous, reader = self.record.sources, self.plans["image_reader_writer"]
        if self.record.find_changes(raw.dataset_json.get_sources()):
            return
        results = raw.map_cases(compare_case, f"Comparing {self.directory.name} with the raw cases")
        record = self.create_record(raw, {case: facts for case, (facts, *_) in results.items()}, self.directory)
        images, masks = dict(raw.sources["images"]), dict(raw.sources["masks"])
        for case, (_, is_image_equal, is_mask_equal) in results.items():
            old_images, old_mask = (previous.get(kind, {}).get(case) for kind in ("images", "masks"))
            if not is_image_equal:
                images[case] = old_images or [_OUTDATED]
            elif old_images:  # The file may have been recompressed since its legacy digest was taken.
                record.facts.legacy_digests.update(zip(old_images, images[case], strict=False))
            masks[case] = old_mask or masks[case]
            if is_image_equal and not is_mask_equal and masks[case] == raw.sources["masks"][case]:
                masks[case] = _OUTDATED
        self.record = replace(record, sources=record.sources | {"images": images, "masks": masks})
        if self.record.sources == record.sources and record.sources["cases"] == sorted(self.cases):
            with suppress(OSError):  # Training needs no write access to the preprocessed data.
                record.write(self.directory / DATA_RECORD_FILE)

    def _compare_arrays(self, case: str, arrays: CaseArrays) -> tuple[bool, bool]:
        """Return whether the stored image and mask are those of ``arrays``. What cannot be compared counts as equal."""
        if not self._is_readable(case := normalize_case_name(case)):
            return True, True
        if arrays.image.shape[1:] != arrays.mask.shape[1:]:
            return False, False
        image, mask, _ = preprocess_case(*arrays, self.plans, self.configuration, overwrite=True)
        stored_image, stored_mask = preprocessed_cases.open_case_arrays(self.directory, self.cases[case])
        if mask is None or stored_image.shape != image.shape:
            return False, False
        tolerance = _IMAGE_TOLERANCE * max(1, image.max(), -image.min())
        np.subtract(image, stored_image[:], out=image)
        relabeled_count = np.count_nonzero(np.maximum(stored_mask[:], 0) != np.maximum(mask, 0))
        is_mask_equal = relabeled_count <= _MAX_RELABELED_FRACTION * np.count_nonzero(mask > 0)
        return bool(np.abs(image, out=image).max() <= tolerance), bool(is_mask_equal)

    def _is_readable(self, case: str) -> bool:
        """Return whether nnU-Net's default preprocessor wrote ``case`` in its current format."""
        is_default = self.configuration["preprocessor_name"] == "DefaultPreprocessor"
        return (
            is_default and case in self.cases and preprocessed_cases.has_case_arrays(self.directory, self.cases[case])
        )

    def _sample_cases(self, cases: Sequence[str], max_count: int) -> Sequence[str]:
        readable = list(filter(self._is_readable, cases))
        return readable[:: max(1, math.ceil(len(readable) / max_count))]

    def _open_mask(self, case: str) -> tuple[Any, dict[str, Any]]:
        location = self.directory, self.cases[case]
        return preprocessed_cases.open_case_arrays(*location)[1], preprocessed_cases.read_case_properties(*location)

    def _has_planned_shape(self, case: str) -> bool:
        mask, properties = self._open_mask(case)
        return list(mask.shape[1:]) == compute_resampled_shape(properties, self.plans, self.configuration)

    def _measure_case(self, case: str, labels: Labels) -> CaseFacts:
        mask, properties = self._open_mask(case)
        raw_voxel_count = math.prod(properties["shape_after_cropping_and_before_resampling"])
        return compute_case_facts(None, mask[:], properties, labels, raw_voxel_count / math.prod(mask.shape))


def read_copied_record(dataset_directory: Path) -> DataRecord:
    """Return what the copies of the masks and of ``dataset.json`` in a preprocessed dataset reveal of the raw one."""
    if not (file := dataset_directory / "dataset.json").exists():
        return DataRecord({})
    dataset = DatasetJson.read(file)
    files = (dataset_directory / MASKS_DIRECTORY).glob(f"[!.]*{dataset.file_ending}")
    masks = {normalize_case_name(mask.name.removesuffix(dataset.file_ending)): mask for mask in files}
    digests = {case: compute_mask_file_digest(mask) for case, mask in masks.items()}
    legacy_digests = {compute_legacy_digest(mask): digests[case] for case, mask in masks.items()}
    return DataRecord({"masks": digests, **dataset.get_sources()}, DataFacts(legacy_digests=legacy_digests))


def record_outdated_data(dataset_directory: Path, raw: RawDatasetIndex) -> None:
    """Call this before the copies are replaced: only they show that data without a record has outdated masks."""
    unrecorded = [path for path in dataset_directory.glob("[!.]*/") if not (path / DATA_RECORD_FILE).exists()]
    if unrecorded := list(filter(preprocessed_cases.list_cases, unrecorded)):
        copied = read_copied_record(dataset_directory)
        for directory in unrecorded if copied.find_changes(raw.sources) else ():
            copied.write(directory / DATA_RECORD_FILE)
