import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

from nnunet_ext.imaging.geometry import align_to_reference, get_orientation, reorient_image
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import ORIENTATIONS, assert_images_equal, make_hounsfield_array, make_image

shapes = st.tuples(*[st.integers(1, 4)] * 3)
orientations = st.sampled_from(ORIENTATIONS)


@given(shapes, st.floats(0, 0.6), orientations)
def test_reorient_image_preserves_world_coordinates(shape, angle, orientation):
    image = make_image(make_hounsfield_array(shape), angle)
    reoriented = reorient_image(image, orientation)
    assert get_orientation(reoriented) == orientation
    for index in np.ndindex(image.GetSize()):
        assert (
            reoriented[reoriented.TransformPhysicalPointToIndex(image.TransformIndexToPhysicalPoint(index))]
            == image[index]
        )


@given(shapes, st.floats(0, 3), orientations)
@settings(max_examples=20)
@pytest.mark.slow
def test_align_to_reference_restores_all_48_orientations(shape, angle, orientation):
    image = sitk.DICOMOrient(make_image(make_hounsfield_array(shape), angle), orientation)
    for other in ORIENTATIONS:
        assert_images_equal(align_to_reference(sitk.DICOMOrient(image, other), image), image)


def test_align_to_reference_supports_2d_images_and_single_slices():
    plane = make_image(make_hounsfield_array((7, 9)))
    assert reorient_image(plane) is plane
    assert_images_equal(align_to_reference(sitk.PermuteAxes(plane[::-1, :], [1, 0]), plane), plane)
    assert_images_equal(align_to_reference(sitk.JoinSeries([plane]), plane), plane)
    assert_images_equal(align_to_reference(plane, sitk.JoinSeries([plane])), sitk.JoinSeries([plane]))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.SetOrigin((-9.75, 20, 30)),
        lambda image: image.SetSpacing((0.5, 0.75, 2.2)),
        lambda image: image.SetDirection((-1, 0, 0, 0, 1, 0, 0, 0, 1)),
        lambda image: make_image(make_hounsfield_array(), angle=0.1),
        lambda image: image[:, :, 1:],
        lambda image: image[:, :, 0],
    ],
)
def test_align_to_reference_rejects_other_grids(change):
    mask = make_image(make_hounsfield_array())
    other = change(mask)
    with pytest.raises(UserError, match="my mask is not aligned with the grid"):
        align_to_reference(mask if other is None else other, make_image(make_hounsfield_array()), "my mask")


def make_rotated_image(side, angle):
    image = make_image(np.zeros((2, side, side), np.uint8))
    image.SetSpacing((0.5, 0.5, 5))
    image.SetDirection(sitk.VersorTransform((0, 0, 1), angle).GetMatrix())
    image[3, side - 2, 1] = 1
    return image


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "SAL"])
@pytest.mark.parametrize(("side", "error"), [(320, 0.0012), (1024, 0.001), (64, 0.006)])
def test_align_to_reference_accepts_rounded_direction_cosines(side, error, orientation):
    reference = make_rotated_image(side, 0.05)
    mask = sitk.DICOMOrient(make_rotated_image(side, 0.05 + error), orientation)
    assert_images_equal(align_to_reference(mask, reference), reference)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda image: image.SetOrigin((-9.7, 20, 30)), "its origin is (-9.7, 20, 30) mm, expected (-10, 20, 30)"),
        (
            lambda image: image.SetSpacing((0.501, 0.5, 5)),
            "its spacing is (0.501, 0.5, 5) mm, expected (0.5, 0.5, 5)",
        ),
        (
            lambda image: image.SetDirection(make_rotated_image(9, 0.004).GetDirection()),
            "its direction cosines are (0.99999, -0.004, 0, 0.004, 0.99999, 0, 0, 0, 1), "
            "expected (1, 0, 0, 0, 1, 0, 0, 0, 1)",
        ),
    ],
)
def test_align_to_reference_reports_only_the_differing_property(change, expected):
    change(mask := make_rotated_image(320, 0))
    with pytest.raises(UserError) as caught:
        align_to_reference(mask, make_rotated_image(320, 0))
    assert f"of its reference: {expected}; corners are up to" in str(caught.value)
