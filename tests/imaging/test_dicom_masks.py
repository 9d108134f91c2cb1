"""Writing DICOM SEG, and reading SEG and RTSTRUCT."""

import contextlib

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.sr.codedict import codes

from nnunet_ext.imaging.archives import FileEntry
from nnunet_ext.imaging.dicom import only_series
from nnunet_ext.imaging.dicom.discovery import find_dicom
from nnunet_ext.imaging.dicom.structures import read_structure_names, read_structures
from nnunet_ext.imaging.dicom_seg import write_seg
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import (
    iter_corrupt_copies,
    make_box_contour,
    make_ct_slices,
    make_enhanced_ct,
    make_image,
    make_rtstruct,
    save_dicom,
)

LABELS = {"background": 0, "liver": 1, "Tumör 肝": 3}
MASK = np.random.default_rng(0).choice(np.array([0, 1, 3], np.uint8), (5, 7, 9))
MASK[1] = 0


def read_structure_masks(path, grid):
    names = read_structure_names(FileEntry(path))
    actual = {name: np.zeros(grid.size[::-1], bool) for name in names}
    for crop in read_structures(FileEntry(path), grid, names):
        actual[crop.name][crop.box] |= crop.mask
    return actual


def decode_seg_manually(path, reference):
    """Decode the segments from the file's bits and positions as the standard defines them, with each frame's source."""
    seg = pydicom.dcmread(path)
    bits = np.unpackbits(np.frombuffer(seg.PixelData, np.uint8), bitorder="little")
    frames = bits[: seg.NumberOfFrames * seg.Rows * seg.Columns].reshape(-1, seg.Rows, seg.Columns)
    shared = seg.SharedFunctionalGroupsSequence[0]
    axes = np.reshape(reference.GetDirection(), (3, 3)).T[:2].ravel()
    np.testing.assert_allclose(shared.PlaneOrientationSequence[0].ImageOrientationPatient, axes, atol=1e-5)
    measures = shared.PixelMeasuresSequence[0]
    assert [*measures.PixelSpacing, measures.SpacingBetweenSlices] == pytest.approx([0.75, 0.5, 2], abs=1e-3)
    names = {segment.SegmentNumber: segment.SegmentLabel for segment in seg.SegmentSequence}
    actual, sources = {name: np.zeros(MASK.shape, bool) for name in names.values()}, {}
    for frame, groups in zip(frames, seg.PerFrameFunctionalGroupsSequence, strict=True):
        x, y, z = reference.TransformPhysicalPointToIndex(groups.PlanePositionSequence[0].ImagePositionPatient)
        assert (x, y) == (0, 0)
        actual[names[groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber]][z] = frame
        sources[z] = groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
    return actual, sources


@pytest.mark.parametrize("angle", [0, 2.5])
def test_write_seg_stores_mask_and_refers_to_series(tmp_path, angle):
    slices, mask = make_ct_slices(angle=angle), make_image(MASK, angle)
    series = only_series(save_dicom(slices, tmp_path))
    write_seg(sitk.DICOMOrient(mask, "SAR"), series, LABELS, tmp_path / "seg.dcm")
    expected = {"liver": MASK == 1, "Tumör 肝": MASK == 3}
    actual, sources = decode_seg_manually(tmp_path / "seg.dcm", mask)
    np.testing.assert_equal(actual, expected)
    assert sources == {z: slices[z].SOPInstanceUID for z in (0, 2, 3, 4)}
    seg = pydicom.dcmread(tmp_path / "seg.dcm")
    for keyword in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert seg[keyword] == slices[0][keyword]
    np.testing.assert_equal(read_structure_masks(tmp_path / "seg.dcm", series.create_stack().grid), expected)
    inventory = find_dicom(tmp_path)
    assert (len(inventory.series), inventory.annotations[0].series_uids) == (1, {series.uid})


def test_write_seg_output_is_readable_by_gdcm(tmp_path):
    mask = make_image((np.random.default_rng(0).random((5, 8, 16)) > 0.5).astype(np.uint8))
    series = only_series(save_dicom(make_ct_slices(np.zeros((5, 8, 16))), tmp_path))
    write_seg(mask, series, {"liver": 1}, tmp_path / "seg.dcm")
    actual = sitk.Resample(sitk.ReadImage(str(tmp_path / "seg.dcm")) > 0, mask, interpolator=sitk.sitkNearestNeighbor)
    np.testing.assert_array_equal(sitk.GetArrayViewFromImage(actual), sitk.GetArrayViewFromImage(mask))


def test_write_seg_supports_regions_empty_masks_and_multi_frame_sources(tmp_path):
    series = only_series(save_dicom([make_enhanced_ct(make_ct_slices()[::-1])], tmp_path / "ct"))
    for mask in (MASK, MASK * 0):
        write_seg(make_image(mask), series, {"whole": [1, 3], "core": 3, "ignore": 4}, tmp_path / "seg.dcm")
        actual, _ = decode_seg_manually(tmp_path / "seg.dcm", make_image(mask))
        np.testing.assert_equal(actual, {"whole": mask > 0, "core": mask == 3})


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_write_seg_accepts_anonymized_and_latin1_headers(tmp_path):
    attributes = {
        "PatientSex": "U",
        "PatientBirthDate": "00000000",
        "StudyTime": "XX",
        "SpecificCharacterSet": "ISO_IR 100",
    }
    slices = make_ct_slices(**attributes)
    for dataset in slices:
        del dataset.FrameOfReferenceUID, dataset.PatientID, dataset.SliceThickness
        dataset.PatientName = "Müller"
    write_seg(make_image(MASK), only_series(save_dicom(slices, tmp_path)), LABELS, tmp_path / "seg.dcm")
    assert pydicom.dcmread(tmp_path / "seg.dcm").PatientName == "Müller"


