"""Validation of a scan's intensity scale. A CT model turns values on another scale into a plausible but wrong mask."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunet_ext.utils.errors import UserError

_SAMPLE_COUNT = 500_000
_PADDING = -1500  # Scanners fill the corners outside their field of view with values below this.
_WATER_WITHOUT_INTERCEPT = (880, 1150)  # includes fat and soft tissue
# How far a scan's intensity range may differ from that of a training scan: its lower end, as a fraction of the width,
# and the base 2 logarithm of the ratio of the widths. Hounsfield units are absolute, while PET varies between patients.
_HOUNSFIELD_TOLERANCE, _RELATIVE_TOLERANCE = (0.05, 0.3), (0.1, 1.6)
_DUPLICATE_TOLERANCE = (0.02, 0.1)
_MIN_HOUNSFIELD_FRACTION = 0.25

ForegroundStatistics = Mapping[str, float]
"""A channel's statistics in nnU-Net's plans. They describe only the labeled voxels of the training data."""


class ScanIntensities(NamedTuple):
    """Statistics of a complete scan. ``low`` and ``high`` are percentiles 1 and 99.5, without a constant background."""

    low: float
    high: float
    is_hounsfield: bool


@dataclass(frozen=True)
class IntensityProfile:
    """A channel's training scans: whether they are in Hounsfield units, and their distinct (low, high) ranges."""

    is_hounsfield: bool
    ranges: tuple[tuple[float, float], ...]

    def accepts_scan(self, scan: ScanIntensities) -> bool:
        """Return whether both are in Hounsfield units, or ``scan`` has a range close to that of a training scan."""
        tolerance = _HOUNSFIELD_TOLERANCE if self.is_hounsfield else _RELATIVE_TOLERANCE
        return (self.is_hounsfield and scan.is_hounsfield) or _has_close_range(self.ranges, scan, tolerance)


def compute_scan_intensities(array: np.ndarray) -> ScanIntensities:
    """Compute the statistics of one channel of one scan, from its values before normalization."""
    values = sample_voxels(array)
    content = _remove_background(values)
    low, high = np.percentile(content if content.size else values, [1, 99.5]).tolist()
    return ScanIntensities(low, high, bool(_is_hounsfield_sample(values)))


def summarize_intensities(scans: Iterable[ScanIntensities]) -> IntensityProfile:
    """Return a profile that accepts each of ``scans``. It does not depend on their order, and identifies no case."""
    scans = sorted(scans)
    ranges: list[tuple[float, float]] = []
    for scan in scans:
        if not _has_close_range(ranges, scan, _DUPLICATE_TOLERANCE):
            ranges.append((scan.low, scan.high))
    hounsfield_count = sum(scan.is_hounsfield for scan in scans)
    return IntensityProfile(hounsfield_count >= _MIN_HOUNSFIELD_FRACTION * len(scans), tuple(ranges))


def check_scale(
    image: sitk.Image, foreground: ForegroundStatistics, name: object, profiles: Sequence[IntensityProfile] = ()
) -> None:
    """Raise a UserError if ``image`` is on another intensity scale than a model's training data, which need not be CT.

    The scan passes if any of ``profiles`` accepts it. For a model that has recorded none, the scale is estimated from
    the ``foreground`` statistics in its plans, which is less reliable.
    """
    array = sitk.GetArrayViewFromImage(image)
    if profiles:
        scan = compute_scan_intensities(array)
        if any(profile.accepts_scan(scan) for profile in profiles):
            return
        expects_hounsfield = all(profile.is_hounsfield for profile in profiles)
        low, high = np.median([limits for profile in profiles for limits in profile.ranges], axis=0)
    else:
        expects_hounsfield = _is_hounsfield_foreground(foreground)
        low, high = foreground["percentile_00_5"], foreground["percentile_99_5"]
        # A foreground below zero is fat or air, so the training data was certainly CT.
        requires_hounsfield = expects_hounsfield and low < -10
        is_match = not requires_hounsfield and _matches_foreground(array, foreground)
        if is_match and (expects_hounsfield or not has_air(image)):
            return
    if expects_hounsfield:
        check_hounsfield(image, name)
        return
    raise UserError(
        f"{name} has values from {array.min():.5g} to {array.max():.5g}, and the model was trained on {low:.5g} to "
        f"{high:.5g}, which are not Hounsfield units. Scale the scan as the training data was scaled."
    )


def check_hounsfield(image: sitk.Image, name: object) -> None:
    """Raise a UserError, which calls the scan ``name``, unless ``looks_like_hounsfield(image)``."""
    if not looks_like_hounsfield(image):
        array = sitk.GetArrayViewFromImage(image)
        raise UserError(
            f"{name} is not in Hounsfield units: its values run from {array.min():.5g} to {array.max():.5g}, and a CT "
            "scan has air at -1000, fat near -100 and soft tissue near 40. Pass the original CT scan, not normalized "
            "and with its rescale intercept applied."
        )


def looks_like_hounsfield(image: sitk.Image) -> bool:
    """Return whether the values are those of a complete CT scan, a crop of one, or a skull-stripped brain.

    A scan clipped to a soft-tissue window passes too. MRI, values scaled to 0-1 or 0-255, z-scores, and values whose
    rescale intercept was omitted or applied twice do not.
    """
    return _is_hounsfield_sample(sample_voxels(image))


