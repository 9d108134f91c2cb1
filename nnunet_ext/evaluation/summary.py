"""Builds the content of ``summary.json``: scores, significance tests and their caveats."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnunet_ext import __version__
from nnunet_ext.evaluation.aggregation import get_paired_scores, summarize_model
from nnunet_ext.evaluation.case_evaluation import EvaluationResults
from nnunet_ext.evaluation.mask_io import has_physical_scale
from nnunet_ext.evaluation.report_inputs import ReportInputs
from nnunet_ext.evaluation.settings import METRICS, ReportSettings
from nnunet_ext.evaluation.statistics import (
    ALPHA,
    RESAMPLE_COUNT,
    apply_holm_correction,
    compute_min_p_value,
    compute_paired_difference,
)
from nnunet_ext.imaging.lesions import CONNECTIVITY_TEXT
from nnunet_ext.utils.errors import format_truncated_list

SUMMARY_FORMAT = 3
Summary = dict[str, Any]
SIGNIFICANT_VERDICTS, NO_DIFFERENCE, TOO_FEW = ("better", "worse"), "no detectable difference", "too few patients"
MANY_LABELS_THRESHOLD = 5  # From this label count on, one test over all labels comes first.


def build_summary(inputs: ReportInputs, results: EvaluationResults, settings: ReportSettings) -> Summary:
    patients = [f"+{inputs.patients[case]}" if case in inputs.patients else f"-{case}" for case in inputs.references]
    disjoint = not inputs.labels or all(len(values) == 1 for values in inputs.labels.regions.values())
    has_many_labels = len(results.names) >= MANY_LABELS_THRESHOLD
    compare = partial(_compare_with_baseline, inputs, results, patients, settings.metric)
    summary: Summary = {
        "format": SUMMARY_FORMAT,
        "nnunet_ext_version": __version__,
        "title": inputs.title,
        "cases": len(patients),
        "patients": len(set(patients)),
        "labels": results.names,
        "organs": results.organs,
        "metric": settings.metric,
        "surface_tolerance_mm": settings.tolerance,
        "baseline": inputs.models[0].name,
        "shared": inputs.shared,
        "setup": inputs.setup,
        "columns": list(inputs.columns),
        "many_labels": has_many_labels,
        "overall": compare([None]) if has_many_labels else [],
        "comparisons": compare(list(results.names)),
        "models": {model.name: summarize_model(model, results, settings.metric, disjoint) for model in inputs.models},
        "left_out": dict(inputs.excluded_cases),
    }
    summary["notes"] = [*inputs.notes, *_collect_caveats(inputs, results, summary)]
    summary["methods"] = " ".join([inputs.training, *_describe_scoring(summary)]).strip()
    return _replace_nan(summary)


def _compare_with_baseline(
    inputs: ReportInputs, results: EvaluationResults, patients: list[str], metric: str, labels: Sequence[str | None]
) -> list[dict[str, Any]]:
    """Test each model against the baseline on the cases whose reference has the label. None means all labels."""
    baseline, *others = inputs.models
    baseline_scores = {label: get_paired_scores(baseline, results, label, metric) for label in labels} if others else {}
    pairs = [(model, label) for model in others for label in labels if not np.isnan(baseline_scores[label]).all()]
    resample_count = max(RESAMPLE_COUNT, round(2 * len(pairs) / ALPHA))  # so that p can survive the correction
    _, higher_is_better, bound = METRICS[metric]
    entries: list[dict[str, Any]] = []
    for model, label in pairs:
        present = ~np.isnan(baseline_scores[label][0])
        scores = get_paired_scores(model, results, label, metric)[:, present], baseline_scores[label][:, present]
        keys = list(itertools.compress(patients, present))
        mean, low, high, p = compute_paired_difference(*scores, keys, resample_count)
        entries.append(
            {
                "model": model.name,
                "label": label,
                "cases": len(keys),
                "patients": len(set(keys)),
                "means": [float(model_scores.mean()) for model_scores in scores],
                "difference": mean,
                "interval": None if math.isnan(low) else [max(low, -bound), min(high, bound)],
                "p": p,
                "runs": [len(model.runs), len(baseline.runs)],
            }
        )
    min_p_values = apply_holm_correction([compute_min_p_value(entry["patients"]) for entry in entries])
    for entry, p, best in zip(
        entries, apply_holm_correction([entry["p"] for entry in entries]), min_p_values, strict=True
    ):
        direction = SIGNIFICANT_VERDICTS[(entry["difference"] > 0) != higher_is_better]
        entry.update(p_corrected=p, verdict=direction if p < ALPHA else NO_DIFFERENCE if best < ALPHA else TOO_FEW)
    return entries


def _describe_scoring(summary: Summary) -> Iterator[str]:
    yield f"Scores are means over {summary['cases']} cases of {summary['patients']} patients."
    yield "A case in which neither mask has a label is excluded from that label's means."
    if len(summary["organs"]) < len(summary["labels"]):
        yield f"A lesion is a {CONNECTIVITY_TEXT} component, and is detected if its IoU exceeds 0.5."
    if comparisons := summary["comparisons"]:
        yield (
            f"Each model was compared with {summary['models'][summary['baseline']]['title']} by "
            f"{METRICS[summary['metric']].title}, paired over the cases whose reference has the label, in a two-sided "
            f"studentized bootstrap of patients at a level of {ALPHA}."
        )
        if max(comparisons[0]["runs"]) > 1:
            yield "The variance between training runs was added."
        if len(comparisons) > 1:
            yield f"The p-values have Holm's correction for {len(comparisons)} comparisons."
    if summary["overall"]:
        yield "The overall comparisons took each case's mean over its labels, and were corrected among themselves."


def _collect_caveats(inputs: ReportInputs, results: EvaluationResults, summary: Summary) -> Iterator[str]:
    costs = {model.title or model.name: model.cost for model in inputs.models if model.cost and not model.is_ensemble}
    if len({cost.steps for cost in costs.values()}) > 1:
        lengths = "; ".join(f"{name}: {f'{c.steps:,} steps' if c.steps else 'unknown'}" for name, c in costs.items())
        yield f"Unequal training lengths ({lengths}). A difference may come from the length and not from the method."
    if len({cost.device for cost in costs.values()} - {None}) > 1:
        yield "The models ran on different devices, so their times and memory cannot be compared."
    if summary["comparisons"]:
        if any(len(model.runs) == 1 for model in inputs.models):
            yield (
                "The tests use one training run of each model. Training again with another seed may change a "
                "score by more than its interval; more runs (--seeds) add that variance."
            )
        if underpowered := [entry for entry in summary["comparisons"] if entry["verdict"] == TOO_FEW]:
            count = len(summary["comparisons"])
            required = next(n for n in itertools.count(1) if count * compute_min_p_value(n) < ALPHA)
            yield (
                f"{len(underpowered)} of {count} comparisons have too few patients to be significant, even if all of "
                f"them favored one model. This many comparisons take {required} patients with the label."
            )
        if not inputs.patients:
            yield "Each case counts as a separate patient. If some share a patient, list them in groups (--groups)."
    voxels = {label: entry["voxels"] for label, entry in summary["models"][summary["baseline"]]["labels"].items()}
    if absent := [name for label, name in results.names.items() if not voxels[label]["tp"] + voxels[label]["fn"]]:
        yield f"No reference mask has {format_truncated_list(absent)}, so only false alarms are counted for these."
    if not all(map(has_physical_scale, inputs.references.values())):
        yield "These raster images have no spacing, so all distances and sizes are in pixels, not in millimeters."
    if inputs.annotations and not results.sensitivities:
        yield f"There is no FROC: {inputs.annotations.name} lists no nodule under the name of any of these cases."
    if results.sensitivities and results.ranking_criterion == "volume":
        yield "FROC ranks the marks by volume, since not every mask has a probability file (.npz)."


def _replace_nan(value: Any) -> Any:
    """Replace NaN, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nan(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
