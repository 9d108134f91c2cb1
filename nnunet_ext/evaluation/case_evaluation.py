"""Reads the masks of a report and scores them, several cases in parallel."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from nnunet_ext.evaluation.mask_io import read_label_image
from nnunet_ext.evaluation.metrics import froc
from nnunet_ext.evaluation.probabilities import get_probability_path
from nnunet_ext.evaluation.report_inputs import ReportInputs
from nnunet_ext.evaluation.scoring import CaseScores, score_case
from nnunet_ext.evaluation.settings import ReportSettings
from nnunet_ext.imaging.geometry import Grid, reorient_array
from nnunet_ext.imaging.lesions import (
    MaskStatistics,
    OrganMap,
    Structures,
    compute_mask_statistics,
    pool_mask_statistics,
    resolve_organs,
)
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.parallel import map_cases, resolve_thread_count


@dataclass(frozen=True)
class EvaluationResults:
    """``scores`` is keyed by run and then by case, in the order of the references. ``names`` is keyed by label."""

    scores: dict[str, dict[str, CaseScores]]
    names: dict[str, str]
    sensitivities: dict[str, list[float]]  # FROC by run; empty without annotated nodules
    ranking_criterion: str  # of the FROC marks: probability or volume
    structures: Structures
    organs: OrganMap


def evaluate_cases(inputs: ReportInputs, settings: ReportSettings) -> EvaluationResults:
    """Score every run on every case. A failing case stops no other, so that one error names all invalid files."""
    runs = {name: files for model in inputs.models for name, files in model.runs.items()}
    models = {name: model for model in inputs.models for name in model.runs}
    findings = froc.load_findings(inputs.references, inputs.annotations) if inputs.annotations else None
    has_nodules = bool(findings and findings.nodules)
    paths = [path for files in runs.values() for path in files.values()]
    has_probabilities = has_nodules and all(get_probability_path(path).exists() for path in paths)
    scores: dict[str, dict[str, CaseScores]] = {run: {} for run in runs}
    marks: dict[str, dict[str, np.ndarray]] = {run: {} for run in runs}
    labels, ignore = inputs.labels, inputs.labels.ignore if inputs.labels else None
    if labels:  # Rejects invalid organs before any mask is read.
        resolve_organs(labels.structures, organs=settings.organs)

    def evaluate_case(case: str) -> MaskStatistics:
        reference = read_label_image(inputs.references[case], labels)
        grid, reference_array = Grid.from_image(reference), sitk.GetArrayViewFromImage(reference)
        spacing = grid.spacing[::-1].tolist()
        for run, files in runs.items():
            prediction = models[run].read_prediction(run, case, labels, reference)
            aligned = sitk.GetArrayViewFromImage(prediction)
            aligned = reorient_array(aligned, Grid.from_image(prediction), grid, files[case])
            try:
                scores[run][case] = score_case(reference_array, aligned, spacing, labels, settings.tolerance)
            except UserError as error:
                raise UserError(f"{files[case]} against {inputs.references[case]}: {error}") from error
            if has_nodules:
                probability_path = get_probability_path(files[case]) if has_probabilities else None
                marks[run][case] = froc.find_marks(prediction, probability_path)
        structures = labels.structures if labels else _create_structures(scores[run][case].value_counts[0])
        return compute_mask_statistics(reference_array, structures, math.prod(spacing), ignore)

    threads = resolve_thread_count(settings.threads)
    footer = "No report was written."
    statistics = map_cases(evaluate_case, inputs.references, "Scoring", threads, footer, max_error_count=10)
    keys = (key for cases in scores.values() for case in cases.values() for key in case.rows)
    structures = labels.structures if labels else _create_structures(set(map(int, keys)))
    if not structures:
        raise UserError("All masks are empty, expected a label. Check the paths, or set dataset_json (-djfile).")
    return EvaluationResults(
        {run: {case: cases[case] for case in inputs.references} for run, cases in scores.items()},
        labels.names if labels else {str(value): name for name, (value,) in structures.items()},
        {run: froc.compute_froc(marks[run], findings) for run in runs} if findings and has_nodules else {},
        "probability" if has_probabilities else "volume",
        structures,
        resolve_organs(structures, inputs.label_profiles, pool_mask_statistics(statistics), settings.organs),
    )


def _create_structures(values: Iterable[int]) -> dict[str, tuple[int, ...]]:
    return {f"label {value}": (value,) for value in sorted(values)}
