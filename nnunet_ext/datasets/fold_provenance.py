"""The one writer of fold records, and the checks that a fold's inputs have not changed."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import structs

from nnunet_ext import __version__
from nnunet_ext.datasets.case_facts import summarize_case_facts
from nnunet_ext.datasets.preprocessed_data import PreprocessedData, read_copied_record
from nnunet_ext.datasets.training_setup import find_raw_directory, open_raw_dataset
from nnunet_ext.formats.case_files import list_masks
from nnunet_ext.formats.case_list import read_case_list
from nnunet_ext.formats.case_names import normalize_case_name
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.digests import compute_checkpoint_digest, upgrade_digest
from nnunet_ext.formats.fold_record import (
    ALL_FOLD,
    FOLD_RECORD_FILE,
    LOSSES_FILE,
    PRETRAINED_SOURCE,
    FoldFacts,
    FoldRecord,
    get_model_sources,
    read_fold_record,
    read_model_sources,
)
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.plans import Plans
from nnunet_ext.formats.provenance import Sources
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.formats.splits import (
    UNUSED_KEY,
    Split,
    Splits,
    create_splits,
    find_added_cases,
    find_splits_file,
    read_splits,
)
from nnunet_ext.upstream import get_nnunet_version
from nnunet_ext.upstream.checkpoint_files import find_checkpoint, list_checkpoints
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import read_json
from nnunet_ext.utils.paths import get_root_directory


class FoldProvenance:
    """The current inputs of the fold in ``fold_directory``. Under DDP, only one rank uses it.

    Args:
        fold_directory: The fold's directory in ``nnUNet_results``.
        plans: The content of the plans file.
        configuration: The name of the configuration.
        dataset_json: The content of ``dataset.json``.
        split: The fold's cases. By default they are those of ``splits_final.json``.
        revision: The trainer's revision.
        trainer_settings: The trainer's resolved settings, which are compared key by key, if they are known.
        trainer_code: A digest of the user's trainer code, if it is known.
        pretrained_weights: The checkpoint from which training starts, if it is known.
        has_custom_split: Whether the trainer computes its splits, so that those of the other folds are unknown.
        raw: The index of the raw dataset, for a caller that checks many folds. By default it is opened when needed.
    """

    def __init__(
        self,
        fold_directory: Path,
        plans: Plans,
        configuration: str,
        dataset_json: dict[str, Any],
        split: Split | None = None,
        *,
        revision: int = 1,
        trainer_settings: Mapping[str, Any] | None = None,
        trainer_code: str | None = None,
        pretrained_weights: Path | None = None,
        has_custom_split: bool = False,
        raw: RawDatasetIndex | None = None,
    ) -> None:
        if raw:
            self._raw = raw
        self._directory, self._split, self._has_custom_split = fold_directory, split, has_custom_split
        self._revision, self._pretrained_weights = revision, pretrained_weights
        results_name = fold_directory.parent.parent.name  # The plans of a copied model name the original dataset.
        self._dataset_name = results_name if re.match(r"Dataset\d+", results_name) else plans["dataset_name"]
        self._dataset_directory = get_root_directory("nnUNet_preprocessed") / self._dataset_name
        self._data = PreprocessedData(self._dataset_directory, plans, configuration)
        self._dataset = DatasetJson(dataset_json)
        trainer = {"trainer settings": trainer_settings and dict(trainer_settings), "trainer code": trainer_code}
        self._trainer_sources = {name: value for name, value in trainer.items() if value is not None}

    def validate_resume(self) -> None:
        """Validate a fold whose checkpoint is loaded. A finished fold may be validated on corrected cases."""
        self._data.validate_unchanged(self._data.find_plans_changes())
        self._validate_fold(self._directory, {})

    def validate_current(self) -> None:
        """Reject a fold with a checkpoint whose inputs differ from the raw dataset's or the other current ones."""
        if not list_checkpoints(self._directory):
            return
        if self._raw is None:
            content = self._data.record.sources | read_copied_record(self._dataset_directory).sources
            self._validate_fold(self._directory, content)
            return
        if not (record := read_fold_record(self._directory)) or record.format == 1:
            self._data.find_changes(self._raw)  # This completes the data's record, on which such a fold's depends.
        self._validate_fold(self._directory, self._raw.sources, self._raw.legacy_digests)

    def record_start(self, resumed: bool = False, has_weights: bool = False) -> None:
        """Validate the inputs of a training that starts, and write its record.

        ``has_weights`` tells that the network has loaded weights, so that recorded pretrained weights still apply.
        """
        if resumed and (previous := self.load_record()):
            self._validate_fold(self._directory, self._data.record.sources)
            record = read_fold_record(self._directory) or self._create_record()
            revisions = sorted({*previous.facts.revisions, self._revision})
            record = replace(record, facts=structs.replace(record.facts, revisions=revisions), result=None)
        else:
            self._data.validate_unchanged(self._data.find_changes(self._raw))
            self._validate_siblings()
            record, announced = self._create_record(), read_fold_record(self._directory)
            if has_weights and announced and PRETRAINED_SOURCE in announced.sources:
                record.sources.setdefault(PRETRAINED_SOURCE, announced.sources[PRETRAINED_SOURCE])
            (self._directory / LOSSES_FILE).unlink(missing_ok=True)
        record.write(self._directory / FOLD_RECORD_FILE)

    def adopt_trainer(self) -> None:
        """Add the current trainer's settings and code to a finished fold's record that lacks them, to detect edits."""
        if not (checkpoint := find_checkpoint(self._directory)) or not (record := self.load_record()):
            return
        if missing := {name: value for name, value in self._trainer_sources.items() if name not in record.sources}:
            result = record.result if read_fold_record(self._directory) else compute_checkpoint_digest(checkpoint)
            replace(record, sources=record.sources | missing, result=result).write(self._directory / FOLD_RECORD_FILE)

    def load_record(self) -> FoldRecord | None:
        """Return the fold's record, or else what its files reveal, or None if it has no checkpoint."""
        return _load_or_infer_record(self._directory, self._data)

    @cached_property
    def _raw(self) -> RawDatasetIndex | None:
        return open_raw_dataset(self._dataset_name)

    @cached_property
    def _splits_file(self) -> Path | None:
        return find_splits_file(find_raw_directory(self._dataset_name), self._dataset_directory)

    def _get_splits(self, cases: list[str]) -> Splits:
        if self._splits_file:
            return read_splits(self._splits_file)
        patients = read_case_list(find_raw_directory(self._dataset_name), self._dataset_directory).patients
        return create_splits(cases, patients) if cases else []

    def _get_split(self, fold_directory: Path, cases: list[str]) -> Split | None:
        if fold_directory == self._directory and self._split is not None:
            return self._split
        fold = fold_directory.name.removeprefix("fold_")
        if self._has_custom_split:
            return None
        if fold == ALL_FOLD:
            return {"train": cases, "val": cases} if cases else None
        splits = self._get_splits(cases)
        return splits[int(fold)] if fold.isdecimal() and int(fold) < len(splits) else None

    def _get_sources(self, fold_directory: Path, content: Sources) -> dict[str, Any]:
        """The masks of the validation cases are omitted: they can be corrected without training again."""
        sources = get_model_sources(self._data.plans, self._data.name, self._dataset) | self._trainer_sources
        if fold_directory == self._directory and self._pretrained_weights:
            sources[PRETRAINED_SOURCE] = compute_checkpoint_digest(self._pretrained_weights)
        if (split := self._get_split(fold_directory, content.get("cases") or list(self._data.cases))) is None:
            return sources
        training, validation = (sorted(map(normalize_case_name, split[subset])) for subset in ("train", "val"))
        images, masks = content.get("images", {}), content.get("masks", {})
        return sources | {
            "training cases": training,
            "validation cases": validation,
            "numbers of cases": [len(training), len(validation)],
            "images": {case: images[case] for case in (*training, *validation) if case in images},
            "masks": {case: masks[case] for case in training if case in masks},
        }

    def _create_record(self) -> FoldRecord:
        sources = self._get_sources(self._directory, self._data.record.sources)
        facts = summarize_case_facts(self._data.get_case_facts(sources.get("training cases", []), self._dataset.labels))
        versions = {"nnunet-ext": __version__, "nnunetv2": get_nnunet_version(), "torch": version("torch")}
        started = datetime.now(UTC).isoformat()
        return FoldRecord(
            sources, structs.replace(facts, started=started, revisions=[self._revision], versions=versions)
        )

    def _validate_fold(
        self, fold_directory: Path, content: Sources, legacy_digests: Mapping[str, str] | None = None
    ) -> FoldRecord | None:
        """Compare a fold with the current inputs, whose cases have the digests in ``content``. Return its record."""
        if not (record := _load_or_infer_record(fold_directory, self._data)):
            return None
        record = record.replace_digests({**self._data.record.facts.legacy_digests, **(legacy_digests or {})})
        current = self._get_sources(fold_directory, content)
        if self._pretrained_weights and PRETRAINED_SOURCE in current and PRETRAINED_SOURCE in record.sources:
            digests = record.sources[PRETRAINED_SOURCE], current[PRETRAINED_SOURCE]
            record.sources[PRETRAINED_SOURCE] = upgrade_digest(digests[0], self._pretrained_weights, digests[1])
        if changes := record.find_changes(current):
            raise UserError(
                f"{fold_directory} was trained with other plans, data, splits or trainer settings than the current "
                f"ones (changed: {'; '.join(changes)}). Restore those, or move that directory away and train again."
            )
        return record

    def _validate_siblings(self) -> None:
        """The folds of a model are averaged and ensembled, so a new fold must be consistent with the others."""
        siblings = sorted(filter(list_checkpoints, set(self._directory.parent.glob("fold_*")) - {self._directory}))
        for sibling in siblings:
            record = self._validate_fold(sibling, self._data.record.sources)
            if record and record.facts.revisions != [self._revision]:
                raise UserError(
                    f"{sibling} was trained by another revision of this trainer ({record.facts.revisions}, now "
                    f"{self._revision}), so a new fold would be inconsistent with it. Move {self._directory.parent} "
                    "away, or use another trainer name, such as ..._seed1."
                )
        if siblings or self._has_custom_split or self._directory.name == f"fold_{ALL_FOLD}" or not self._splits_file:
            return
        case_list = read_case_list(find_raw_directory(self._dataset_name), self._dataset_directory)
        if added := find_added_cases(read_splits(self._splits_file), self._data.cases, case_list):
            raise UserError(
                f"{len(added)} cases were added after {self._splits_file} was written and are in no fold: "
                f"{format_truncated_list(added)}. Add them to it, or delete it (in nnUNet_raw too) to assign new "
                f'folds, or list them under "{UNUSED_KEY}" in its first fold to train without them.'
            )


