import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_ext.imaging.reading.nibabel_images import convert_from_nibabel, convert_to_nibabel
from tests.imaging.builders import SECRET, assert_images_equal, make_hounsfield_array

AFFINE = np.array([[0, -0.75, 0, 10], [0.3, 0, 1.6, -20], [-0.4, 0, 1.2, 30], [0, 0, 0, 1]])


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image, nibabel.MGHImage])
def test_convert_from_nibabel_preserves_values_and_world_coordinates(image_class):
    array = make_hounsfield_array((9, 7, 5, 2))
    channels = convert_from_nibabel(image_class(array, AFFINE), "x")
    assert [channel[8, 2, 3] for channel in channels] == array[8, 2, 3].tolist()
    expected = nibabel.affines.apply_affine(AFFINE, (8, 2, 3)) * (-1, -1, 1)
    assert channels[1].TransformIndexToPhysicalPoint((8, 2, 3)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("shape", [(9, 7, 5), (9, 7)])
def test_convert_from_nibabel_matches_itk_on_loaded_file(tmp_path, shape):
    image = nibabel.Nifti1Image(make_hounsfield_array(shape) / 7, np.diag([2, 3, 4, 1]), dtype=np.int16)
    image.header.set_xyzt_units("micron")
    nibabel.save(image, path := tmp_path / "a.nii")
    (actual,) = convert_from_nibabel(nibabel.load(path), "x")
    assert_images_equal(sitk.Cast(actual, sitk.sitkFloat32), sitk.ReadImage(path))


def test_convert_from_nibabel_zeroes_nan_in_a_copy():
    image = nibabel.Nifti1Image(np.full((3, 4, 5), np.nan, order="F"), AFFINE)
    assert not sitk.GetArrayFromImage(convert_from_nibabel(image, "x")[0]).any()
    assert np.isnan(image.dataobj).all()


def test_convert_to_nibabel_restores_sheared_geometry_without_other_header_fields():
    affine = AFFINE.copy()
    affine[0, 2] = 0.5
    scan = nibabel.Nifti1Image(make_hounsfield_array((9, 7, 5, 1)), affine)
    scan.header["descrip"] = SECRET
    (channel,) = convert_from_nibabel(scan, "x")
    assert channel.TransformIndexToPhysicalPoint((0, 0, 4)) == pytest.approx((-12, 13.6, 34.8), abs=1e-4)
    data = convert_to_nibabel(channel > 0, scan).to_bytes()
    mask = nibabel.Nifti1Image.from_bytes(data)
    np.testing.assert_array_equal(mask.dataobj, scan.dataobj[..., 0] > 0)
    np.testing.assert_allclose(mask.affine, affine, atol=1e-6)
    assert (mask.get_data_dtype(), SECRET.encode() in data) == (np.uint8, False)
