import io

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageDraw

from nnunet_ext.imaging.overlay import overlay_png
from nnunet_ext.imaging.palette import get_display_value, get_label_color, get_label_names
from tests.imaging.builders import ORIENTATIONS, make_hounsfield_array, make_image

SHAPE = (6, 16, 24)  # 12 mm along each axis
FIRST_COLOR = get_label_color(1)


def make_cube(z, y, x):
    array = np.zeros(SHAPE, np.uint8)
    array[z : z + 2, y : y + 4, x : x + 6] = 1
    return make_image(array)


def render_views(image, **masks):
    return np.array(Image.open(io.BytesIO(overlay_png(image, size=48, **masks))))[:48]


def find_extent(view, color):
    rows, columns = np.nonzero((view == color).all(axis=2))
    return rows.min(), rows.max() + 1, columns.min(), columns.max() + 1


def test_overlay_uses_radiological_orientation():
    """The cube is at the patient's left, front and head."""
    axial, coronal, sagittal = np.hsplit(
        render_views(make_image(make_hounsfield_array(SHAPE)), prediction=make_cube(4, 0, 18)), 3
    )
    assert find_extent(axial, FIRST_COLOR) == (0, 12, 36, 48)
    assert find_extent(coronal, FIRST_COLOR) == (0, 16, 36, 48)
    assert find_extent(sagittal, FIRST_COLOR) == (0, 16, 0, 12)
    assert len(set(axial[6, 42])) == 1  # the inside stays gray


def test_overlay_distinguishes_wrong_label():
    scan, truth = make_image(np.zeros(SHAPE, np.uint8)), make_cube(2, 0, 0)
    right, wrong = (render_views(scan, truth=truth, prediction=truth * value)[:, :48] for value in (1, 2))
    assert find_extent(right, FIRST_COLOR) == find_extent(wrong, get_label_color(2)) == (0, 12, 0, 12)
    assert find_extent(wrong, np.rint(0.4 * np.array(FIRST_COLOR))) == (3, 9, 3, 9)  # inside the line and its dark edge
    assert len({get_label_color(value) for value in range(1, 118)}) == 117


def test_overlay_text_names_case_slices_and_labels(monkeypatch):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, position, text, *style: written.append(text))
    scan = sitk.DICOMOrient(make_image(make_hounsfield_array(SHAPE)), "SRP")
    render_views(scan, prediction=make_cube(4, 0, 18) * 2, labels={"liver": [1, 2], "tumour": 2}, title="case\n7")
    captions = ["axial slice 6 of 6", "coronal slice 1 of 16", "sagittal slice 6 of 24"]
    assert written == [*captions, "case?7", "tumour"]


@pytest.mark.parametrize(("argument", "expected"), [("prediction", 5), ("truth", 1)])
def test_overlay_is_not_centered_on_predicted_single_voxel(monkeypatch, argument, expected):
    captions, array = [], np.zeros(SHAPE, np.uint8)
    array[4], array[0, 0, 0] = 1, 2
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, position, text, *style: captions.append(text))
    render_views(make_image(array), **{argument: make_image(array)})
    assert captions[0] == f"axial slice {expected} of 6"


def test_palette_gives_region_color_of_its_exclusive_value():
    regions = {"whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    assert get_label_names(regions) == {1: "whole", 2: "core", 3: "enhancing"}
    assert [get_display_value(name, regions) for name in regions] == [1, 2, 3]


@pytest.mark.parametrize(("in_air", "window", "gray"), [(2, None, 127), (5, None, 236), (5, (0, 80), 127)])
def test_overlay_window_is_given_or_follows_foreground(in_air, window, gray):
    array = np.full(SHAPE, 40, np.int16)
    array[:, :, :in_air] = -1000
    assert render_views(make_image(array), prediction=make_cube(2, 0, 0), window=window)[40, 40, 0] == gray


def test_overlay_ignores_axis_order():
    scan, mask = make_image(make_hounsfield_array(SHAPE), angle=0.2), make_cube(4, 0, 18)
    mask.CopyInformation(scan)
    expected = render_views(scan, prediction=mask)
    for orientation in ORIENTATIONS:
        np.testing.assert_array_equal(render_views(sitk.DICOMOrient(scan, orientation), prediction=mask), expected)


def test_overlay_handles_2d_and_empty_images():
    blank = make_image(np.zeros(SHAPE[1:], np.uint8))
    assert find_extent(render_views(blank, prediction=make_cube(0, 4, 6)[:, :, 0]), FIRST_COLOR) == (12, 24, 12, 24)
    np.testing.assert_array_equal(render_views(blank, truth=blank), np.zeros((48, 48, 3)))
