"""``convert folder``: masks as Slicer, planning systems and other programs save them."""

import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import encaps, uid

from nnunet_ext.imaging.dicom import only_series
from nnunet_ext.imaging.dicom_seg import write_seg
from tests.dataset_conversion.cohorts import CONTOURS, MASK, read_masks
from tests.dataset_conversion.downloads import read_dataset_json
from tests.imaging.builders import (
    assert_images_equal,
    make_box_contour,
    make_ct_slices,
    make_hounsfield_array,
    make_image,
    make_rtstruct,
    save_dicom,
    save_image,
)

LIVER, TUMOR = (MASK > 0).astype(np.uint8), (MASK == 2).astype(np.uint8)


def read_only_mask(dataset):
    (mask,) = read_masks(dataset).values()
    return sitk.GetArrayFromImage(mask)


def save_slicer(path, layers, *segments, origin="(-10,20,30)"):
    """Write a Slicer segmentation. Each segment is a name, a layer and a value. Slicer 4.10 wrote only names."""
    array, has_layers = np.stack(layers, axis=-1).astype(np.uint8), len(layers) > 1
    lines = ["NRRD0004", "type: unsigned char", f"dimension: {3 + has_layers}", "space: left-posterior-superior"]
    lines += [f"sizes: {' '.join(map(str, array.shape[::-1][not has_layers :]))}", f"space origin: {origin}"]
    lines += [f"space directions: {'none ' * has_layers}(0.5,0,0) (0,0.75,0) (0,0,2)", "encoding: raw"]
    lines += [f"kinds: {'list ' * has_layers}domain domain domain"]
    for number, segment in enumerate(segments):
        keys = ("Name", "Layer", "LabelValue")[: len(segment)]
        lines += [f"Segment{number}_{key}:={value}" for key, value in zip(keys, segment, strict=True)]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + array.tobytes())


def add_slicer_case(source, case, layers, *segments, **options):
    save_image(make_hounsfield_array(), source / case / "ct.nrrd")
    save_slicer(source / case / "Segmentation.seg.nrrd", layers, *segments, **options)


def test_convert_directory_selects_slicer_segments_by_name(source, convert):
    add_slicer_case(source, "p1", [MASK], ("Liver", 0, 1), ("Tumör", 0, 2))
    add_slicer_case(source, "p2", [np.choose(MASK, [0, 2, 1])], ("tumör", 0, 1), ("liver", 0, 2))
    add_slicer_case(source, "p3", [TUMOR, LIVER * 3, 1 - LIVER], ("Tumör", 0, 1), ("Liver", 1, 3), ("Body", 2, 1))
    add_slicer_case(source, "p4", [TUMOR, LIVER], ("Tumör",), ("Liver",))
    cropped = [layer[1:3, 1:6, 1:7] for layer in (LIVER, TUMOR)]
    add_slicer_case(source, "p5", cropped, ("Liver", 0, 1), ("Tumör", 1, 1), origin="(-9.5,20.75,32)")
    add_slicer_case(source, "p6", [MASK], ("Segment_1", 0, 1), ("Segment_2", 0, 2))
    add_slicer_case(source, "p7", [np.zeros((1, 1, 1))], ("Liver", 0, 1), ("Tumör", 1, 1))
    add_slicer_case(source, "p8", [np.zeros((1, 1, 1))], ("Segment_1", 0, 1))
    masks = read_masks(convert("--labels", "liver", "tumör"))
    assert len(masks) == 8
    for name, mask in masks.items():
        assert_images_equal(mask, make_image(MASK * (name < "p7")))


def test_convert_directory_selects_slicer_segments_by_value_only_if_names_agree(source, convert):
    add_slicer_case(source, "p1", [MASK], ("Leber", 0, 1), ("Herd", 0, 2))
    add_slicer_case(source, "p2", [np.choose(MASK, [0, 2, 1])], ("Herd", 0, 1), ("Leber", 0, 2))
    assert "'Herd' has the value 1" in convert("--labels", "liver=1", "tumor=2", fails=True)
    assert "it has: 'Leber', 'Herd'" in convert("--labels", "liver", "tumor", fails=True)
    add_slicer_case(source, "p2", [MASK], ("Leber", 0, 1), ("Herd", 0, 2))
    assert "'Leber' has the value 1" in convert("--labels", "herd=1", "leber=2", fails=True)
    assert_images_equal(read_masks(convert("--labels", "liver=1", "tumor=2"))["p2.nii.gz"], make_image(MASK))


