"""LUNA16's detection score. Each component of a predicted mask is one mark, at its center of mass."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import cc3d
import numpy as np
import SimpleITK as sitk

from nnunet_ext.evaluation.probabilities import read_probabilities
from nnunet_ext.formats.luna16_annotations import EXCLUDED_FILE, read_findings
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.lesions import label_components
from nnunet_ext.utils.errors import UserError

FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)  # false positives per scan
MAX_MARKS = 100
_UNKNOWN_DIAMETER_MM = 10
_NO_ROWS = np.empty((0, 4))


class Findings(NamedTuple):
    """For each case, rows of x, y, z and diameter in world millimeters."""

    nodules: Mapping[str, np.ndarray]
    excluded: Mapping[str, np.ndarray]


def load_findings(cases: Collection[str], annotations: Path) -> Findings:
    """Read a table of nodules, and ``annotations_excluded.csv`` if it is in the same directory."""
    excluded = annotations.with_name(EXCLUDED_FILE)
    return Findings(_read_spheres(annotations, cases), _read_spheres(excluded, cases) if excluded.exists() else {})


def _read_spheres(file: Path, cases: Collection[str]) -> dict[str, np.ndarray]:
    spheres = {
        case: np.array(rows) for case, rows in read_findings(file, requires_diameter=False).items() if case in cases
    }
    for rows in spheres.values():
        rows[rows[:, 3] < 0, 3] = _UNKNOWN_DIAMETER_MM
    return spheres


def find_marks(prediction: sitk.Image, probabilities: Path | None) -> np.ndarray:
    """Return rows of x, y, z and score: the component's mean probability, or its volume without ``probabilities``."""
    if prediction.GetDimension() != 3:
        raise UserError("FROC requires 3D masks, got a 2D mask. Omit annotations (--annotations).")
    grid, mask = Grid.from_image(prediction), sitk.GetArrayViewFromImage(prediction) > 0
    components = label_components(mask)
    statistics = cc3d.statistics(components, no_slice_conversion=True)
    voxel_counts = statistics["voxel_counts"][1:]
    if not len(voxel_counts):
        return _NO_ROWS
    if probabilities:
        background = read_probabilities(probabilities, prediction, max_channel_count=2)[0]
        scores = np.bincount(components[mask], 1 - background[mask])[1:] / voxel_counts
    else:
        scores = voxel_counts * grid.spacing.prod()
    centers = statistics["centroids"][1:, ::-1] @ grid.affine[:3, :3].T + grid.affine[:3, 3]
    return np.column_stack([centers, scores])


def compute_froc(marks: Mapping[str, np.ndarray], findings: Findings) -> list[float]:
    """Return the sensitivity at each of ``FALSE_POSITIVE_RATES``.

    ``marks`` has an entry for every scan, and ``findings`` has at least one nodule.
    """
    hit_scores, false_positive_scores = [], []
    for case, case_marks in marks.items():
        if len(case_marks) > MAX_MARKS:  # as in the challenge, ties with the first excess mark are dropped too
            case_marks = case_marks[case_marks[:, 3] > np.sort(case_marks[:, 3])[-MAX_MARKS - 1]]
        on_nodule, on_excluded = (_is_inside(case_marks, spheres.get(case, _NO_ROWS)) for spheres in findings)
        hit_scores += [case_marks[on, 3].max() for on in on_nodule.T if on.any()]
        false_positive_scores += case_marks[~on_nodule.any(axis=1) & ~on_excluded.any(axis=1), 3].tolist()
    thresholds = np.unique([*hit_scores, *false_positive_scores, np.inf])[::-1]
    true_positives, false_positives = (
        len(s) - np.searchsorted(np.sort(s), thresholds) for s in (hit_scores, false_positive_scores)
    )
    nodules = sum(len(spheres) for spheres in findings.nodules.values())
    return np.interp(FALSE_POSITIVE_RATES, false_positives / len(marks), true_positives / nodules).tolist()


def _is_inside(marks: np.ndarray, spheres: np.ndarray) -> np.ndarray:
    return np.linalg.norm(marks[:, None, :3] - spheres[:, :3], axis=2) < spheres[:, 3] / 2
