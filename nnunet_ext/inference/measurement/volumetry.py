"""The size and mean intensity of each label in a mask, and of each lesion."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Required, TypedDict

import numpy as np

from nnunet_ext.imaging.lesions import OrganMap, Structures, get_organ_values, label_components
from nnunet_ext.imaging.masks import select_labels
from nnunet_ext.inference.measurement.axes import LesionAxes, measure_axes
from nnunet_ext.inference.measurement.labeled_scan import LabeledScan

MAX_LESION_ROWS = 1000  # for each label


class VolumeRow(TypedDict, total=False):
    """A row of ``volumes.csv``. A column that does not apply has no key."""

    label: Required[str]
    voxels: Required[int]
    volume_ml: float
    area_mm2: float
    lesions: int
    largest_diameter_mm: float
    type: str
    mean_intensity: float
    total_volume_ml: float
    tumor_burden: float
    validation_dice: float
    agreement: float


class LesionRow(TypedDict, total=False):
    """A row of ``lesions.csv``. A column that does not apply has no key."""

    label: Required[str]
    lesion: Required[int]
    voxels: Required[int]
    volume_ml: float
    area_mm2: float
    diameter_mm: float
    x_mm: float
    y_mm: float
    z_mm: float
    long_axis_mm: float
    short_axis_mm: float
    slice: int
    mean_intensity: float


class Measurements(NamedTuple):
    """The result of ``measure``.

    Attributes:
        volumes: For each label, a dictionary with the columns of ``volumes.csv`` that apply to it.
        lesions: For each lesion, a dictionary with the columns of ``lesions.csv`` that apply to it.
    """

    volumes: list[VolumeRow]
    lesions: list[LesionRow]


class _ValueStatistics(NamedTuple):
    """Arrays indexed by mask value. The last three have the further axis (z, y, x)."""

    counts: np.ndarray
    intensity_sums: np.ndarray
    index_sums: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def get_box(self, values: Sequence[int]) -> tuple[slice, ...]:
        return tuple(map(slice, self.starts[list(values)].min(axis=0), self.stops[list(values)].max(axis=0)))


def measure_mask(scan: LabeledScan, structures: Structures, organs: OrganMap) -> tuple[Measurements, list[LesionAxes]]:
    """Measure every label, and the largest lesions of those that are not ``organs``. Also return each lesion's axes."""
    statistics = _compute_statistics(scan.mask, scan.intensities, max(map(max, structures.values())))
    measurements, axes = Measurements([], []), list[LesionAxes]()
    for name, values in structures.items():
        row: VolumeRow = {"label": name, **_describe_values(scan, statistics, values)}  # type: ignore[typeddict-item]
        measurements.volumes.append(row)
        if name in organs:
            row["type"] = "organ"
            total = int(statistics.counts[list(get_organ_values(structures, organs, name))].sum())
            if "volume_ml" in row:
                row["total_volume_ml"] = _get_size_columns(scan, total)["volume_ml"]
            if organs[name] and total:
                lesion_values = list({value for lesion in organs[name] for value in structures[lesion]})
                row["tumor_burden"] = _round_significant(statistics.counts[lesion_values].sum() / total)
            continue
        row |= {"type": "lesion", "lesions": 0}
        if row["voxels"]:
            row["lesions"], lesions = _measure_lesions(scan, name, values, statistics.get_box(values))
            measurements.lesions.extend(lesion for lesion, _ in lesions)
            axes.extend(lesion_axes for _, lesion_axes in lesions)
            if scan.has_scale:
                row["largest_diameter_mm"] = lesions[0][0]["diameter_mm"]
    return measurements, axes