@pytest.mark.parametrize("angle", [0, 2.5])
def test_convert_directory_pads_cropped_masks(source, convert, angle):
    full_mask = make_image(MASK, angle)
    save_image(sitk.DICOMOrient(full_mask[1:8, 1:6, 1:3], "SAR"), source / "p1_seg.nii")
    save_image(sitk.ConstantPad(full_mask[:, 1:, :], (1, 0, 0), (0, 0, 2)), source / "p2_seg.nii")
    save_image(make_image(LIVER, angle)[1:, :, :4], source / "p3" / "liver.nii")
    save_image(make_image(TUMOR, angle)[3:5, 2:4, 2:3], source / "p3" / "tumor.nii")
    for scan in ("p1.nii", "p2.nii", "p3/ct.nii"):
        save_image(make_image(make_hounsfield_array(), angle), source / scan)
    masks = read_masks(convert("--labels", "liver", "tumor"))
    assert len(masks) == 3
    for mask in masks.values():
        assert_images_equal(mask, full_mask)


def test_convert_directory_rejects_misaligned_crops(source, convert):
    origins = {"between": (-9.75, 20, 30), "beyond": (-8, 20, 30), "moved": (-9.5, 20, 30)}
    for case, origin in origins.items():
        mask = make_image(MASK if case == "moved" else MASK[:4])
        mask.SetOrigin(origin)
        save_image(mask, source / f"{case}_seg.nii")
        save_image(make_hounsfield_array(), source / f"{case}.nii")
    save_image(sitk.GetImageFromArray(make_hounsfield_array()), source / "headless.nii")
    save_image(sitk.GetImageFromArray(MASK[::2, ::2, ::2]), source / "headless_seg.nii")
    output = convert("--labels", "liver", "tumor", fails=True)
    assert all(f"{case}_seg.nii is not aligned" in output for case in ("between", "moved", "headless"))
    assert "beyond_seg.nii has labels outside its scan" in output


def test_convert_directory_selects_value_ranges(source, convert):
    values = (np.arange(MASK.size) % 118).reshape(MASK.shape).astype(np.uint8)
    save_image(make_hounsfield_array(), source / "p1.nii")
    save_image(values, source / "p1_total_seg.nii")
    assert "contains the value 101" in convert("--labels", "liver=5", "ribs=92-100", "background=1-91", fails=True)
    dataset = convert("--labels", "liver=5", "ribs=92-115,117", "background=*")
    np.testing.assert_array_equal(read_only_mask(dataset), (values == 5) + 2 * np.isin(values, [*range(92, 116), 117]))


@pytest.mark.parametrize(
    ("label", "expected_error"), [("liver", "Specify the values of each"), ("liver=Liver", "no label has a value")]
)
def test_convert_directory_rejects_ambiguous_labels_with_catch_all_background(source, convert, label, expected_error):
    save_image(make_hounsfield_array(), source / "p1.nii")
    save_image(MASK, source / "p1_seg.nii")
    assert expected_error in convert("--labels", label, "background=*", fails=True)


def test_convert_directory_requires_allow_empty_for_case_without_structures(source, convert):
    body = {"Body": [make_box_contour(0, 9, 0, 7, 2)]}
    for number, structures in enumerate([{**CONTOURS, **body}, body, {"Liver": [], **body}, {"Liver": []}]):
        slices = make_ct_slices(PatientID=str(number))
        save_dicom([*slices, make_rtstruct(slices, structures)], source / str(number))
    labels = ("--labels", "liver", "background=*")
    assert convert(*labels, fails=True).count("has none of the requested structures") == 3
    assert "1 cases of 1 patients" in convert(*labels, "--skip-unpaired", "--dry-run")
    masks = read_masks(convert(*labels, "--allow-empty")).values()
    assert sorted(sitk.GetArrayViewFromImage(mask).sum() for mask in masks) == [0, 0, 0, LIVER.sum()]