def write_highdicom_seg(path, mask, segmentation_type):
    """Write a SEG with the segments a and b on the grid of ``mask``."""
    volume = hd.Volume(
        sitk.GetArrayFromImage(mask), Grid.from_image(mask).affine[:, [2, 1, 0, 3]], coordinate_system="PATIENT"
    )
    slices = make_ct_slices(**dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), ""))
    slices[0].StudyDate = slices[0].StudyTime = ""
    tissue = codes.SCT.Tissue
    segments = [hd.seg.SegmentDescription(n, name, tissue, tissue, "MANUAL") for n, name in enumerate("ab", 1)]
    hd.seg.Segmentation(
        slices, volume, segmentation_type, segments, hd.UID(), 1, hd.UID(), 1, "m", "m", "1", "1"
    ).save_as(path)
    return path


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PIL"])
def test_read_structures_aligns_cropped_flipped_and_sagittal_seg(tmp_path, segmentation_type, orientation):
    expected = np.zeros_like(MASK)
    expected[2:, 1:5, 3:] = MASK[2:, 1:5, 3:].clip(0, 2)
    path = write_highdicom_seg(
        tmp_path / "seg.dcm", sitk.DICOMOrient(make_image(expected)[3:, 1:5, 2:], orientation), segmentation_type
    )
    np.testing.assert_equal(
        read_structure_masks(path, Grid.from_image(make_image(MASK))), {"a": expected == 1, "b": expected == 2}
    )


def test_read_structures_rejects_seg_on_other_grid(tmp_path):
    mask = make_image(MASK.clip(0, 2))
    mask.SetSpacing((0.25, 0.75, 2))
    with pytest.raises(UserError, match="is not aligned with the grid"):
        read_structure_masks(
            write_highdicom_seg(tmp_path / "seg.dcm", mask, "BINARY"), Grid.from_image(make_image(MASK))
        )


@pytest.mark.parametrize("angle", [0, 2.5])
def test_read_structures_rasterizes_holes_islands_and_duplicate_contours(tmp_path, angle):
    contours = {
        "ring": [
            make_box_contour(1, 6, 1, 6, 2),
            make_box_contour(2, 4, 3, 4, 2),
            make_box_contour(7, 12, 0, 2, 2),
            make_box_contour(7, 12, 0, 2, 2),
            make_box_contour(0, 1, 0, 1, 4),
        ],
        "sagittal": [[(3, y, z) for y, z, _ in make_box_contour(1, 3, 0, 2, 0)]],
    }
    expected = {name: np.zeros(MASK.shape, bool) for name in contours}
    expected["ring"][2, 1:6, 1:6] = expected["ring"][2, :2, 7:] = expected["ring"][4, 0, 0] = True
    expected["ring"][2, 3, 2:4] = False
    expected["sagittal"][:2, 1:3, 3] = True
    save_dicom([make_rtstruct(make_ct_slices(), {**contours, "never drawn": []}, angle)], tmp_path)
    np.testing.assert_equal(read_structure_masks(tmp_path / "IM0", Grid.from_image(make_image(MASK, angle))), expected)


@pytest.mark.parametrize(
    ("contour", "expected_error"),
    [
        ([(1, 1, 1), (4, 1, 2), (4, 4, 3)], "oblique to"),
        (make_box_contour(1, 4, 1, 4, 9), "marks no voxel"),
        (make_box_contour(21, 24, 1, 4, 2), "marks no voxel"),
    ],
)
def test_read_structures_rejects_rtstruct_of_other_series(tmp_path, contour, expected_error):
    save_dicom([make_rtstruct(make_ct_slices(), {"a": [contour]})], tmp_path)
    with pytest.raises(UserError, match=expected_error):
        read_structure_masks(tmp_path / "IM0", Grid.from_image(make_image(np.zeros((8, 7, 9)))))


@pytest.mark.slow
def test_read_structures_rejects_truncated_and_survives_fuzzed_files(tmp_path):
    series = only_series(save_dicom(make_ct_slices(), tmp_path / "ct"))
    write_seg(make_image(MASK), series, LABELS, tmp_path / "seg")
    save_dicom(
        [make_rtstruct(make_ct_slices(), {"a": [make_box_contour(1, 4, 1, 4, 0), make_box_contour(1, 4, 1, 4, 1)]})],
        tmp_path,
    )
    for path in (tmp_path / "seg", tmp_path / "IM0"):
        original = path.read_bytes()
        for length in range(0, len(original) - 2, 53):
            path.write_bytes(original[:length])
            with pytest.raises(UserError, match="truncated"):
                read_structure_masks(path, series.create_stack().grid)
        for data in iter_corrupt_copies(original, 100, within=len(original)):
            path.write_bytes(data)
            with contextlib.suppress(UserError):
                read_structure_masks(path, series.create_stack().grid)
