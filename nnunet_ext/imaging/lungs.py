"""Lung segmentation in chest CT, with a margin that includes nodules attached to the lung wall."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from skimage.morphology import convex_hull_image

from nnunet_ext.imaging.geometry import create_image_like, get_orientation, reorient_image
from nnunet_ext.imaging.hounsfield import check_hounsfield
from nnunet_ext.imaging.masks import find_bounding_box
from nnunet_ext.utils.errors import UserError

AIR_THRESHOLD_HU = -400
ROOM_AIR_THRESHOLD_HU = -950
COARSE_SPACING_MM = 3.0
CLOSING_RADIUS_MM = 45.0  # With the margin, this closes the concavity of a 30 mm nodule, the largest by definition.
MARGIN_MM = 6.0
_IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def lung_mask(ct: sitk.Image, name: object = "The scan") -> sitk.Image:
    """Segment the lungs, with a margin of 6 mm.

    Args:
        ct: A 3D chest CT scan in Hounsfield units, in any orientation.
        name: What error messages call the scan.

    Returns:
        A uint8 image on the grid of ``ct`` that is 1 in the lungs and their margin, and 0 elsewhere.

    Raises:
        UserError: ``ct`` is 2D, is not in Hounsfield units, or shows no lungs. An empty mask would hide every nodule.
    """
    if ct.GetDimension() != 3:
        raise UserError(f"{name} is {ct.GetDimension()}D, expected 3D for a lung mask. Pass the complete CT scan.")
    check_hounsfield(ct, name)
    oriented = reorient_image(sitk.Clamp(ct, sitk.sitkInt16, -1024, 1024), "LPS")
    factors = np.rint(COARSE_SPACING_MM / np.array(oriented.GetSpacing())).clip(1, oriented.GetSize())
    coarse = sitk.BinShrink(oriented, factors.astype(int).tolist())
    air = _find_lung_air(sitk.GetArrayFromImage(coarse))
    if not air.any():
        raise UserError(f"{name} shows no lungs. Pass a CT scan of the chest.")

    # Each lung is closed separately, since closing both at once would include the heart.
    spacing = np.array(coarse.GetSpacing()[::-1])
    is_right = np.arange(air.shape[2]) < _find_midline(air)
    depth = np.maximum(*(_compute_dilation_depth(air & side, spacing) for side in (is_right, ~is_right)))
    # Interpolating the depth, instead of a mask, gives a smooth boundary on the fine grid. The boundary is at 128.
    level_set = np.clip(128 + 16 * (depth - CLOSING_RADIUS_MM + MARGIN_MM), 0, 255).astype(np.uint8)
    field = create_image_like(level_set, coarse)
    fine = sitk.Resample(field, oriented, interpolator=sitk.sitkLinear, useNearestNeighborExtrapolator=True)
    mask = reorient_image(fine >= 128, get_orientation(ct))
    mask.CopyInformation(ct)
    return mask


def _find_lung_air(values: np.ndarray) -> np.ndarray:
    """Return the large connected components of air inside the patient. The axes are (z, y, x)."""
    air = values < AIR_THRESHOLD_HU
    body = _keep_large_components(ndimage.binary_opening(~air, _IN_PLANE), 0.2)  # The opening removes table and sheets.
    hull = np.stack([convex_hull_image(plane) if plane.any() else plane for plane in body])
    components, component_count = ndimage.label(air & hull, _IN_PLANE)

    def sum_by_component(mask: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(components[mask], None if weights is None else weights[mask], component_count + 1)

    # A component that touches the convex hull is a concavity of the skin, or a lung truncated by the field of view.
    # The lung is denser than room air, and most of its boundary is tissue.
    is_candidate = components > 0
    open_length = sum_by_component(is_candidate & ~ndimage.binary_erosion(hull, _IN_PLANE))
    boundary_length = sum_by_component(is_candidate & ~ndimage.binary_erosion(is_candidate, _IN_PLANE))
    is_dense = sum_by_component(is_candidate, values) > ROOM_AIR_THRESHOLD_HU * sum_by_component(is_candidate)
    is_internal = (open_length == 0) | (is_dense & (open_length < 0.4 * boundary_length))
    return _keep_large_components(is_candidate & is_internal[components], 0.05)


def _keep_large_components(mask: np.ndarray, min_fraction: float) -> np.ndarray:
    """Return the connected components whose volume is at least ``min_fraction`` of the largest one's."""
    components, _ = ndimage.label(mask)
    sizes = np.bincount(components[mask], minlength=1)
    return mask & (sizes >= min_fraction * sizes.max())[components]


def _find_midline(air: np.ndarray) -> int:
    """Return the index of the sagittal plane with the least air in the middle third of the lungs' width."""
    profile = air.sum((0, 1))
    first, last = np.flatnonzero(profile)[[0, -1]]
    start, stop = first + (last - first) // 3, last - (last - first) // 3 + 1
    return int(start + profile[start:stop].argmin())


def _compute_dilation_depth(lung: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return each voxel's depth in mm in ``lung`` dilated by CLOSING_RADIUS_MM. Deeper than that is the closing."""
    radii = np.minimum(np.ceil(CLOSING_RADIUS_MM / spacing).astype(int) + 1, max(lung.shape))
    padded = np.pad(lung, [(radius, radius) for radius in radii], mode="edge")  # A lung continues beyond the scan.
    if not (box := find_bounding_box(padded)):
        return np.zeros(lung.shape, np.float32)
    box = tuple(slice(max(0, side.start - radius), side.stop + radius) for side, radius in zip(box, radii, strict=True))
    dilated = ndimage.distance_transform_edt(~padded[box], spacing) <= CLOSING_RADIUS_MM
    depth = np.zeros(padded.shape, np.float32)
    depth[box] = 2 * CLOSING_RADIUS_MM if dilated.all() else ndimage.distance_transform_edt(dilated, spacing)
    return depth[tuple(slice(radius, -radius) for radius in radii)]
