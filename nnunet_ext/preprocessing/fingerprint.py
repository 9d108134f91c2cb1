"""nnU-Net's dataset fingerprint.

nnU-Net samples a hundred million foreground voxels and keeps them all. This takes the same samples, and counts them.
"""

from typing import Any, NamedTuple

import numpy as np

from nnunet_ext.datasets.case_preprocessing import find_nonzero_box
from nnunet_ext.datasets.raw_reader import read_raw_case
from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY
from nnunet_ext.formats.raw_dataset_index import RawCase, RawDatasetIndex
from nnunet_ext.upstream.image_readers import get_fingerprint_reader_entry
from nnunet_ext.utils.errors import UserError

FINGERPRINT_FILE = "dataset_fingerprint.json"
SAMPLE_COUNT = 10**8
_SEED, _CHUNK_SIZE = 1234, 2**22

Histogram = tuple[np.ndarray, np.ndarray]  # the distinct values, and how often each was sampled


class _CaseFingerprint(NamedTuple):
    spacing: list[float]
    shape: list[int]
    relative_size: float
    histograms: list[Histogram]


def extract_fingerprint(raw: RawDatasetIndex, reader: str) -> dict[str, Any]:
    """Return the content of ``dataset_fingerprint.json``. As from nnU-Net 2.9, the ignore label is no foreground."""

    def analyze_case(case: RawCase) -> _CaseFingerprint:
        image, mask, properties = read_raw_case(raw, case, reader)
        box, nonzero = find_nonzero_box(image)
        foreground, random = mask[0][box] > 0, np.random.RandomState(_SEED)
        if raw.labels.ignore is not None:
            foreground &= mask[0][box] != raw.labels.ignore
        sample_count = SAMPLE_COUNT // len(raw.cases)
        histograms = [_sample_histogram(channel[box][foreground], sample_count, random) for channel in image]
        spacing = list(map(float, properties["spacing"]))
        return _CaseFingerprint(spacing, list(nonzero.shape), nonzero.size / mask.size, histograms)

    cases = raw.map_cases(analyze_case, "Fingerprint").values()
    if not any(len(case.histograms[0][0]) for case in cases):
        raise UserError(f"Every mask in {raw.directory} is empty, so there is nothing to learn. Check the masks.")
    channels = zip(*(case.histograms for case in cases), strict=True)
    return {
        INTENSITY_PROPERTIES_KEY: {str(index): _compute_statistics(channel) for index, channel in enumerate(channels)},
        "median_relative_size_after_cropping": float(np.median([case.relative_size for case in cases])),
        "shapes_after_crop": [case.shape for case in cases],
        "spacings": [case.spacing for case in cases],
        **get_fingerprint_reader_entry(reader, raw.dataset_json.reader),
    }


def _sample_histogram(intensities: np.ndarray, sample_count: int, random: np.random.RandomState) -> Histogram:
    counts = np.zeros(len(intensities), np.int64)
    for start in range(0, sample_count if len(counts) else 0, _CHUNK_SIZE):
        indices = random.randint(len(counts), size=min(_CHUNK_SIZE, sample_count - start))
        counts += np.bincount(indices, minlength=len(counts))
    values, value_indices = np.unique(intensities[counts > 0].astype(np.float32), return_inverse=True)
    return values, np.bincount(value_indices, counts[counts > 0]).astype(np.int32)


def _compute_statistics(histograms: tuple[Histogram, ...]) -> dict[str, float]:
    values, counts = (np.concatenate(arrays) for arrays in zip(*histograms, strict=True))
    order = np.argsort(values)
    values, counts = values[order], counts[order]
    ends = np.cumsum(counts, dtype=np.int32)

    def compute_percentile(percent: float) -> float:
        rank = percent / 100 * (ends[-1] - 1)
        below, above = values[np.searchsorted(ends, np.array([np.floor(rank), np.ceil(rank)], np.int32), "right")]
        return float(below + float(above - below) * (rank % 1))

    mean = np.average(values, weights=counts)
    return {
        "max": float(values[-1]),
        "mean": float(mean),
        "median": compute_percentile(50),
        "min": float(values[0]),
        "percentile_00_5": compute_percentile(0.5),
        "percentile_99_5": compute_percentile(99.5),
        "std": float(np.average((values - mean) ** 2, weights=counts) ** 0.5),
    }