def convert_contours(source, convert, contours, contour_types=(), shape=(24, 7, 9)):
    slices = make_ct_slices(make_hounsfield_array(shape))
    structures = make_rtstruct(slices, {"a": contours})
    for contour, variant in zip(structures.ROIContourSequence[0].ContourSequence, contour_types, strict=False):
        contour.ContourGeometricType = variant
    save_dicom([*slices, structures], source)
    return read_only_mask(convert("--labels", "a"))


@pytest.mark.filterwarnings("ignore:The value length")
def test_convert_directory_fills_interpolated_contours_and_skips_open_ones(source, convert):
    contour_types = ["CLOSED_PLANAR", "INTERPOLATED_PLANAR", "INTERPOLATED_PLANAR", "OPEN_PLANAR"]
    mask = convert_contours(
        source, convert, [make_box_contour(1, 4, 1, 5, z) for z in range(4)], contour_types, (5, 7, 9)
    )
    assert mask.sum(axis=(1, 2)).tolist() == [12, 12, 12, 0, 0]


@pytest.mark.parametrize(
    ("depths", "expected"),
    [
        ([0, 2, 4, 6, 9], range(10)),
        ([3, 9, 15, 21], range(3, 22)),
        ([4, 7], range(4, 8)),
        ([*range(10), 11, 13, 15], range(16)),
        ([-6, -3, 3, 6], range(7)),
        (range(-3, 4), range(4)),
        (range(20, 30), range(20, 24)),
        ([1.4, 2.4, 3.4], [1, 2, 3]),
        (np.arange(2, 5.1, 0.5), range(2, 6)),
        ([2, 3, 5, 6], [2, 3, 5, 6]),
        ([2, 3, 4, 7], [2, 3, 4, 7]),
        ([2, 12], [2, 12]),
        ([0, 2, 4, 16, 18, 20], [*range(5), *range(16, 21)]),
    ],
    ids=str,
)
def test_convert_directory_interpolates_skipped_slices_but_not_separate_lesions(source, convert, depths, expected):
    column = np.zeros((24, 7, 9), np.uint8)
    column[list(expected), 1:5, 1:4] = 1
    np.testing.assert_array_equal(
        convert_contours(source, convert, [make_box_contour(1, 4, 1, 5, z) for z in depths]), column
    )


def test_convert_directory_interpolates_gaps_by_shape(source, convert):
    """An oblique cone, drawn on every fourth slice. Copies of the nearest contour would be up to 2 mm off."""

    def make_circle(z):
        angles = np.linspace(0, 2 * np.pi, 60, endpoint=False)
        return [
            ((10 + z / 3 + (3 + z / 2) * np.cos(a)) / 0.5, (15 + (3 + z / 2) * np.sin(a)) / 0.75, z) for a in angles
        ]

    mask = convert_contours(source, convert, [make_circle(z) for z in range(0, 13, 4)], shape=(13, 40, 56)) > 0
    z, y, x = np.ogrid[:13, :40, :56]
    depth_mm = 3 + z / 2 - np.hypot(x * 0.5 - 10 - z / 3, y * 0.75 - 15)
    assert np.abs(depth_mm[mask != (depth_mm > 0)]).max() < 0.5


def test_convert_directory_interpolates_thin_oblique_structure(source, convert):
    mask = convert_contours(source, convert, [make_box_contour(z, z + 1, 2, 3, z) for z in (0, 3, 6)], shape=(7, 7, 9))
    assert mask.sum(axis=(1, 2)).tolist() == [1] * 7


@pytest.mark.parametrize(("slices", "expected"), [([0, 2, 4, 7], range(8)), ([0, 1, 2, 4, 6, 8], [0, 1, 2, 4, 6, 8])])
def test_convert_directory_interpolates_seg_only_if_all_sections_are_isolated(source, convert, slices, expected):
    mask = np.zeros((9, 7, 9), np.uint8)
    mask[slices, 2:5, 2:5] = 1
    write_seg(
        make_image(mask),
        only_series(save_dicom(make_ct_slices(make_hounsfield_array(mask.shape)), source)),
        {"a": 1},
        source / "seg",
    )
    assert np.flatnonzero(read_only_mask(convert("--labels", "a")).any(axis=(1, 2))).tolist() == list(expected)


