"""The dataset of a benchmark: its cases, its folds and its preprocessed data."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from nnunet_ext.datasets.fold_provenance import FoldProvenance
from nnunet_ext.datasets.preprocessed_data import PreprocessedData
from nnunet_ext.formats.case_files import MASKS_DIRECTORY, find_masks
from nnunet_ext.formats.case_list import SPLITS_FILE
from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.digests import compute_image_file_digest, get_voxel_digest
from nnunet_ext.formats.fold_record import ALL_FOLD, read_fold_record
from nnunet_ext.formats.luna16_annotations import find_annotations_file
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.plans import Plans, read_plans
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.formats.splits import Splits, create_splits, find_splits_file, load_splits
from nnunet_ext.preprocessing.fingerprint import FINGERPRINT_FILE
from nnunet_ext.trainers.name_parser import PREFIX
from nnunet_ext.upstream.image_readers import ITK_READER
from nnunet_ext.upstream.planner import DEFAULT_PLANS, run_upstream_planner
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json
from nnunet_ext.utils.parallel import map_cases, resolve_thread_count
from nnunet_ext.utils.paths import find_dataset_directory, get_root_directory


class BenchmarkDataset:
    """The raw dataset may be absent, as it often is on a cluster, if the preprocessed one exists.

    With ``test_cases``, the cases are those of ``imagesTs`` and ``labelsTs``.
    """

    def __init__(self, dataset: int | str, *, test_cases: bool = False) -> None:
        self.raw: RawDatasetIndex | None = None
        try:
            directory = find_dataset_directory("nnUNet_raw", dataset)
        except UserError as error:
            try:
                directory = find_dataset_directory("nnUNet_preprocessed", dataset)
            except UserError:
                raise error from None
        else:
            self.raw = RawDatasetIndex(directory)
        self.name, self.directory = directory.name + "_test" * test_cases, directory
        self.dataset_json = DatasetJson.read(directory / "dataset.json")
        self.patients: Mapping[str, str] = self.dataset_json.patients
        self.preprocessed_directory = get_root_directory("nnUNet_preprocessed") / directory.name
        self.results_directory = (get_root_directory("nnUNet_results") / directory.name).resolve()
        self.annotations = find_annotations_file(directory)
        cases = [] if not self.raw else self.raw.list_test_cases() if test_cases else self.raw.cases
        self.images = {normalize_case_name(case.name): list(case.images) for case in cases}
        masks = {normalize_case_name(case.name): case.mask for case in cases}
        self.masks = masks if self.raw else find_masks(directory / MASKS_DIRECTORY)
        self._case_names = [case.name for case in cases] or list(self.masks)

    @property
    def splits_file(self) -> Path | None:
        return find_splits_file(self.directory, self.preprocessed_directory)

    @cached_property
    def splits(self) -> Splits:
        if not self.splits_file:
            return create_splits(self._case_names, self.patients)
        return load_splits(self.directory, self.preprocessed_directory, self._case_names)

    @cached_property
    def voxel_digests(self) -> dict[str, str]:
        """The digest of each case's first channel. Without the raw dataset, it is taken from the folds' records."""
        if self.raw:
            paths = [paths[0] for paths in self.images.values()]
            digests = map_cases(compute_image_file_digest, paths, f"Identifying {self.name}", resolve_thread_count())
            return dict(zip(self.images, map(get_voxel_digest, digests), strict=True))
        records = filter(None, map(read_fold_record, self.results_directory.glob("*/fold_*/")))
        return {
            case: get_voxel_digest(d[0]) for record in records for case, d in record.sources.get("images", {}).items()
        }

    @cached_property
    def default_plans(self) -> Plans | None:
        """What nnU-Net's default planner produces. The stored default plans, which a user may edit, are a fallback."""
        if (path := self.preprocessed_directory / FINGERPRINT_FILE).exists():
            channels = dict(enumerate(self.dataset_json.channels))
            content = self.dataset_json.content | {"channel_names": channels, "numTraining": len(self.masks)}
            with suppress(UserError):  # The planner reads no image, so any reader will do.
                return run_upstream_planner(self.name, content, ITK_READER, lambda: read_json(path))
        return self.load_plans(DEFAULT_PLANS)

    def reload_raw_index(self) -> None:
        """Discard the digests of the raw cases, so that the next validation detects changes since the first."""
        self.raw = self.raw and RawDatasetIndex(self.directory)

    def get_cases(self, fold: str, subset: str) -> list[str]:
        """Return the cases of the ``subset`` ``"train"`` or ``"val"``."""
        return list(self.masks if fold == ALL_FOLD else map(normalize_case_name, self.splits[int(fold)][subset]))

    def save_splits(self) -> None:
        """Write the splits before any training, so that concurrent runs do not each write them."""
        if not (path := self.preprocessed_directory / SPLITS_FILE).exists():
            write_json(path, self.splits)

    def load_plans(self, name: str) -> Plans | None:
        if not (path := self.preprocessed_directory / f"{name}.json").exists():
            return None
        plans = read_plans(path, len(self.dataset_json.channels))
        if plans.get("plans_name") != name:
            raise UserError(f"{path}: plans_name is {plans.get('plans_name')!r}, expected {name!r}. Correct it.")
        return plans

    def is_preprocessed(self, plans_name: str, configuration: str) -> bool:
        """Return whether the preprocessed data derives from the current cases and plans."""
        plans = self.load_plans(plans_name)
        if not plans or configuration not in plans["configurations"]:
            return False
        return PreprocessedData(self.preprocessed_directory, plans, configuration).is_current(self.raw)

    def load_model_plans(self, model_directory: Path) -> Plans | None:
        """Return the current plans of a model, or else its own copy. None if they lack its configuration."""
        model, copy = ModelName.parse(model_directory.name), model_directory / "plans.json"
        plans = self.load_plans(model.plans) or (read_json(copy) if copy.exists() else None)
        return plans if plans and model.configuration in plans["configurations"] else None

    def is_reoriented(self, model_directory: Path) -> bool:
        plans = self.load_model_plans(model_directory)
        return bool(plans and plans["image_reader_writer"].endswith("WithReorient"))

    def get_trainer_identity(self, model_directory: Path) -> Mapping[str, Any]:
        """Return the keywords of ``FoldProvenance`` that describe the trainer, or nothing if it is not installed."""
        model, plans = ModelName.parse(model_directory.name), self.load_model_plans(model_directory)
        if model.trainer == PREFIX:  # This avoids importing torch.
            return {"revision": 1}
        from nnunet_ext.trainers.registry import find_trainer
        from nnunet_ext.trainers.trainer_identity import get_trainer_identity, has_custom_split

        with suppress(UserError):
            if plans and (trainer := find_trainer(model.trainer)):
                identity = get_trainer_identity(trainer, plans, model.configuration)
                return {**identity, "has_custom_split": has_custom_split(trainer)}
        return {}

    def get_fold_provenance(self, directory: Path, pretrained_weights: Path | None = None) -> FoldProvenance | None:
        """Return the current inputs of the fold in ``directory``, or None while its plans do not exist."""
        if not (plans := self.load_model_plans(directory.parent)):
            return None
        configuration = ModelName.parse(directory.parent.name).configuration
        options = {"pretrained_weights": pretrained_weights, **self.get_trainer_identity(directory.parent)}
        return FoldProvenance(directory, plans, configuration, self.dataset_json.content, raw=self.raw, **options)
