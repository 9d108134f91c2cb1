import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from nnunet_ext.imaging.geometry import create_image_like
from nnunet_ext.imaging.lungs import lung_mask
from nnunet_ext.imaging.reading import read_image
from nnunet_ext.utils.errors import UserError
from tests.dataset_conversion.downloads import make_chest, to_array, to_lps_array

SCAN, LUNGS = make_chest()


def make_sphere(scan, center, radius):
    axes = zip(np.ogrid[tuple(map(slice, scan.GetSize()[::-1]))], center, scan.GetSpacing()[::-1], strict=True)
    return sum(((index - center_index) * step) ** 2 for index, center_index, step in axes) <= radius**2


def test_lung_mask_covers_lungs_and_excludes_table_bowel_and_heart():
    mask = to_array(lung_mask(SCAN)) > 0
    assert mask[LUNGS].all()
    assert ndimage.distance_transform_edt(~LUNGS, 3)[mask].max() <= 10


@pytest.mark.parametrize("center", [(20, 40, 15), (20, 62, 30), (20, 40, 70), (4, 40, 80), (29, 58, 80)])
def test_lung_mask_includes_nodule_on_wall(center):
    nodule = make_sphere(SCAN, center, 12) & LUNGS
    assert nodule.sum() > 40
    assert to_array(lung_mask(create_image_like(np.where(nodule, 30, to_array(SCAN)), SCAN)))[nodule].all()


@pytest.mark.parametrize("padding", [-3024, -1024, None])
def test_lung_mask_includes_lung_truncated_by_field_of_view(padding):
    values = to_array(SCAN)
    values[..., :19] = padding or 0
    scan = create_image_like(values, SCAN) if padding else SCAN[19:]
    assert to_array(lung_mask(scan))[..., -91:][LUNGS[..., 19:]].all()


@pytest.mark.parametrize(("orientation", "pixel_type"), [("RAS", sitk.sitkFloat32), ("SAL", sitk.sitkInt32)])
def test_lung_mask_is_independent_of_orientation_and_type(orientation, pixel_type):
    scan = SCAN[1:, 1:]
    scan.SetSpacing((1.4, 1.4, 3))
    other = sitk.DICOMOrient(sitk.Cast(scan, pixel_type), orientation)
    mask = lung_mask(other)
    assert (mask.GetOrigin(), mask.GetDirection()) == (other.GetOrigin(), other.GetDirection())
    np.testing.assert_array_equal(to_lps_array(mask), to_array(lung_mask(scan)))


@pytest.mark.parametrize(
    ("scan", "expected_error"), [(SCAN[:, :72, 3:4], "no lungs"), (SCAN + 1024, "Hounsfield"), (SCAN[:, :, 20], "2D")]
)
def test_lung_mask_rejects_other_than_chest_ct(scan, expected_error):
    with pytest.raises(UserError, match=expected_error):
        lung_mask(scan)


@pytest.mark.parametrize(("patient", "seeds"), [("0001", [(260, 150), (300, 350)]), ("0002", [(260, 170), (260, 340)])])
def test_lung_mask_includes_wall_nodules_in_real_lungs(real_data, patient, seeds):
    scan = read_image(real_data / "lidc" / "dicom" / f"LIDC-IDRI-{patient}")
    values = to_array(scan)
    components, _ = ndimage.label(values < -500)
    lungs = np.isin(components, [np.median(components[6, y - 5 : y + 6, x - 5 : x + 6]) for y, x in seeds])
    assert 0.1 < lungs.mean() < 0.3
    rows, columns = np.nonzero(lungs[6])
    for end in (rows.argmax(), columns.argmin(), columns.argmax()):
        values[make_sphere(scan, (6, rows[end], columns[end]), 12)] = 30
    mask = to_array(lung_mask(create_image_like(values, scan))) > 0
    assert mask[lungs].mean() > 0.999
    assert mask[lungs & (values == 30)].all()
    assert mask.sum() < 1.8 * lungs.sum()
