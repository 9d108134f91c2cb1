"""How often the report's 95% interval contains the true difference, and how often equal models get a verdict.

python measurements/coverage_of_intervals.py [--studies N]

Each study is simulated, with a true difference of 0. A t interval over cases is shown for comparison.
"""

import argparse

import numpy as np
from scipy import stats

from nnunet_ext.evaluation.statistics import ALPHA, compute_paired_difference

generator = np.random.default_rng(0)


def simulate_normal(patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return *generator.normal(0.85, 0.03, (2, 1, patient_count)), np.arange(patient_count)


def simulate_failures(patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Either model misses one case in ten completely."""
    model, baseline = generator.beta(17, 3, (2, 1, patient_count)) * (generator.random((2, 1, patient_count)) > 0.1)
    return model, baseline, np.arange(patient_count)


def simulate_mostly_empty(patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two cases in three lack the label, and both models score 1."""
    scores = np.where(generator.random(patient_count) < 2 / 3, 1, generator.beta(7, 3, (2, 1, patient_count)))
    return *scores, np.arange(patient_count)


def simulate_skewed(patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A little better on most cases, much worse on a few."""
    baseline = generator.normal(0.85, 0.03, (1, patient_count))
    return baseline + 0.03 - generator.exponential(0.03, patient_count), baseline, np.arange(patient_count)


def simulate_clustered(patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From 1 to 25 slices of each patient, whose scores are correlated."""
    patient_ids = np.repeat(np.arange(patient_count), generator.integers(1, 26, patient_count))
    scores = generator.normal(0.8, 0.04, (2, 1, patient_count))[..., patient_ids] + generator.normal(
        0, 0.03, (2, 1, len(patient_ids))
    )
    return *scores, patient_ids


def simulate_three_runs(patient_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Three training runs for each model, each with its own offset."""
    return *(generator.normal(0.85, 0.02, (2, 3, patient_count)) + generator.normal(0, 0.01, (2, 3, 1))), np.arange(
        patient_count
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    studies = parser.parse_args().studies
    print("| Scores | Patients | Coverage | False verdicts | Coverage of t over cases |\n|---|---|---|---|---|")
    for scenario in (
        simulate_normal,
        simulate_failures,
        simulate_mostly_empty,
        simulate_skewed,
        simulate_clustered,
        simulate_three_runs,
    ):
        for patients in (10, 40):
            outcomes = []
            for _ in range(studies):
                model, baseline, patient_ids = scenario(patients)
                result = compute_paired_difference(model, baseline, patient_ids.tolist(), resample_count=999)
                differences = model.mean(axis=0) - baseline.mean(axis=0)
                margin = (
                    stats.t.ppf(1 - ALPHA / 2, len(patient_ids) - 1) * differences.std(ddof=1) / len(patient_ids) ** 0.5
                )
                outcomes.append((result.low <= 0 <= result.high, result.p < ALPHA, abs(result.mean) <= margin))
            fractions = " | ".join(f"{fraction:.1%}" for fraction in np.mean(outcomes, axis=0))
            print(
                f"| {scenario.__name__.removeprefix('simulate_').replace('_', ' ')} | {patients} | {fractions} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