def has_air(image: sitk.Image) -> bool:
    """Return whether a scan is certainly CT, since air at about -1000 surrounds or fills it."""
    values = sample_voxels(image)
    return _compute_fraction(values, -1100, -800) > 0.05 and _is_hounsfield_sample(values)


def sample_voxels(image: sitk.Image | np.ndarray) -> np.ndarray:
    """Return a flat float32 array of evenly spaced voxels, enough for percentiles."""
    array = np.atleast_1d(np.squeeze(sitk.GetArrayViewFromImage(image) if isinstance(image, sitk.Image) else image))
    step = max(1, int((array.size / _SAMPLE_COUNT) ** (1 / array.ndim)))
    return array[(slice(None, None, step),) * array.ndim].astype(np.float32).ravel()


def _remove_background(values: np.ndarray) -> np.ndarray:
    return values[values > values.min()]


def _has_close_range(
    ranges: Sequence[tuple[float, float]], scan: ScanIntensities, tolerance: tuple[float, float]
) -> bool:
    lows, highs = np.reshape(ranges, (-1, 2)).T
    narrower, wider = np.sort(np.broadcast_arrays(highs - lows, scan.high - scan.low), axis=0)
    return bool(((np.abs(lows - scan.low) <= tolerance[0] * narrower) & (wider <= 2 ** tolerance[1] * narrower)).any())


def _is_hounsfield_sample(sample: np.ndarray) -> bool:
    values = sample[sample > _PADDING]
    if _is_missing_intercept(values):
        return False

    def get_fraction(low: float = -np.inf, high: float = np.inf) -> float:
        return _compute_fraction(values, low, high)

    if get_fraction(high=-500) > 0.001:  # air
        is_lung = get_fraction(-950, -500) > 0.2 and get_fraction(high=-1060) < 0.02
        has_tissue = get_fraction(-200, 300) > max(0.01, get_fraction(300) / 10)
        return (has_tissue or is_lung) and len(np.unique(sample[sample <= _PADDING])) < 100
    if get_fraction(-500, -10) > 0.01:  # fat
        # A large fraction of bone is allowed, unless there is a background near zero, as in MRI with ringing.
        return get_fraction(30, 500) > get_fraction(500) * (1 if get_fraction(-5, 5) > 0.1 else 0.1)
    unmasked_count, values = values.size, values[np.abs(values) > 0.1]
    is_brain = get_fraction(10, 60) > 0.8 and get_fraction(20, 50) > 0.6 and get_fraction(120) < 0.01
    return is_brain and values.size < 0.9 * unmasked_count


def _is_hounsfield_foreground(foreground: ForegroundStatistics) -> bool:
    """Return False if the statistics indicate z-scores, values scaled to 0-1 or 0-255, or a missing intercept."""
    low, high = foreground["percentile_00_5"], foreground["percentile_99_5"]
    is_scaled = high - low < 10 or _is_eight_bit(foreground.get("min", low), foreground.get("max", high))
    return not is_scaled and not 700 < low < high < 1400


def _matches_foreground(array: np.ndarray, foreground: ForegroundStatistics) -> bool:
    """Return whether a scan reaches the values that were labeled in training, and has few that are far higher."""
    low, high, mean = foreground["percentile_00_5"], foreground["percentile_99_5"], foreground["mean"]
    median, minimum, maximum = foreground.get("median", mean), foreground.get("min", low), foreground.get("max", high)
    values = sample_voxels(array)
    content = _remove_background(values)
    if not content.size or values.min() > median or values.max() < low + (high - low) / 20:
        return False
    if _is_eight_bit(values.min(), values.max()) and (minimum < 0 or maximum > 255):
        return False
    if _is_missing_intercept(values) and abs(median - np.mean(_WATER_WITHOUT_INTERCEPT)) > 250:
        return False
    if minimum < -10:  # The labels include fat or air, so this is CT. Only a crop of the labeled structure lacks both.
        return _compute_fraction(content, low, high) > 0.7
    # A narrow, bright range is a tissue such as bone, which every scan shows. PET's lesions have a wide range.
    if low > 100 and high < 10 * low and _compute_fraction(content, mean, np.inf) < 1e-4:
        return False
    return _compute_fraction(content, max(2 * high - low, min(maximum, 2 * high)), np.inf) < 0.1


def _is_missing_intercept(values: np.ndarray) -> bool:
    water = _compute_fraction(values, *_WATER_WITHOUT_INTERCEPT)
    has_water_peak = water > max(0.05, 0.5 * _compute_fraction(values, 500, np.inf))
    return has_water_peak and _compute_fraction(values, -1100, -500) < 0.001


def _is_eight_bit(minimum: float, maximum: float) -> bool:
    return minimum >= 0 and maximum == 255


def _compute_fraction(values: np.ndarray, low: float, high: float) -> float:
    """Return the fraction of ``values`` in the open interval from ``low`` to ``high``."""
    return np.count_nonzero((values > low) & (values < high)) / max(values.size, 1)
