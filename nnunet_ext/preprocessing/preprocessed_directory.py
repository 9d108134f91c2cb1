"""A dataset's directory in ``nnUNet_preprocessed``. Each file and directory in it is replaced atomically."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from nnunet_ext.datasets.case_facts import CaseFacts, compute_case_facts
from nnunet_ext.datasets.case_preprocessing import preprocess_case
from nnunet_ext.datasets.fold_provenance import record_outdated_folds
from nnunet_ext.datasets.preprocessed_data import (
    DATA_RECORD_FILE,
    PreprocessedData,
    record_outdated_data,
)
from nnunet_ext.datasets.raw_reader import read_raw_case, select_dataset_reader
from nnunet_ext.datasets.sampling import get_sampled_classes, sample_class_locations
from nnunet_ext.datasets.training_setup import prepare_data_directory, update_dataset_name
from nnunet_ext.formats.case_files import MASKS_DIRECTORY
from nnunet_ext.formats.case_list import CASE_LIST_FILE, SPLITS_FILE, CaseList, migrate_case_list, read_case_list
from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.fold_record import get_model_sources
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.plan_constraints import Budget
from nnunet_ext.formats.plans import Plans, read_plans
from nnunet_ext.formats.provenance import METADATA_DIRECTORY, Provenance, compute_json_digest
from nnunet_ext.formats.raw_dataset_index import RawCase, RawDatasetIndex
from nnunet_ext.formats.splits import (
    FOLD_COUNT,
    Splits,
    are_splits_equal,
    are_splits_generated,
    create_splits,
    get_split_cases,
    load_splits,
    read_splits,
)
from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.reading.raster import find_spacing_file
from nnunet_ext.preprocessing.data_directories import separate_data_directories
from nnunet_ext.preprocessing.fingerprint import FINGERPRINT_FILE, extract_fingerprint
from nnunet_ext.preprocessing.plans_validation import record_existing_plans, record_plans, validate_plans_fit
from nnunet_ext.upstream.checkpoint_files import list_checkpoints
from nnunet_ext.upstream.planner import run_upstream_planner
from nnunet_ext.upstream.preprocessed_cases import CaseWriter, count_array_bytes
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import (
    create_staging_directory,
    read_json,
    recover_directories,
    replace_directory,
    write_json,
)
from nnunet_ext.utils.parallel import resolve_thread_count
from nnunet_ext.utils.paths import find_dataset_directory, get_root_directory

MAX_DEFAULT_THREAD_COUNT = 8

logger = logging.getLogger(__name__)


class PreprocessedDirectory:
    """The preprocessed form of the raw ``dataset``. ``thread_count`` cases are in memory at a time."""

    def __init__(self, dataset: int | str, thread_count: int | None = None):
        thread_count = resolve_thread_count(thread_count, MAX_DEFAULT_THREAD_COUNT)
        raw_directory = find_dataset_directory("nnUNet_raw", dataset)
        self.path = get_root_directory("nnUNet_preprocessed") / raw_directory.name
        if self.path.resolve() == raw_directory.resolve():
            raise UserError(f"nnUNet_raw and nnUNet_preprocessed are both {self.path.parent}. Give each a directory.")
        migrate_case_list(raw_directory)
        self.raw = RawDatasetIndex(raw_directory, thread_count)
        recover_directories(self.path)
        update_dataset_name(self.path)
        self._copy_case_list()
        self._splits = self._resolve_splits()
        file = self.path / FINGERPRINT_FILE
        self._stored_fingerprint = read_json(file) if file.exists() else {}
        self.reader = select_dataset_reader(self.raw, self._stored_fingerprint)
        for leftover in self.path.glob(".partial-*"):
            logger.warning("%s belongs to another run. If that run was killed, delete the directory.", leftover)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """The stored fingerprint if its record shows that it is of the current cases, or else a new one."""

        def get_sources() -> dict[str, Any]:
            return {key: self.raw.sources[key] for key in ("cases", "images", "masks")} | {"reader": self.reader}

        record_existing_plans(self.path)
        fingerprint, record_file = self._stored_fingerprint, self.path / METADATA_DIRECTORY / FINGERPRINT_FILE
        record = Provenance.read(record_file, compute_json_digest(fingerprint))
        if not record or record.replace_digests(self.raw.legacy_digests).find_changes(get_sources()):
            write_json(self.path / FINGERPRINT_FILE, fingerprint := extract_fingerprint(self.raw, self.reader))
        if (current := Provenance(get_sources(), result=compute_json_digest(fingerprint))) != record:
            current.write(record_file)
        return fingerprint

    def run_planner(self, budget: Budget) -> Plans:
        """Return nnU-Net's plans for the planner, spacing and memory of ``budget``."""
        dataset_json = self.raw.dataset_json.content | {"channel_names": dict(enumerate(self.raw.channels))}
        options = budget.planner, budget.spacing, budget.gigabytes
        return run_upstream_planner(self.path.name, dataset_json, self.reader, lambda: self.fingerprint, *options)

    def load_or_create_plans(self, name: str, create_plans: Callable[[], Plans]) -> Plans:
        """Return the plans ``name``. Existing plans must still fit the dataset, and new ones the trained models."""
        file = self.path / f"{name}.json"
        if file.exists():
            plans = read_plans(file, len(self.raw.channels))
            validate_plans_fit(file, plans, self.raw, self.reader, self.fingerprint)
            logger.info("Keeping %s. To plan from scratch, delete it.", file)
            return plans
        plans = create_plans()
        for model in self._list_trained_models():
            model_file, (_, plans_name, configuration) = model / "plans.json", ModelName.parse(model.name)
            if plans_name != name or configuration not in plans["configurations"]:
                continue
            trained = Provenance(get_model_sources(read_json(model_file), configuration, self.raw.dataset_json))
            if changes := trained.find_changes(get_model_sources(plans, configuration, self.raw.dataset_json)):
                raise UserError(
                    f"{model} was trained with other plans named {name} than the data now gives (changed: "
                    f"{changes[0]}). Copy {model_file} to {file} to continue with those, or move the model away."
                )
        record_plans(file, plans, self.raw, self.fingerprint)
        write_json(file, plans)
        logger.info("Wrote %s", file)
        return plans

    def preprocess_configurations(self, plans_name: str, configurations: Sequence[str]) -> None:
        """Write all that training on ``configurations`` reads. Data that is up to date is kept."""
        _ = self.fingerprint  # Training copies it.
        plans = separate_data_directories(self.path / f"{plans_name}.json", configurations)
        targets = {data.directory: data for data in (PreprocessedData(self.path, plans, c) for c in configurations)}
        if custom := {data.configuration["preprocessor_name"] for data in targets.values()} - {"DefaultPreprocessor"}:
            raise UserError(
                f"The plans name the preprocessor {format_truncated_list(custom)}. Use nnUNetv2_preprocess."
            )
        outdated = [data for data in targets.values() if not self._is_reusable(data)]
        with create_staging_directory(self.path) as staging_directory:
            if outdated:
                self._write_cases(outdated, staging_directory)
            for model in self._list_trained_models():
                record_outdated_folds(model, self.path, self.raw)
            record_outdated_data(self.path, self.raw)
            # The masks come first: if the run stops after them, the data's record shows that the data is outdated.
            self._copy_masks(staging_directory / MASKS_DIRECTORY)
            write_json(self.path / "dataset.json", self.raw.dataset_json.content)
            if self._splits is not None:
                write_json(self.path / SPLITS_FILE, self._splits)
            for data in outdated:
                replace_directory(staging_directory / data.directory.name, data.directory)
        for data in targets.values():
            prepare_data_directory(data.directory, self.raw.labels)
            logger.info("Wrote %s" if data in outdated else "%s is up to date.", data.directory)

    def _is_reusable(self, data: PreprocessedData) -> bool:
        """Data without a record is written again, which takes no longer than comparing it with the raw cases."""
        if not data.has_record or data.find_changes(self.raw):
            return False
        return data.record.facts.byte_count == count_array_bytes(data.directory)

    def _write_cases(self, targets: Sequence[PreprocessedData], staging_directory: Path) -> None:
        """Write the data of ``targets``, which share their plans, to ``staging_directory``. Each case is read once."""
        labels, plans = self.raw.labels, targets[0].plans
        paths = [staging_directory / data.directory.name for data in targets]
        patch_sizes = (data.configuration["patch_size"] for data in targets)
        writers = [CaseWriter(*pair, get_sampled_classes(labels)) for pair in zip(paths, patch_sizes, strict=True)]

        def write_case(case: RawCase) -> CaseFacts:
            arrays = read_raw_case(self.raw, case, plans["image_reader_writer"])
            facts = compute_case_facts(*arrays, labels)
            for data, writer in zip(targets, writers, strict=True):
                is_last = data is targets[-1]
                image, mask, properties = preprocess_case(*arrays, plans, data.configuration, overwrite=is_last)
                assert mask is not None
                writer.write_case(case.name, image, mask, properties, sample_class_locations(mask, labels))
                del image, mask
            return facts

        # The fingerprint has fixed the digests in self.raw.sources, so a case that is edited from now on is outdated.
        with threadpool_limits(1, "blas"):  # The matrices are small, and the cases occupy all cores.
            case_facts = self.raw.map_cases(write_case, "Preprocessing")
        for data, writer, path in zip(targets, writers, paths, strict=True):
            writer.close()
            data.create_record(self.raw, case_facts, path).write(path / DATA_RECORD_FILE)

    def _copy_masks(self, staging_path: Path) -> None:
        """Copy the masks, and the spacing files of TIFF volumes, for validation without the raw dataset."""
        staging_path.mkdir()
        for case in self.raw.cases:
            shutil.copyfile(case.mask, staging_path / f"{case.name}{self.raw.file_ending}")
            if spacing_file := find_spacing_file(FileEntry(case.images[0])):
                shutil.copyfile(spacing_file.path, staging_path / f"{case.name}.json")
        replace_directory(staging_path, self.path / MASKS_DIRECTORY)

    def _copy_case_list(self) -> None:
        """Store the known patients with the preprocessed data, for training without the raw dataset."""
        migrate_case_list(self.path)
        if (case_list := read_case_list(self.raw.directory)) != CaseList():
            case_list.write(self.path)
        else:
            (self.path / CASE_LIST_FILE).unlink(missing_ok=True)

    def _list_trained_models(self) -> list[Path]:
        results = get_root_directory("nnUNet_results") / self.path.name if os.environ.get("nnUNet_results") else None
        models = [file.parent for file in results.glob("*/plans.json")] if results else []
        return [model for model in models if any(map(list_checkpoints, model.glob("fold_*")))]

    def _resolve_splits(self) -> Splits | None:
        """Return the splits that all plans share, or None if nnU-Net's first training will write the right ones."""
        raw_file, file = self.raw.directory / SPLITS_FILE, self.path / SPLITS_FILE
        names, patients = [case.name for case in self.raw.cases], read_case_list(self.raw.directory, self.path).patients
        if raw_file.exists() and file.exists():
            raw_splits = read_splits(raw_file)
            if not are_splits_equal(read_splits(file)[: len(raw_splits)], raw_splits):
                raise UserError(
                    f"{raw_file} and {file} contain different folds. Delete one of them; models that were trained so "
                    "far used the second."
                )
        elif file.exists() and not self._list_trained_models() and are_splits_generated(read_splits(file), patients):
            return create_splits(names, patients)  # No model depends on the folds yet, so they follow the cases.
        splits = load_splits(self.raw.directory, self.path, names)
        if unused := sorted(set(map(normalize_case_name, names)) - get_split_cases(splits)):
            logger.warning("%d cases are in no fold of %s, such as %s.", len(unused), file, unused[0])
        is_upstream_default = len(names) >= FOLD_COUNT and are_splits_equal(splits, create_splits(names, {}))
        return None if is_upstream_default and not raw_file.exists() else splits
