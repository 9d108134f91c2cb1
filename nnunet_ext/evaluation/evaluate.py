"""Scores directories of predicted masks against a directory of reference masks. Imports no torch."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnunet_ext.evaluation.display_names import derive_titles
from nnunet_ext.evaluation.label_mapping import apply_label_mapping, build_label_mapping, find_unmatched_names
from nnunet_ext.evaluation.prediction_sources import PredictionSource, derive_source_names
from nnunet_ext.evaluation.report.output_directory import validate_report_directory
from nnunet_ext.evaluation.report.writer import write_report
from nnunet_ext.evaluation.report_inputs import ComparedModel, ReportInputs
from nnunet_ext.evaluation.settings import ReportSettings
from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.formats.case_files import find_images, find_masks, select_case_files
from nnunet_ext.formats.dataset_json import DatasetJson
from nnunet_ext.formats.luna16_annotations import find_annotations_file
from nnunet_ext.formats.model_names import ModelName
from nnunet_ext.formats.patient_groups import read_groups
from nnunet_ext.utils.errors import UserError, format_truncated_list
from nnunet_ext.utils.files import StrPath, expand_path, expand_paths

logger = logging.getLogger(__name__)

_MASK_DIRECTORIES = ("labelsTr", "labelsTs", "gt_segmentations")


def evaluate(
    reference: StrPath,
    predictions: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    images: StrPath | None = None,
    dataset_json: StrPath | None = None,
    groups: StrPath | None = None,
    annotations: StrPath | None = None,
    seeds: int = 1,
    names: Sequence[str] = (),
    organs: Sequence[str] | None = None,
    metric: str = ReportSettings.metric,
    tolerance: float = ReportSettings.tolerance,
    threads: int | None = None,
) -> Summary:
    """Score predicted masks, test each model against the first, and write a report.

    Args:
        reference: The directory of reference masks. In an nnU-Net dataset, it supplies the defaults of
            ``dataset_json``, ``groups`` and ``annotations``.
        predictions: One directory for each model; the first is the baseline. Each contains masks, or is an nnU-Net
            model or fold directory, whose validation masks are scored.
        output: The directory of the report.
        images: The directory of the scans, to show behind the masks.
        dataset_json: A ``dataset.json`` with the labels or regions to score.
        groups: A CSV file with the columns ``case`` and ``patient``.
        annotations: A CSV file of nodules in LUNA16's format, for FROC.
        seeds: The number of consecutive ``predictions`` that are training runs of one model.
        names: The title of each model in the report.
        organs: The labels that are organs, each as ``ORGAN`` or ``ORGAN:LESION,...``. By default they are inferred.
        metric: The metric of the significance tests.
        tolerance: The tolerance of surface Dice, in millimeters.
        threads: The number of cases in memory at a time. By default one for each core, at most 4.

    Returns:
        The content of ``summary.json``.

    Raises:
        UserError: If an argument or a mask is invalid, a prediction is missing, or the report would replace a file
            that a user wrote. Nothing is written then.
    """
    settings = ReportSettings(metric, tolerance, threads, organs)
    reference, directories, output = expand_path(reference), expand_paths(predictions), expand_path(output)
    images, dataset_json, groups, annotations = (
        expand_path(path) if path else None for path in (images, dataset_json, groups, annotations)
    )
    if seeds < 1 or not directories or len(directories) % seeds:
        raise UserError(f"seeds (--seeds) is {seeds}, which does not divide the {len(directories)} predictions.")
    if output.resolve() in {directory.resolve() for directory in (reference, *directories, images) if directory}:
        raise UserError(f"output (-o) is {output}, which is one of the inputs. Choose another directory.")
    validate_report_directory(output)
    references, sources = find_masks(reference), list(map(PredictionSource.from_directory, directories))
    notes = []
    if all(source.folds for source in sources):
        validated = {case: path for case, path in references.items() if any(case in s.masks for s in sources)}
        if 0 < len(validated) < len(references):
            notes.append(f"The folds validated on {len(validated)} of the {len(references)} reference cases.")
        references = validated or references
    if any(source.is_biased for source in sources):
        notes.append("Scores are optimistically biased: fold 'all' validates on its training cases.")

    root, dataset = Path(os.path.abspath(reference)).parent, None
    if reference.resolve().name in _MASK_DIRECTORIES and (root / "dataset.json").exists():
        dataset, annotations = DatasetJson.read(root / "dataset.json"), annotations or find_annotations_file(root)
        logger.info("Reading the labels from %s", dataset_json or dataset.file)
    scored = DatasetJson.read(dataset_json) if dataset_json else dataset
    descriptions = (scored, dataset, *(source.dataset_json for source in sources))
    patients = next((known.patients for known in descriptions if known and known.patients), {})

    runs, adjustments = {}, {}
    for name, source in zip(derive_source_names(sources), sources, strict=True):
        hint = "Predict them, or pass a reference directory with only the cases to score."
        runs[name] = select_case_files(source.masks, references, source.directory, "prediction", hint)
        if extra := [case for case in source.masks if case not in references]:
            notes.append(f"{name} has predictions without a reference, not scored: {format_truncated_list(extra)}.")
        if source.dataset_json and (target := dataset or scored):
            if mapping := build_label_mapping(source.dataset_json.labels, target.labels):
                adjustments[name] = [partial(apply_label_mapping, mapping)]
                notes.append(f"{name} has different label values, so its labels are matched by name.")
            elif others := format_truncated_list(find_unmatched_names(source.dataset_json.labels, target.labels)):
                notes.append(f"{name} has different label names, so its labels are matched by value: {others}.")
    models, shared = _group_runs(runs, seeds, names)
    inputs = ReportInputs(
        f"{root.name}/{Path(os.path.abspath(reference)).name}".lstrip("/"),
        references,
        [replace(model, adjustments=adjustments) for model in models],
        scored.labels if scored else None,
        read_groups(groups, references) if groups else patients,
        find_images(images, references) if images else {},
        annotations,
        notes,
        shared=shared,
        label_profiles=sources[0].read_label_profiles(),
    )
    return write_report(inputs, output, settings)


def _group_runs(runs: dict[str, dict[str, Path]], seeds: int, names: Sequence[str]) -> tuple[list[ComparedModel], str]:
    """Make one model of each ``seeds`` consecutive runs. Also return the sentence on what all models share."""
    groups = [list(runs)[start : start + seeds] for start in range(0, len(runs), seeds)]
    stems = [re.sub(r"_seed\d+", "", group[0]) if seeds > 1 else group[0] for group in groups]
    titles, shared = derive_titles(list(map(ModelName.parse, stems)), names)
    return [
        ComparedModel(
            group[0] + f" and {seeds - 1} more" * (seeds > 1),
            {name: runs[name] for name in group},
            title=title if len(set(titles)) == len(groups) else "",
        )
        for group, title in zip(groups, titles, strict=True)
    ], shared
