"""Series as hospitals export them. Geometry is checked on a sphere with known world coordinates."""

import copy
import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from nnunet_ext.imaging.dicom import only_series, read_series
from nnunet_ext.imaging.dicom.discovery import find_series
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.slice_stack import SliceStack
from tests.imaging.builders import (
    assert_images_equal,
    assert_matches_sphere,
    make_ct_slices,
    make_enhanced_ct,
    make_hounsfield_array,
    make_image,
    make_sphere_slices,
    save_dicom,
    translate_slices,
)

EVEN_DEPTHS = np.arange(0, 42, 2.0)
IRREGULAR = {
    "tilt": (EVEN_DEPTHS, 18, "tilt of 18.0 degrees"),
    "tilt the other way": (EVEN_DEPTHS - 4, -15, "tilt of 15.0 degrees"),
    "slight tilt": (np.arange(0, 90, 2.0), 0.5, "tilt of 0.5 degrees"),
    "one missing": (np.delete(EVEN_DEPTHS, 8), 0, "1 missing"),
    "two missing": (np.delete(EVEN_DEPTHS, [6, 11]), 0, "2 missing"),
    "changing spacing": ([0, 3, 6, 9, 12, 13.5, 15, 16.5, 18, 21, 24, 27, 30], 0, "1.5 to 3 mm apart"),
    "tilt and spacing": ([*np.arange(0, 20, 1.25), *np.arange(20, 40, 3.0)], 17, "resampled to 1.2 mm"),
    "one slice between": (np.sort([*EVEN_DEPTHS, 16.5]), 0, "resampled to 2 mm"),
    "one slice twice": (np.sort([*EVEN_DEPTHS, 16]), 0, "1 duplicate"),
    "two runs that overlap": ([*EVEN_DEPTHS[:10], *EVEN_DEPTHS[8:] + 0.7], 0, "resampled to 2 mm"),
}


@pytest.mark.parametrize("variant", IRREGULAR)
def test_read_series_preserves_sphere_position_and_volume(tmp_path, variant):
    depths, tilt, note = IRREGULAR[variant]
    series = only_series(save_dicom(make_sphere_slices(depths, tilt), tmp_path))
    image = read_series(series)
    assert (Grid.from_image(image).shear < 1e-5, note in series.note) == (True, True)
    assert_matches_sphere(sitk.GetArrayViewFromImage(image) > 50, Grid.from_image(image).affine)


