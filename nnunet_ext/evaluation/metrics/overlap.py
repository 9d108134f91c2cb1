"""Metrics that are computed from voxel counts."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Counts(NamedTuple):
    """True and false positives, false and true negatives of one label, in voxels."""

    tp: int
    fp: int
    fn: int
    tn: int


def count_voxels(reference: np.ndarray, prediction: np.ndarray, voxel_count: int | None = None) -> Counts:
    """Compare two boolean masks of equal shape. If they are crops, ``voxel_count`` is the size of the full image."""
    tp = int(np.count_nonzero(reference & prediction))
    fp, fn = int(np.count_nonzero(prediction)) - tp, int(np.count_nonzero(reference)) - tp
    return Counts(tp, fp, fn, (reference.size if voxel_count is None else voxel_count) - tp - fp - fn)


def pool_counts(counts: Iterable[Sequence[int]]) -> Counts:
    """Sum the counts of several cases."""
    return Counts(*(sum(column) for column in zip(*counts, strict=True)))


def compute_dice(reference: np.ndarray, prediction: np.ndarray) -> float:
    """Return the Dice of two boolean masks: NaN if both are empty, 0 if one is."""
    return compute_overlap_metrics(count_voxels(reference, prediction))["dice"]


def compute_overlap_metrics(counts: Counts) -> dict[str, float]:
    """Compute every overlap metric of one label against the rest.

    All are NaN for a label that is in neither mask. Otherwise a ratio of 0/0 is 1 where the masks agree and 0 where
    they do not, and RVD is NaN for a prediction without a reference.
    """
    tp, fp, fn, tn = counts

    def divide_counts(numerator: int, denominator: int) -> float:
        return numerator / denominator if denominator else float(fp == fn == 0)

    iou = divide_counts(tp, tp + fp + fn)
    metrics = {
        "dice": divide_counts(2 * tp, 2 * tp + fp + fn),
        "iou": iou,
        "precision": divide_counts(tp, tp + fp),
        "recall": divide_counts(tp, tp + fn),
        "kappa": divide_counts(2 * (tp * tn - fp * fn), (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn)),
        "voe": 1 - iou,
        "rvd": (fp - fn) / (tp + fn) if tp + fn else math.nan,
        **compute_class_metrics([counts, Counts(tn, fn, fp, tp)]),
    }
    return metrics if tp + fp + fn else dict.fromkeys(metrics, math.nan)


def compute_class_metrics(classes: Sequence[Counts]) -> dict[str, float]:
    """Compute means over disjoint classes, including the background.

    Mean IoU excludes a class that is in neither mask, and mean pixel accuracy one that is not in the reference.
    """
    ious = [c.tp / (c.tp + c.fp + c.fn) for c in classes if c.tp + c.fp + c.fn]
    recalls = [c.tp / (c.tp + c.fn) for c in classes if c.tp + c.fn]
    return {
        "mean_iou": sum(ious) / len(ious),
        "pixel_accuracy": sum(c.tp for c in classes) / sum(classes[0]),
        "mean_pixel_accuracy": sum(recalls) / len(recalls),
    }
