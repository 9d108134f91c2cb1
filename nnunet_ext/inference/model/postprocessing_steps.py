"""Reads the post-processing that ``nnUNetv2_find_best_configuration`` determined for a model.

It is omitted only if the content of the model's files shows that it belongs to previous weights. Copying a model, or
a part of it, changes nothing.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from nnunet_ext.inference.model.allowlist import UntrustedModelError
from nnunet_ext.inference.model.files import (
    EXPORT_MARKER_FILE,
    ModelPath,
    find_fold_checkpoint,
    list_fold_names,
    read_model_json,
)
from nnunet_ext.inference.model.training_metadata import read_export_record, read_validation_summary
from nnunet_ext.upstream.checkpoint_files import FINAL_CHECKPOINT, LATEST_CHECKPOINT

logger = logging.getLogger(__name__)

POSTPROCESSING_FILE = "postprocessing.json"
_LARGEST_COMPONENT = "remove_all_but_largest_component_from_segmentation"
_CROSS_VALIDATION_PREFIX = "crossval_results_folds_"


class _StepArguments(msgspec.Struct):
    labels_or_regions: int | list[int]


class _InputScores(msgspec.Struct):
    foreground_mean: dict[str, float] = {}


class _PostprocessingFile(msgspec.Struct, omit_defaults=True):
    postprocessing_fns: list[str]
    postprocessing_kwargs: list[_StepArguments]
    input_scores: _InputScores | None = msgspec.field(default=None, name="input_folder")


def load_postprocessing(directory: ModelPath, digests: Mapping[str, str], is_final: bool) -> list[list[int]]:
    """Return the sets of labels that each keep only their largest component, for the weights with ``digests``.

    The file is that in ``directory``, or else that of the cross-validation over the most folds.
    """
    names = [child.name for child in directory.iterdir() if child.name.startswith(_CROSS_VALIDATION_PREFIX)]
    for name in [None, *sorted(names, key=lambda name: (-len(name), name))]:
        if not (file := (directory / name if name else directory) / POSTPROCESSING_FILE).exists():
            continue
        content = msgspec.convert(read_model_json(file), _PostprocessingFile)
        if unknown := set(content.postprocessing_fns) - {_LARGEST_COMPONENT}:
            raise UntrustedModelError(f"{file} names the post-processing {unknown}, expected {_LARGEST_COMPONENT}.")
        folds = name.removeprefix(_CROSS_VALIDATION_PREFIX).split("_") if name else list_fold_names(directory)
        if not name and (directory / EXPORT_MARKER_FILE).exists():
            is_current = _has_exported_weights(directory, digests)
        else:
            is_current = _matches_validations(directory, list(filter(str.isdecimal, folds)), content.input_scores)
        if is_current and (is_final or not any(_is_in_training(directory, fold) for fold in digests)):
            steps = [arguments.labels_or_regions for arguments in content.postprocessing_kwargs]
            return [step if isinstance(step, list) else [step] for step in steps]
        logger.warning("Omitting %s: it is for previous weights. nnUNetv2_find_best_configuration renews it.", file)
    return []


def serialize_postprocessing(steps: Sequence[list[int]]) -> Any:
    """Return the JSON content that ``load_postprocessing`` and ``nnUNetv2_apply_postprocessing`` read as ``steps``."""
    return msgspec.to_builtins(_PostprocessingFile([_LARGEST_COMPONENT] * len(steps), list(map(_StepArguments, steps))))


def _has_exported_weights(directory: ModelPath, digests: Mapping[str, str]) -> bool:
    if record := read_export_record(directory):
        return not record.find_changes({"weights": digests})
    # Exports of release 0.1.0 have no record, but only a training writes debug.json.
    return not any((directory / f"fold_{fold}" / "debug.json").exists() for fold in digests)


def _is_in_training(directory: ModelPath, fold: str) -> bool:
    """nnU-Net deletes the latest checkpoint when it writes the final one."""
    has_latest = find_fold_checkpoint(directory, fold, LATEST_CHECKPOINT) is not None
    return has_latest or find_fold_checkpoint(directory, fold, FINAL_CHECKPOINT) is None


def _matches_validations(directory: ModelPath, folds: Sequence[str], scores: _InputScores | None) -> bool:
    """Return False if the validations of ``folds`` are outdated, or are not those from which ``scores`` was computed.

    nnU-Net records the mean size of the masks that it evaluated, which the folds' validations must add up to.
    """
    fold_directories = [directory / f"fold_{fold}" for fold in folds]
    validated = [each for each in fold_directories if (each / "validation" / "summary.json").exists()]
    summaries = list(filter(None, map(read_validation_summary, validated)))
    if len(summaries) < len(validated):
        return False
    if not summaries or len(summaries) < len(folds) or not scores or "n_pred" not in scores.foreground_mean:
        return True
    recorded = scores.foreground_mean["n_pred"] * sum(summary.case_count for summary in summaries)
    current = sum(summary.case_count * summary.foreground_mean["n_pred"] for summary in summaries)
    return math.isclose(recorded, current, rel_tol=1e-6)
