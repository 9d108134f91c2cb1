"""The training metadata in a model's directory, as far as it applies to the weights that are there now."""

import logging
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.fold_record import (
    ALL_FOLD,
    FOLD_RECORD_FILE,
    FoldFacts,
    is_validation_current,
    read_fold_record,
)
from nnunet_ext.formats.labels import Labels
from nnunet_ext.formats.provenance import Provenance, parse_schema
from nnunet_ext.inference.model.files import ModelPath, read_model_json
from nnunet_ext.upstream.model_sharing import read_hub_dice
from nnunet_ext.utils.errors import UserError, format_truncated_list

logger = logging.getLogger(__name__)

SIZE_UNITS = ("volume_ml", "area_mm2")
# Scores are only displayed, so a file that cannot be read stops no prediction.
_SCORE_ERRORS = (UserError, LookupError, TypeError, AttributeError, msgspec.ValidationError)


class FoldMetadata(FoldFacts, frozen=True, omit_defaults=True):
    """A fold's recorded facts and its results. It names no case, so exports store it.

    Attributes:
        dice: The mean Dice score of the validation by label name. A label that no case has is absent.
        validation_cases: The number of validation cases, or 0 if ``dice`` is pooled over all folds.
        steps: The number of training steps.
    """

    dice: dict[str, float] | None = None
    validation_cases: int = 0
    steps: int | None = None


class ValidationSummary(msgspec.Struct):
    """nnU-Net's ``summary.json``. The model hub replaces ``metric_per_case`` by ``num_cases`` for private data."""

    mean: dict[str, dict[str, float]]
    foreground_mean: dict[str, float]
    metric_per_case: list[Any] = []
    num_cases: int = 0

    @property
    def case_count(self) -> int:
        return self.num_cases or len(self.metric_per_case)


def load_fold_metadata(
    directory: ModelPath, digests: Mapping[str, str], is_final: bool, dataset: DatasetJson, plans: Mapping[str, Any]
) -> dict[str, FoldMetadata]:
    """Return the metadata by fold for the weights with ``digests``, which may be the final ones.

    Raise a UserError for a fold that was trained with other ``plans`` or labels.
    """
    exported, metadata = read_export_record(directory), {}
    for fold, digest in digests.items():
        fold_directory, sources, facts = directory / f"fold_{fold}", {}, {}
        if exported and exported.sources["weights"].get(fold) == digest:
            sources, facts = dict(exported.sources), dict(exported.facts[fold])
            if exported.format == 1 and dataset.labels.ignore is not None:  # These were sizes of sparse annotations.
                facts |= {unit: {} for unit in SIZE_UNITS}
        elif isinstance(fold_directory, Path) and (record := read_fold_record(fold_directory)):
            sources, facts = dict(record.sources), record.facts.to_json()
        if changes := Provenance(sources).find_changes({"plans": plans, "labels": dataset.get_sources()["labels"]}):
            raise UserError(
                f"{fold_directory} was trained with other {format_truncated_list(changes)} than the JSON files of its "
                "model now contain. Restore those files, or train the fold again."
            )
        results = _read_results(directory, fold, dataset.labels) if is_final else {}
        metadata[fold] = parse_schema(results | facts, FoldMetadata, directory / FOLD_RECORD_FILE)
    if len({tuple(each.revisions) for each in metadata.values() if each.revisions}) > 1:
        logger.warning("The folds of %s were trained by different revisions of its trainer.", directory)
    return metadata


def read_export_record(directory: ModelPath) -> Provenance | None:
    """Return the record of an exported model, whose facts are by fold."""
    file = directory / FOLD_RECORD_FILE
    return Provenance.parse(read_model_json(file), file) if file.exists() else None


def read_validation_summary(fold_directory: ModelPath) -> ValidationSummary | None:
    """Return nnU-Net's scores of a fold, or None if it has none or they are known to be those of previous weights."""
    file = fold_directory / "validation" / "summary.json"
    if not file.exists() or (isinstance(fold_directory, Path) and is_validation_current(fold_directory) is False):
        return None
    return msgspec.convert(read_model_json(file), ValidationSummary)


def merge_size_ranges(folds: Iterable[FoldFacts], unit: str) -> dict[str, tuple[float, float]]:
    """Return, by label name, the minimum and maximum size in any training case that contains the label."""
    ranges: dict[str, tuple[float, float]] = {}
    for fold in folds:
        for name, (minimum, maximum) in getattr(fold, unit).items():
            low, high = ranges.get(name, (minimum, maximum))
            ranges[name] = min(low, minimum), max(high, maximum)
    return ranges


def merge_validation_dice(folds: Mapping[str, FoldMetadata]) -> dict[str, float]:
    """Return the mean by label name, weighted by case count. Fold ``all`` is scored on its training cases: omit it."""
    scored = [(each.dice, each.validation_cases or 1) for fold, each in folds.items() if each.dice and fold != ALL_FOLD]
    return {
        name: sum(dice.get(name, 0) * count for dice, count in scored)
        / sum(count for dice, count in scored if name in dice)
        for name in dict.fromkeys(name for dice, _ in scored for name in dice)
    }


def _read_results(directory: ModelPath, fold: str, labels: Labels) -> dict[str, Any]:
    fold_directory, results = directory / f"fold_{fold}", dict[str, Any]()
    with suppress(*_SCORE_ERRORS):
        if summary := read_validation_summary(fold_directory):
            scores = {key: metrics["Dice"] for key, metrics in summary.mean.items()}
            results |= {"dice": _map_scores_to_labels(scores, labels), "validation_cases": summary.case_count}
        elif isinstance(directory, Path) and fold != ALL_FOLD and (scores := read_hub_dice(directory)):
            results["dice"] = _map_scores_to_labels(scores, labels)
    with suppress(*_SCORE_ERRORS):
        if (fold_directory / "run.json").exists():
            results["steps"] = msgspec.convert(read_model_json(fold_directory / "run.json")["step"], int)
    return results


def _map_scores_to_labels(scores: Mapping[str, float | None], labels: Labels) -> dict[str, float]:
    """Return the finite scores by label name. nnU-Net's keys are ``"1"`` for a value and ``"(1, 2)"`` for a region."""
    by_values = {frozenset(key.strip("()").replace(",", " ").split()): score for key, score in scores.items()}
    by_name = {name: by_values[frozenset(map(str, values))] for name, values in labels.structures.items()}
    return {name: score for name, score in by_name.items() if score is not None and math.isfinite(score)}
