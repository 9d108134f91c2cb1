"""Significance tests for the difference between two models: paired by case, resampled by patient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
RESAMPLE_COUNT = 9999
_SAMPLES_PER_BATCH = 2**20


class Difference(NamedTuple):
    """A model's mean minus the baseline's, its 95% interval (NaN for a single patient) and the uncorrected p-value."""

    mean: float
    low: float
    high: float
    p: float


def compute_paired_difference(
    model: np.ndarray, baseline: np.ndarray, patients: Sequence[str], resample_count: int = RESAMPLE_COUNT
) -> Difference:
    """Compare scores of shape (training runs, cases). ``patients`` has one key for each case.

    This is a symmetric studentized bootstrap of whole patients, at least as conservative as Student's t. With several
    runs, their variance is added and the degrees of freedom are Welch's. The result is deterministic.
    """
    differences = model.mean(axis=0) - baseline.mean(axis=0)
    mean = float(differences.mean())
    patient_of_case = np.unique(patients, return_inverse=True)[1]
    sizes = np.bincount(patient_of_case).astype(float)
    if len(sizes) < 2:
        return Difference(mean, math.nan, math.nan, 1.0)
    min_p_value = compute_min_p_value(int(np.count_nonzero(np.bincount(patient_of_case, differences))))

    sums = np.bincount(patient_of_case, differences - mean)
    variances = [(float(_compute_mean_and_variance(sums, sizes)[1]), len(sizes) - 1)]
    variances += [
        (runs.mean(axis=1).var(ddof=1) / len(runs), len(runs) - 1) for runs in (model, baseline) if len(runs) > 1
    ]
    variance = sum(component for component, _ in variances)
    if variance < 1e-24:
        return Difference(mean, mean, mean, min_p_value if abs(mean) > 1e-12 else 1.0)
    degrees_of_freedom = 1 / sum((component / variance) ** 2 / degrees for component, degrees in variances)

    resampled, error = _resample_t_statistics(sums, sizes, resample_count), math.sqrt(variance)
    t = abs(mean) / error
    p = max(
        min_p_value, 2 * stdtr(degrees_of_freedom, -t), (1 + np.count_nonzero(resampled >= t)) / (1 + resample_count)
    )
    margin = error * max(stdtrit(degrees_of_freedom, 1 - ALPHA / 2), np.quantile(resampled, 1 - ALPHA))
    return Difference(mean, float(mean - margin), float(mean + margin), float(p))


def compute_min_p_value(patient_count: int) -> float:
    """Return the p-value of a unanimous two-sided sign test, which is a lower bound for any paired test."""
    return min(1.0, 2.0 ** (1 - patient_count))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction, which limits the family-wise error rate to ``ALPHA``."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()


def _compute_mean_and_variance(sums: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over cases and its jackknife variance, from each patient's sum and case count (last axis)."""
    total, case_count, patient_count = (
        sums.sum(axis=-1, keepdims=True),
        sizes.sum(axis=-1, keepdims=True),
        sums.shape[-1],
    )
    return (total / case_count)[..., 0], (patient_count - 1) * ((total - sums) / (case_count - sizes)).var(axis=-1)


def _resample_t_statistics(sums: np.ndarray, sizes: np.ndarray, resample_count: int) -> np.ndarray:
    """Return the absolute t statistic of each resample of centered data, or 0 for one without variance."""
    generator, batch_size, values = np.random.default_rng(0), max(1, _SAMPLES_PER_BATCH // len(sums)), []
    for start in range(0, resample_count, batch_size):
        indices = generator.integers(len(sums), size=(min(batch_size, resample_count - start), len(sums)))
        mean, variance = _compute_mean_and_variance(sums[indices], sizes[indices])
        values.append(np.abs(mean) / np.sqrt(np.where(variance > 1e-24, variance, np.inf)))
    return np.concatenate(values)
