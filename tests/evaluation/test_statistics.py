import math

import numpy as np
import pytest
from scipy import stats

from nnunet_ext.evaluation.statistics import apply_holm_correction, compute_paired_difference


def compare_with_zero(differences, patients=None, resample_count=999):
    runs = np.atleast_2d(differences)
    return compute_paired_difference(
        runs, np.zeros_like(runs[:1]), patients or list(map(str, range(runs.shape[1]))), resample_count
    )


def test_paired_difference_matches_t_test_for_normal_data():
    differences = np.random.default_rng(0).normal(0.01, 0.1, 300)
    result, expected = compare_with_zero(differences, resample_count=9999), stats.ttest_1samp(differences, 0)
    assert result[1:3] == pytest.approx(expected.confidence_interval(), abs=5e-4)
    assert result.p == pytest.approx(expected.pvalue, abs=0.015)


def test_paired_difference_is_invariant_to_duplicate_cases():
    differences = np.random.default_rng(1).normal(0.03, 0.1, 12)
    copies = np.repeat(differences, 10)
    assert compare_with_zero(copies, [f"{n // 10:02}" for n in range(120)]) == pytest.approx(
        compare_with_zero(differences, [f"{n:02}" for n in range(12)])
    )
    assert compare_with_zero(copies).p < 0.01 < compare_with_zero(differences).p


def test_paired_difference_includes_run_variance():
    noise = np.random.default_rng(2).normal(0, 0.01, 50)
    equal_runs, different_runs = (
        compare_with_zero([noise + 0.02] * 3),
        compare_with_zero([noise - 0.02, noise + 0.02, noise + 0.06]),
    )
    assert equal_runs.mean == pytest.approx(different_runs.mean)
    assert equal_runs.p < 0.01 < 0.05 < different_runs.p
    assert different_runs.high - different_runs.mean == pytest.approx(
        stats.t.ppf(0.975, 2) * 0.04 / math.sqrt(3), rel=0.02
    )


def test_paired_difference_is_insignificant_for_few_patients():
    assert compare_with_zero([0.2, 0.2, 0.2]).p == 0.25
    assert compare_with_zero([0.2, 0.21, 0.19, 0.2, 0.2]).p >= 1 / 16
    assert compare_with_zero([0.0] * 9) == (0, 0, 0, 1)
    assert compare_with_zero([0.1, 0.3], ["a", "a"]) == pytest.approx((0.2, math.nan, math.nan, 1), nan_ok=True)


def test_paired_difference_interval_covers_clustered_cases():
    generator, covered = np.random.default_rng(3), []
    for _ in range(400):
        patients = np.repeat(np.arange(15), generator.integers(1, 12, 15))
        differences = generator.normal(0, 0.05, 15)[patients] + generator.normal(0, 0.02, len(patients))
        result = compare_with_zero(differences, list(map(str, patients)), resample_count=399)
        covered.append(result.low <= 0 <= result.high)
    assert 0.93 <= np.mean(covered) <= 0.99


def test_holm_correction_matches_reference_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert apply_holm_correction([]) == []
