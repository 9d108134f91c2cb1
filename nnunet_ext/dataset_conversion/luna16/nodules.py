"""Masks of LUNA16's nodules: spheres, or the consensus of LIDC-IDRI's radiologists."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from nnunet_ext.dataset_conversion.luna16.lidc_xml import Nodule, ReadingSession
from nnunet_ext.formats.luna16_annotations import Finding
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.polygons import fill_polygons
from nnunet_ext.utils.errors import UserError

_NO_VOXELS = np.empty(0, int)

logger = logging.getLogger(__name__)


def create_nodule_mask(
    grid: Grid, findings: Sequence[Finding], sessions: Sequence[ReadingSession] | None, name: object
) -> np.ndarray:
    """Return a (z, y, x) array that is 1 in the ``findings``: the consensus of ``sessions`` if any, or else spheres."""
    mask = np.zeros(grid.size[::-1], np.uint8)
    aligned_sessions = _align_contours(grid, findings, sessions or [], name)
    for finding in findings:
        center = grid.to_indices(np.array(position := finding[:3]))
        is_inside = (center >= -0.5) & (center < np.array(grid.size) - 0.5)
        if not np.delete(is_inside, np.abs(grid.affine[2, :3]).argmax()).all():
            raise UserError(
                f"The nodule at {position} is outside the field of view of {name}. Its header and annotations.csv "
                "must both be in the published world coordinates: download them again."
            )
        voxels = _compute_consensus(grid, finding, aligned_sessions)
        if not voxels.size:
            voxels = _rasterize_sphere(grid, center, finding.diameter / 2)
            if not voxels.size:
                logger.warning("%s: the nodule at %s is above or below the scan, and is omitted.", name, position)
            elif sessions is not None:
                logger.warning("%s: no consensus contour matches the nodule at %s, so it is a sphere.", name, position)
        mask.flat[voxels] = 1
    return mask


def _rasterize_sphere(grid: Grid, center: np.ndarray, radius: float) -> np.ndarray:
    """Return the flat indices of the voxels whose centers are in the sphere, and of the voxel at its own center."""
    ranges = [
        np.arange(max(0, int(np.floor(index - extent))), min(size, int(np.ceil(index + extent)) + 1))
        for index, extent, size in zip(center, radius / grid.spacing, grid.size, strict=True)
    ]
    indices = np.stack(np.meshgrid(*ranges), axis=-1).reshape(-1, 3)
    is_inside = np.linalg.norm((indices - center) * grid.spacing, axis=1) <= radius
    is_inside |= (indices == np.floor(center + 0.5)).all(axis=1)
    return np.ravel_multi_index(indices[is_inside].T[::-1], grid.size[::-1])


def _align_contours(
    grid: Grid, findings: Sequence[Finding], sessions: Sequence[ReadingSession], name: object
) -> list[ReadingSession]:
    """Flip the contours to overlap ``findings`` most. They index the DICOM slices, which a copy may have flipped."""
    size = np.array(grid.size[:2])
    contours = [contour for session in sessions for nodule in session for contour in nodule]
    is_axial = np.abs(grid.affine[2, :3]).argmax() == 2
    if any(not is_axial or contour.points.min() < 0 or (contour.points >= size).any() for contour in contours):
        raise UserError(f"The LIDC contours do not fit the slices of {name}. Pass the scan as published, uncropped.")

    def flip_nodule(nodule: Nodule, flips: tuple[bool, ...]) -> Nodule:
        return [item._replace(points=np.where(flips, size - 1 - item.points, item.points)) for item in nodule]

    def score_flips(flips: tuple[bool, ...]) -> float:
        pairs = itertools.product(itertools.chain(*sessions), findings)
        return sum(_compute_overlap(grid, flip_nodule(nodule, flips), finding) for nodule, finding in pairs)

    best_flips = max(itertools.product((False, True), repeat=2), key=score_flips)
    return [[flip_nodule(nodule, best_flips) for nodule in session] for session in sessions]


def _compute_overlap(grid: Grid, nodule: Nodule, finding: Finding) -> float:
    """Return the sum of the radii minus the distance in mm, or 0. LUNA16 merged readers' marks by this criterion."""
    points = np.concatenate([np.c_[contour.points, np.full(len(contour.points), contour.z)] for contour in nodule])
    points[:, :2] = points[:, :2] @ grid.affine[:2, :2].T + grid.affine[:2, 3]
    low, high = points.min(axis=0), points.max(axis=0)
    radius = (high - low)[:2].mean() / 2
    return max(0.0, radius + finding.diameter / 2 - np.linalg.norm((low + high) / 2 - finding[:3]))


def _compute_consensus(grid: Grid, finding: Finding, sessions: Sequence[ReadingSession]) -> np.ndarray:
    """Return the flat indices of the voxels that at least half of the radiologists include in ``finding``."""
    votes = [_NO_VOXELS]
    for session in sessions:
        nodules = [_rasterize_nodule(grid, nodule) for nodule in session if _compute_overlap(grid, nodule, finding)]
        votes.append(np.unique(np.concatenate([_NO_VOXELS, *nodules])))
    voxels, vote_counts = np.unique(np.concatenate(votes), return_counts=True)
    return voxels[vote_counts >= len(sessions) / 2]


def _rasterize_nodule(grid: Grid, nodule: Nodule) -> np.ndarray:
    """Return the flat indices of one radiologist's nodule. A contour runs just outside it, so is itself excluded."""
    width, height, depth = grid.size
    planes: dict[int, np.ndarray] = {}
    for contour in sorted(nodule, key=lambda contour: not contour.is_included):
        z = round((contour.z - grid.affine[2, 3]) / grid.affine[2, 2])
        if 0 <= z < depth:
            area = fill_polygons([contour.points], (height, width))
            area[contour.points[:, 1], contour.points[:, 0]] = not contour.is_included
            planes.setdefault(z, np.zeros((height, width), bool))[area] = contour.is_included
    return np.concatenate([_NO_VOXELS, *(z * height * width + np.flatnonzero(plane) for z, plane in planes.items())])
