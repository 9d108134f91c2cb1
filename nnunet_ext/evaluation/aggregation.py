"""Aggregates one model's scores over all cases. The cases of several training runs are pooled."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from nnunet_ext.evaluation.case_evaluation import EvaluationResults
from nnunet_ext.evaluation.metrics.froc import FALSE_POSITIVE_RATES
from nnunet_ext.evaluation.metrics.lesions import SIZE_CLASSES
from nnunet_ext.evaluation.metrics.overlap import Counts, compute_class_metrics, compute_overlap_metrics, pool_counts
from nnunet_ext.evaluation.report_inputs import ComparedModel
from nnunet_ext.evaluation.scoring import CaseScores, Scores
from nnunet_ext.evaluation.settings import METRICS
from nnunet_ext.imaging.lesions import get_organ_values

AVERAGED_METRICS = (*METRICS, "voe", "rvd", "mean_iou", "pixel_accuracy", "mean_pixel_accuracy")


def get_score_matrix(model: ComparedModel, results: EvaluationResults, label: str, metric: str) -> np.ndarray:
    """Return the scores with shape (runs, cases), with NaN where the label is in neither mask."""
    return np.array([[case[label][metric] for case in results.scores[run].values()] for run in model.runs])


def get_paired_scores(model: ComparedModel, results: EvaluationResults, label: str | None, metric: str) -> np.ndarray:
    """Return the scores with shape (runs, cases), with NaN where the reference lacks the label.

    All models therefore have values for the same cases. If ``label`` is None, each case has the mean over the labels of
    its reference.
    """

    def get_case_score(case: CaseScores) -> float:
        rows = case.rows.values() if label is None else [case[label]]
        return _compute_mean([row[metric] for row in rows if row["tp"] + row["fn"]])

    return np.array([[get_case_score(case) for case in results.scores[run].values()] for run in model.runs])


def summarize_model(
    model: ComparedModel, results: EvaluationResults, metric: str, disjoint_labels: bool
) -> dict[str, Any]:
    """Build the entry of ``model`` in ``summary.json``. Metrics over all classes require ``disjoint_labels``."""
    cases = [case for run in model.runs for case in results.scores[run].values()]
    labels = {label: _summarize_label([case[label] for case in cases]) for label in results.names}
    for label, entry in labels.items():
        means = [_compute_mean(run) for run in get_score_matrix(model, results, label, metric).tolist()]
        entry.update(run_means=means, run_sd=_compute_sd(means))
    background = pool_counts(case.background for case in cases)
    classes = [background, *(Counts(**entry["voxels"]) for entry in labels.values())]
    froc = None
    if results.sensitivities:
        curve = np.mean([results.sensitivities[run] for run in model.runs], axis=0).tolist()
        froc = {"false_positives_per_scan": FALSE_POSITIVE_RATES, "sensitivity": curve, "cpm": _compute_mean(curve)}
    all_classes = compute_class_metrics(classes) if disjoint_labels else None
    keys = (*AVERAGED_METRICS, "global_dice")
    over_labels = {key: _compute_mean([entry["mean"][key] for entry in labels.values()]) for key in keys}
    totals = {
        error: {key: sum(entry[error][key] for entry in labels.values()) for key in ("cases", "of")}
        for error in ("false_alarms", "misses")
    }
    return {
        "title": model.title or model.name,
        "modules": dict(model.modules),
        "runs": list(model.runs),
        "mean_dice": over_labels["dice"],
        "labels": labels,
        "over_labels": {"mean": over_labels | (all_classes or {}), **totals},
        "all_classes": all_classes,
        "tumor_burden": {
            name: _summarize_burden(cases, results, name) for name in results.organs if results.organs[name]
        },
        "froc": froc,
        "cost": asdict(model.cost) if model.cost else None,
    }


def _summarize_label(rows: Sequence[Scores]) -> dict[str, Any]:
    voxels = pool_counts([int(row[field]) for field in Counts._fields] for row in rows)
    presence = [(row["tp"] + row["fn"] > 0, row["tp"] + row["fp"] > 0) for row in rows]
    values = {metric: [row[metric] for row in rows] for metric in AVERAGED_METRICS}
    pooled, false_alarm_count = compute_overlap_metrics(voxels), presence.count((False, True))
    size_groups = {"all": SIZE_CLASSES} | {size: (size,) for size in SIZE_CLASSES}
    burden_errors = [row["burden_predicted"] - row["burden_reference"] for row in rows]
    return {
        "mean": {metric: _compute_mean(scores) for metric, scores in values.items()} | {"global_dice": pooled["dice"]},
        "sd": {metric: _compute_sd(scores) for metric, scores in values.items()},
        "dice_where_present": _compute_mean(values["dice"]),
        "false_alarms": {"cases": false_alarm_count, "of": false_alarm_count + presence.count((False, False))},
        "misses": {"cases": presence.count((True, False)), "of": sum(in_reference for in_reference, _ in presence)},
        "global": pooled,
        "voxels": voxels._asdict(),
        "empty": {
            "both": presence.count((False, False)),
            "prediction_only": presence.count((True, False)),
            "reference_only": false_alarm_count,
        },
        "lesions": {group: _summarize_detection(rows, sizes) for group, sizes in size_groups.items()},
        "burden_rmse": _compute_rms(burden_errors),
    }


def _summarize_burden(cases: Sequence[CaseScores], results: EvaluationResults, organ: str) -> dict[str, float]:
    """Compare the fraction of ``organ``, with the lesions inside it, that those lesions occupy."""
    total_values = get_organ_values(results.structures, results.organs, organ)
    lesion_values = {value for name in results.organs[organ] for value in results.structures[name]}

    def compute_burden(counts: dict[int, int]) -> float:
        lesions, total = (sum(counts.get(value, 0) for value in values) for values in (lesion_values, total_values))
        return lesions / max(total, 1)

    present = [case.value_counts for case in cases if not case.value_counts[0].keys().isdisjoint(total_values)]
    reference, predicted = ([compute_burden(counts[side]) for counts in present] for side in (0, 1))
    errors = np.subtract(predicted, reference).tolist()
    return {"reference": _compute_mean(reference), "predicted": _compute_mean(predicted), "rmse": _compute_rms(errors)}


def _summarize_detection(rows: Sequence[Scores], sizes: Sequence[str]) -> dict[str, float]:
    counts = {
        count_type: sum(row[f"lesions_{count_type}_{size}"] for row in rows for size in sizes)
        for count_type in ("reference", "found", "predicted", "correct")
    }
    return {
        **counts,
        "recall": counts["found"] / counts["reference"] if counts["reference"] else math.nan,
        "precision": counts["correct"] / counts["predicted"] if counts["predicted"] else math.nan,
    }


def _compute_mean(values: Sequence[float]) -> float:
    """Return the mean, ignoring NaN."""
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan


def _compute_rms(values: Sequence[float]) -> float:
    return math.sqrt(_compute_mean([value**2 for value in values]))


def _compute_sd(values: Sequence[float]) -> float:
    """Return the sample standard deviation, ignoring NaN."""
    defined = [value for value in values if not math.isnan(value)]
    return float(np.std(defined, ddof=1)) if len(defined) > 1 else math.nan