def record_final_weights(fold_directory: Path) -> None:
    """Bind the record to the final weights of a trainer that writes none, and may later overwrite only the weights."""
    record, checkpoint = FoldRecord.read(fold_directory / FOLD_RECORD_FILE), find_checkpoint(fold_directory)
    if record and checkpoint and (not record.result or read_fold_record(fold_directory)):
        replace(record, result=compute_checkpoint_digest(checkpoint)).write(fold_directory / FOLD_RECORD_FILE)


def record_outdated_folds(model_directory: Path, dataset_directory: Path, raw: RawDatasetIndex) -> None:
    """Call this before preprocessed data is replaced: only it shows that a fold without a record is outdated."""
    folds = [fold for fold in model_directory.glob("fold_*") if list_checkpoints(fold) and not read_fold_record(fold)]
    plans, configuration = (
        read_json(model_directory / "plans.json"),
        ModelName.parse(model_directory.name).configuration,
    )
    if not folds or configuration not in plans["configurations"]:
        return
    data = PreprocessedData(dataset_directory, plans, configuration)
    for fold in folds if data.find_changes(raw) else ():
        if (record := _load_or_infer_record(fold, data)) and record.find_changes(raw.sources):
            checkpoint = find_checkpoint(fold) or list_checkpoints(fold)[0]
            replace(record, result=compute_checkpoint_digest(checkpoint)).write(fold / FOLD_RECORD_FILE)