def encode_rle(data):
    return np.array([1, 64] + [0] * 14, "<u4").tobytes() + imagecodecs.packbits_encode(data.tobytes())


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.RLELossless, lambda frame: encode_rle(np.packbits(frame, bitorder="little"))),
        (uid.RLELossless, lambda frame: encode_rle(np.packbits(frame, axis=1, bitorder="little"))),
        (uid.RLELossless, encode_rle),
        ("1.2.840.10008.1.2.8.1", lambda frame: zlib.compress(np.packbits(frame, bitorder="little"))[2:-4]),
    ],
    ids=["bits", "bits by row", "bytes", "deflated"],
)
def test_convert_directory_decodes_compressed_one_bit_seg(source, convert, syntax, encode):
    mask = (np.random.default_rng(0).random(MASK.shape) > 0.5).astype(np.uint8)
    write_seg(make_image(mask), only_series(save_dicom(make_ct_slices(), source)), {"a": 1}, source / "seg")
    seg = pydicom.dcmread(source / "seg")
    depths = [frame.PlanePositionSequence[0].ImagePositionPatient[2] for frame in seg.PerFrameFunctionalGroupsSequence]
    seg.PixelData = encaps.encapsulate([encode(mask[round(depth - 30) // 2]) for depth in depths])
    seg["PixelData"].VR, seg["PixelData"].is_undefined_length = "OB", True
    seg.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(source / "seg", seg, implicit_vr=False, little_endian=True, force_encoding=True)
    np.testing.assert_array_equal(read_only_mask(convert("--labels", "a")), mask)


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("stored_values", "labels"),
    [
        ([0, 5, 255], ["ignore=255", "liver=5"]),
        ([0, 1, 2], ["liver", "Ignore"]),
        ([3, 1, 0], ["liver=1", "background=3", "ignore=0"]),
        ([3, 1, 9], ["ignore=*", "liver=1", "background=3"]),
        ([3, 1, 9], ["liver=1", "ignore=9", "background=*"]),
    ],
    ids=str,
)
def test_convert_directory_maps_ignore_values_to_highest_label(source, convert, stored_values, labels):
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    save_image(make_hounsfield_array(), source / "p1.nii")
    save_image(np.choose(MASK, stored_values).astype(np.uint8), source / "p1_seg.nii")
    dataset = convert("--labels", *labels)
    manager = LabelManager(read_dataset_json(dataset)["labels"], None)
    assert (manager.foreground_labels, manager.ignore_label) == ([1], 2)
    np.testing.assert_array_equal(read_only_mask(dataset), MASK)


def test_convert_directory_applies_ignore_structure_in_list_order(source, convert):
    unannotated = {"Unread": [make_box_contour(0, 9, 0, 7, 2)]}
    for number, structures in enumerate([{"Liver": CONTOURS["Liver"]} | unannotated, unannotated]):
        slices = make_ct_slices(PatientID=str(number))
        save_dicom([*slices, make_rtstruct(slices, structures)], source / str(number))
    labels = ("--labels", "ignore=Unread", "liver")
    assert convert(*labels, fails=True).count("has none of the requested structures") == 1
    expected = LIVER.copy()
    expected[2][LIVER[2] == 0] = 2
    np.testing.assert_array_equal(read_only_mask(convert(*labels, "--skip-unpaired")), expected)


def test_convert_directory_accepts_crop_with_rounded_direction_cosines(source, convert):
    array = np.zeros((2, 700, 700), np.uint8)
    array[1, 690, 5] = 1
    scan, mask = make_image(array), make_image(array)[1:, 1:, :]
    mask.SetDirection(sitk.VersorTransform((0, 0, 1), 0.001).GetMatrix())
    save_image(scan, source / "p1.nii")
    save_image(mask, source / "p1_seg.nii")
    np.testing.assert_array_equal(read_only_mask(convert("--labels", "a")), array)