def _measure_lesions(
    scan: LabeledScan, name: str, values: Sequence[int], box: tuple[slice, ...]
) -> tuple[int, list[tuple[LesionRow, LesionAxes]]]:
    """Return the number of connected components of ``values`` in ``box``, and the measurements of the largest."""
    components = label_components(select_labels(scan.mask[box], values))
    statistics, corner = _compute_statistics(components, scan.intensities[box]), [side.start for side in box]
    largest = np.argsort(-statistics.counts[1:], kind="stable")[:MAX_LESION_ROWS] + 1
    first_number, step = scan.get_slice_number(0), scan.get_slice_number(1) - scan.get_slice_number(0)
    dimension, lesions = len(scan.grid.size), []
    for number, value in enumerate(largest, 1):
        lesion = components[statistics.get_box([value])] == value
        axes = measure_axes(lesion, scan.pixel_spacing, statistics.starts[value] + corner)
        row = {"label": name, "lesion": number, **_describe_values(scan, statistics, [value])}
        if scan.has_scale:
            centroid = (statistics.index_sums[value] / statistics.counts[value] + corner)[::-1]
            position = scan.grid.affine[:-1] @ [*centroid[:dimension], 1]
            fill_fraction = math.pi / 6 if dimension == 3 else math.pi / 4  # of a sphere or circle in its box
            size = int(statistics.counts[value]) * scan.grid.voxel_volume
            row["diameter_mm"] = round((size / fill_fraction) ** (1 / dimension), 2)
            row |= {f"{axis}_mm": round(float(position[index]), 1) for index, axis in enumerate("xyz"[:dimension])}
            row |= {"long_axis_mm": round(axes.long_length, 2), "short_axis_mm": round(axes.short_length, 2)}
        row["slice"] = first_number + step * axes.slice_index
        lesions.append((row, axes))
    return len(statistics.counts) - 1, lesions  # type: ignore[return-value]


def _compute_statistics(mask: np.ndarray, intensities: np.ndarray, max_value: int = 0) -> _ValueStatistics:
    """Accumulate over the runs of equal nonzero values along x, which are far fewer than voxels."""
    maxima = mask.max(axis=(1, 2))
    count = max(max_value, int(maxima.max())) + 1
    counts, intensity_sums, index_sums = np.zeros(count, np.int64), np.zeros(count), np.zeros((3, count))
    starts, stops = np.full((3, count), max(mask.shape), np.int32), np.zeros((3, count), np.int32)
    for index in np.flatnonzero(maxima):
        plane, is_start = mask[index], np.ones(mask.shape[1:], bool)
        np.not_equal(plane[:, 1:], plane[:, :-1], out=is_start[:, 1:])
        offsets = np.flatnonzero(is_start)
        sums = np.add.reduceat(intensities[index].ravel(), offsets, dtype=np.float64)
        columns = (plane.ravel()[offsets].astype(np.intp), np.diff(offsets, append=plane.size), sums, offsets)
        values, lengths, sums, offsets = (column[columns[0] > 0] for column in columns)
        np.add.at(counts, values, lengths)
        np.add.at(intensity_sums, values, sums)
        first = np.array([np.full_like(offsets, index), *np.divmod(offsets, plane.shape[1])], np.int32)
        last = first + np.outer([0, 0, 1], lengths - 1).astype(np.int32)
        for axis in range(3):
            np.add.at(index_sums[axis], values, (first[axis] + last[axis]) / 2 * lengths)
            np.minimum.at(starts[axis], values, first[axis])
            np.maximum.at(stops[axis], values, last[axis] + 1)
    return _ValueStatistics(counts, intensity_sums, index_sums.T, starts.T, stops.T)


def _describe_values(scan: LabeledScan, statistics: _ValueStatistics, values: Sequence[int]) -> dict[str, float]:
    columns = _get_size_columns(scan, voxel_count := int(statistics.counts[list(values)].sum()))
    if voxel_count:
        columns["mean_intensity"] = _round_significant(statistics.intensity_sums[list(values)].sum() / voxel_count)
    return columns


def _get_size_columns(scan: LabeledScan, voxel_count: int) -> dict[str, float]:
    if not scan.has_scale:
        return {"voxels": voxel_count}
    size = voxel_count * scan.grid.voxel_volume
    is_volume = len(scan.grid.size) == 3
    return {"voxels": voxel_count} | (
        {"volume_ml": round(size / 1000, 6)} if is_volume else {"area_mm2": round(size, 3)}
    )


def _round_significant(value: float) -> float:
    return float(f"{value:.6g}")