def test_read_series_interpolates_only_the_missing_slice(tmp_path):
    slices, expected = make_ct_slices(2 * (make_hounsfield_array() // 2)), 2 * (make_hounsfield_array() // 2)
    expected[2] = (expected[1] + expected[3]) // 2
    assert_images_equal(read_series(only_series(save_dicom(slices[:2] + slices[3:], tmp_path))), make_image(expected))


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="needs dcm2niix")
def test_read_series_matches_dcm2niix_on_gantry_tilt(tmp_path):
    slices = make_sphere_slices(EVEN_DEPTHS, 18, GantryDetectorTilt=18, Manufacturer="GE MEDICAL SYSTEMS")
    for dataset in slices:
        dataset.PixelRepresentation = 1
    actual = read_series(only_series(save_dicom(slices, tmp_path / "ct")))
    subprocess.run(["dcm2niix", "-f", "a", "-o", tmp_path, tmp_path / "ct"], check=True, capture_output=True)
    expected = sitk.DICOMOrient(sitk.ReadImage(tmp_path / "a_Tilt_1.nii"), "LPS")
    np.testing.assert_allclose(
        Grid.from_image(actual).affine[:3, :3], Grid.from_image(expected).affine[:3, :3], atol=1e-3
    )
    assert_matches_sphere(sitk.GetArrayFromImage(expected) > 50, Grid.from_image(expected).affine)
    difference = sitk.GetArrayFromImage(sitk.Resample(expected, actual, sitk.Transform(), sitk.sitkLinear, -100))
    difference -= sitk.GetArrayFromImage(actual)
    assert np.abs(difference[sitk.GetArrayFromImage(actual) > -50]).max() <= 30  # half a pixel at the sphere's edge


@given(st.lists(st.integers(1, 3), min_size=1, max_size=8), st.tuples(*[st.floats(-0.6, 0.6)] * 3))
def test_slice_stack_round_trip_is_exact(gaps, slopes):
    depths = 1.5 * np.cumsum([0, 1, 1, 1, *gaps])
    stack = SliceStack((6, 5), np.array([[0.5, 0, 0], [slopes[0], 1, 0]]), np.outer(depths, [*slopes[1:], 1]))
    values = np.random.default_rng(0).integers(0, 99, (len(depths), 5, 6))
    np.testing.assert_array_equal(stack.from_grid(stack.to_grid(values)), values)


def make_two_phases(first, second):
    """Return two phases. Each argument maps a slice index to that phase's attributes."""
    early = make_ct_slices(make_hounsfield_array(seed=1))
    phases = early, make_ct_slices(make_hounsfield_array(seed=2), like=early[0])
    for phase, attributes in zip(phases, (first, second), strict=True):
        for index, dataset in enumerate(phase):
            dataset.update(attributes(index))
    return phases


def assert_two_scans(directory, second=None):
    scans = find_series(directory)
    assert [series.part for series in scans] == [1, 2]
    assert len({series.key for series in scans}) == len(scans) == 2
    assert_images_equal(read_series(scans[0]), make_image(make_hounsfield_array(seed=1)))
    assert_images_equal(read_series(scans[1]), second or make_image(make_hounsfield_array(seed=2)))


@pytest.mark.parametrize(
    "attributes",
    [
        lambda phase, index: {"EchoTime": 2.3 * phase},
        lambda phase, index: {"AcquisitionNumber": phase},
        lambda phase, index: {"ImageType": ["ORIGINAL", "PRIMARY", " MP"[phase]]},
        lambda phase, index: {"InstanceNumber": 5 * phase - index, "AcquisitionNumber": 3 * phase + index // 3},
        lambda phase, index: {"InstanceNumber": 2 * index + phase},
        lambda phase, index: {"InstanceNumber": index, "AcquisitionTime": f"10{phase}00{index}"},
    ],
)
def test_find_series_splits_phases_and_echoes(tmp_path, attributes):
    early, late = make_two_phases(lambda index: attributes(1, index), lambda index: attributes(2, index))
    assert_two_scans(save_dicom(late + early, tmp_path))


@pytest.mark.parametrize("keyword", ["AcquisitionNumber", "InstanceNumber"])
@pytest.mark.parametrize("shift", [0, 0.6])
def test_find_series_splits_phases_of_different_extent(tmp_path, keyword, shift):
    step = keyword == "InstanceNumber"
    early, late = make_two_phases(lambda index: {keyword: 1 + index * step}, lambda index: {keyword: 9 + index * step})
    second = make_image(make_hounsfield_array(seed=2)[:4])
    second.SetOrigin(np.add(second.GetOrigin(), (0, 0, shift)))
    assert_two_scans(save_dicom(early + translate_slices(late[:4], [(0, 0, shift)] * 4), tmp_path), second)


def test_find_series_splits_phases_in_multi_frame_file(tmp_path):
    early, late = make_two_phases(lambda _: {}, lambda _: {})
    assert_two_scans(save_dicom([make_enhanced_ct(early + late)], tmp_path))


def test_find_series_keeps_interleaved_acquisitions_together(tmp_path):
    slices = make_sphere_slices(np.delete(EVEN_DEPTHS, 8))
    for dataset in slices:
        dataset.AcquisitionNumber = round(dataset.ImagePositionPatient[2] / 2) % 2
    assert "1 missing" in only_series(save_dicom(slices, tmp_path)).note


CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}


@pytest.mark.parametrize("is_same_series", [False, True])
@pytest.mark.parametrize(
    ("attributes", "depths"),
    [
        (CAPTURE, (0, 0, 0)),
        (CAPTURE, (0, 2, 90)),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, (0, 2, 4)),
        ({"ImageType": ["DERIVED", "SECONDARY"]}, (500,)),
    ],
)
def test_find_series_skips_positioned_summaries(tmp_path, is_same_series, attributes, depths):
    slices = make_ct_slices()
    pages = [make_ct_slices(make_hounsfield_array((1, 4, 4)), like=slices[0])[0] for _ in depths]
    for page in translate_slices(pages, [(0, 0, depth) for depth in depths]):
        page.update(attributes | ({} if is_same_series else {"SeriesInstanceUID": "1.2.3"}))
    assert_images_equal(
        read_series(only_series(save_dicom(slices + pages, tmp_path))), make_image(make_hounsfield_array())
    )


def test_find_series_accepts_volume_of_secondary_captures(tmp_path):
    slices = make_ct_slices()
    for dataset in slices:
        dataset.update(CAPTURE)
    assert_images_equal(read_series(only_series(save_dicom(slices, tmp_path))), make_image(make_hounsfield_array()))


def test_find_series_assigns_distinct_keys_without_uids(tmp_path):
    slices = make_ct_slices(StudyInstanceUID="", SeriesInstanceUID="", PatientID="")
    for dataset in slices:
        dataset.SOPInstanceUID = ""
    other = copy.deepcopy(slices)
    for directory, number, datasets in (("a", 2, slices), ("b", 2, slices), ("b", 3, other)):
        (tmp_path / directory).mkdir(exist_ok=True)
        for index, dataset in enumerate(datasets):
            dataset.SeriesNumber, dataset.preamble = number, bytes(128)
            dataset.save_as(tmp_path / directory / f"{number}_{index}")
    keys = [series.key for series in find_series(tmp_path)]
    assert (len(set(keys)), only_series(tmp_path / "a").key) == (3, keys[0])
