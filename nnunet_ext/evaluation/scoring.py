"""Computes every metric of one case from two label arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnunet_ext.evaluation.metrics.lesions import LESION_COUNTS, count_lesions
from nnunet_ext.evaluation.metrics.overlap import Counts, compute_overlap_metrics, count_voxels
from nnunet_ext.evaluation.metrics.surfaces import DISTANCE_METRICS, compute_surface_metrics
from nnunet_ext.formats.labels import Labels
from nnunet_ext.imaging.lesions import count_values
from nnunet_ext.imaging.masks import find_bounding_box, select_labels
from nnunet_ext.utils.errors import UserError

Scores = dict[str, float]
MAX_LABELS = 1000


@dataclass(frozen=True)
class CaseScores:
    """The metrics of one case. Indexing by a label's key returns its row, which has the columns of ``metrics.csv``.

    Attributes:
        rows: The rows of the labels that are in either mask.
        absent: The row of any other label, with NaN for scores.
        background: The voxel counts of the background class.
        value_counts: The voxel count of each value above 0, in the reference and in the prediction.
    """

    rows: dict[str, Scores]
    absent: Scores
    background: Counts
    value_counts: tuple[dict[int, int], dict[int, int]]

    def __getitem__(self, label: str) -> Scores:
        return self.rows.get(label, self.absent)


def score_case(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    labels: Labels | None = None,
    tolerance: float = 2.0,
) -> CaseScores:
    """Compute every metric of a predicted mask against a reference mask.

    Args:
        reference: An integer mask with two or three axes. A volume of one slice is scored as a 2D image.
        prediction: An integer mask of the same shape.
        spacing: The voxel size along each array axis, in millimeters.
        labels: The labels or regions to score, and the ignore label. By default, each value above 0 is a label.
        tolerance: The tolerance of surface Dice, in millimeters.

    Returns:
        The metrics by label. The key is the label's value as a string, or the name of a region.

    Raises:
        UserError: If the shapes or the length of ``spacing`` do not match, a mask has a value that ``labels`` lacks or
            more than 1,000 values, or the whole reference has the ignore label.
    """
    if reference.shape != prediction.shape or len(spacing) != reference.ndim:
        shapes = f"reference has shape {reference.shape}, prediction {prediction.shape} and spacing is {spacing}"
        raise UserError(f"{shapes}; expected equal shapes and one spacing for each axis.")
    if reference.ndim == 3 and 1 in reference.shape:
        flat_axis = reference.shape.index(1)
        reference, prediction = reference.squeeze(flat_axis), prediction.squeeze(flat_axis)
        spacing = [step for axis, step in enumerate(spacing) if axis != flat_axis]
    voxel_count, diagonal = reference.size, math.hypot(*np.multiply(reference.shape, spacing))
    full_reference, full_prediction = reference, prediction
    reference, prediction = _crop_to_foreground(reference, prediction)
    if labels and labels.ignore is not None:
        valid_mask = reference != labels.ignore
        voxel_count -= valid_mask.size - int(np.count_nonzero(valid_mask))
        reference, prediction = reference * valid_mask, prediction * valid_mask
        if not voxel_count:
            raise UserError("every voxel of the reference has the ignore label. Exclude this case.")

    value_counts = _count_labels(reference, "reference", labels), _count_labels(prediction, "prediction", labels)
    present = set().union(*value_counts)
    regions = labels.regions if labels else {str(value): (value,) for value in present}
    foreground = count_voxels(reference != 0, prediction != 0, voxel_count)

    def build_row(counts: Counts, surfaces: Scores, lesions: dict[str, int]) -> Scores:
        tp, fp, fn, _ = counts
        return {
            **compute_overlap_metrics(counts),
            **surfaces,
            "burden_reference": (tp + fn) / max(foreground.tp + foreground.fn, 1),
            "burden_predicted": (tp + fp) / max(foreground.tp + foreground.fp, 1),
            **counts._asdict(),
            **{column: lesions.get(column, 0) for column in LESION_COUNTS},
        }

    rows, one_is_empty = {}, {**dict.fromkeys(DISTANCE_METRICS, diagonal), "surface_dice": 0.0}
    for name, values in regions.items():
        if 0 in values:  # Such a region extends beyond the crop, in which ignored voxels were set to 0.
            annotated = full_reference != labels.ignore if labels else True
            masks = [select_labels(mask, values) & annotated for mask in (full_reference, full_prediction)]
        elif region_values := present.intersection(values):
            masks = [select_labels(mask, region_values) for mask in (reference, prediction)]
        else:
            continue
        pair = _crop_to_foreground(*masks)
        counts = count_voxels(*pair, voxel_count)
        if counts.tp + counts.fn + counts.fp:
            in_both = counts.tp + counts.fn and counts.tp + counts.fp
            surfaces = compute_surface_metrics(*pair, spacing, tolerance) if in_both else one_is_empty
            rows[name] = build_row(counts, surfaces, count_lesions(*pair, spacing))
    absent = build_row(Counts(0, 0, 0, voxel_count), dict.fromkeys((*DISTANCE_METRICS, "surface_dice"), math.nan), {})
    return CaseScores(rows, absent, Counts(*foreground[::-1]), value_counts)


def _crop_to_foreground(reference: np.ndarray, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Crop both arrays to the bounding box of their nonzero voxels, or to one voxel if there are none."""
    box = find_bounding_box(reference, prediction) or (slice(1),) * reference.ndim
    return np.ascontiguousarray(reference[box]), np.ascontiguousarray(prediction[box])


def _count_labels(mask: np.ndarray, role: str, labels: Labels | None) -> dict[int, int]:
    values = {int(value): int(count) for value, count in zip(*count_values(mask), strict=True) if value}
    if len(values) > MAX_LABELS:
        raise UserError(
            f"the {role} has {len(values)} values, expected at most {MAX_LABELS}. Is it a scan, not a mask?"
        )
    if labels and (unknown := values.keys() - set(labels.values)):
        raise UserError(
            f"the {role} has the value {min(unknown)}, which no label in {labels.file} has. "
            "Check that this is the correct dataset.json, and that the mask uses its label values."
        )
    return values