def _load_or_infer_record(fold_directory: Path, data: PreprocessedData) -> FoldRecord | None:
    """A fold of nnU-Net's own trainers or of the first release has no record. It is taken to be of ``data``."""
    if not list_checkpoints(fold_directory):
        return None
    if record := read_fold_record(fold_directory):
        return record
    content = {kind: data.record.sources.get(kind, {}) for kind in ("images", "masks")}
    sources = read_model_sources(fold_directory.parent) | _read_logged_split(fold_directory) | content
    return FoldRecord(sources, FoldFacts(revisions=[1]))


def _read_logged_split(fold_directory: Path) -> dict[str, Any]:
    """Return all that nnU-Net keeps of a fold's split: the masks of its validation, or two counts in its first log."""
    validation_directory = fold_directory / "validation"
    if (validation_directory / "summary.json").exists() and (masks := list_masks(validation_directory)):
        return {"validation cases": sorted(masks)}
    logs = fold_directory.glob("training_log_*.txt")
    for log in sorted(logs, key=lambda file: list(map(int, re.findall(r"\d+", file.name)))):
        text = log.read_text(encoding="utf-8", errors="replace")
        if ": Epoch time" in text and (match := re.search(r"split has (\d+) training and (\d+) validation", text)):
            return {"numbers of cases": [int(match[1]), int(match[2])]}
    return {}
