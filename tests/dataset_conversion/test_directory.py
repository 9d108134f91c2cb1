import csv
import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases, verify_labels
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient

from nnunet_ext.dataset_conversion.directory.labels import LabelMap
from nnunet_ext.dataset_conversion.directory.pairing import match_scans_to_masks
from nnunet_ext.dataset_conversion.directory.patient_grouping import infer_patient_ids
from nnunet_ext.imaging.dicom import only_series
from nnunet_ext.imaging.dicom_seg import write_seg
from tests.dataset_conversion.cohorts import CONTOURS, MASK, read_masks, touch_files
from tests.dataset_conversion.downloads import read_dataset_json
from tests.imaging.builders import (
    SECRET,
    assert_images_equal,
    make_box_contour,
    make_ct_slices,
    make_hounsfield_array,
    make_image,
    make_rtstruct,
    save_dicom,
    save_image,
)


@pytest.mark.parametrize(
    ("scan", "masks", "case"),
    [
        ("images/p{}.nii.gz", ["labels/p{}.nii.gz"], "p{}"),
        ("imagesTr/liver_{}_0000.nii.gz", ["labelsTr/liver_{}.nii.gz"], "liver_{}"),
        ("images/case_000{}.nii", ["masks/case_000{}.nii"], "case_000{}"),
        ("volume-{}.nii", ["segmentation-{}.nii"], "{}"),
        ("case_{}/imaging.nii.gz", ["case_{}/segmentation.nii.gz"], "case_{}"),
        ("P{}/ct.NRRD", ["P{0}/p{0}.seg.nrrd"], "P{}"),
        ("p{}/venous.mha", ["p{}/mask.mha"], "p{}_venous"),
        ("Zoë, v1.{}.nii", ["Zoe\u0308, v1.{}_mask.NII.GZ"], "Zoë_v1_{}"),
        ("p{}_liver.nii", ["p{}_liver_gt.nii"], "p{}_liver"),
        ("s{}/ct.nii", ["s{}/segmentations/liver.nii", "s{}/segmentations/rib_1.nii"], "s{}"),
        ("s{}/ct.nii", ["s{}/Liver.nii"], "s{}"),
        ("s{}.nii", ["s{}_liver.nii"], "s{}"),
        ("sub-{0}/anat/sub-{0}_T1w.nii", ["derivatives/labels/sub-{0}/anat/sub-{0}_T1w_seg.nii"], "sub_{}_anat_T1w"),
    ],
)
def test_match_scans_to_masks_pairs_common_layouts(source, scan, masks, case):
    numbers = (0, 1, 2)
    touch_files(source, [name.format(number) for name in (scan, *masks) for number in numbers])
    touch_files(source, ["._p1.nii.gz", "Thumbs.db", "notes.txt"])
    cohort = match_scans_to_masks([source], LabelMap.parse(["liver"]))
    assert cohort.problems + cohort.unpaired == []
    actual = {
        cohort_case.name: [*map(str, cohort_case.scans), *(str(mask.source) for mask in cohort_case.masks)]
        for cohort_case in cohort.cases
    }
    assert actual == {case.format(n): [str(source / name.format(n)) for name in (scan, *masks)] for n in numbers}
    assert infer_patient_ids([cohort_case.scans[0] for cohort_case in cohort.cases]) == (0, 1, 2)


def test_match_scans_to_masks_supports_several_sources_and_mask_paths(source):
    touch_files(
        source, [f"{directory}/{case}.nii" for directory in ("images", "labels", "raw", "drawn") for case in "ab"]
    )
    touch_files(source, [f"each/{case}/{name}.nii" for name in ("t2", "drawn") for case in "ab"])
    for sources, masks in [
        (["images", "labels"], []),
        (["raw"], ["drawn"]),
        (["raw"], ["drawn/a.nii", "drawn/b.nii"]),
        (["each"], ["each/a/drawn.nii", "each/b/drawn.nii"]),
    ]:
        cohort = match_scans_to_masks(
            [source / s for s in sources], LabelMap.parse(["x=1"]), [source / m for m in masks]
        )
        assert ([cohort_case.name[0] for cohort_case in cohort.cases], cohort.problems + cohort.unpaired) == (
            ["a", "b"],
            [],
        )


@pytest.mark.parametrize(
    ("names", "expected_errors"),
    [
        (["p1.nii", "p10_seg.nii"], ["p1.nii has no mask", "p10_seg.nii has no scan"]),
        (["p1.nii", "p1_seg.nii", "p1_2_seg.nii"], ["p1_2_seg.nii has no scan"]),
        (["p1_b.nii", "p1_seg.nii"], ["p1_seg.nii has no scan"]),
        (["p1/early.nii", "p1/late.nii", "p1/seg.nii"], ["seg.nii matches several scans"]),
        (["p1.nii", "p1.nii.gz", "p1_seg.nii"], ["one scan for each channel"]),
        (["p1_0000.nii", "p1_0001.nii", "p1_seg.nii"], ["--channels"]),
        (["p1.nii", "p1_seg.nii", "p1_mask.nii"], ["conflicting masks"]),
        (["p1.nii", "p1_seg.nii", "p1_seg_corrected.nii"], ["conflicting masks"]),
        (["notes.txt"], ["Found no NIfTI"]),
    ],
)
def test_convert_directory_rejects_ambiguous_pairing(source, convert, names, expected_errors):
    touch_files(source, names)
    for options in ([], ["--dry-run"]):
        output = convert("--labels", "liver", *options, fails=True)
        assert all(expected_error in output for expected_error in expected_errors), output


@pytest.mark.upstream
def test_convert_directory_output_passes_upstream_validation(source, convert):
    for patient in range(5):
        for visit in ("before", "after"):
            save_image(make_hounsfield_array(), source / "images" / f"p{patient}_{visit}.mha")
            mask = sitk.DICOMOrient(make_image(np.choose(MASK, [0, 255, 7]).astype(np.float32)), "SAR")
            save_image(mask, source / "masks" / f"p{patient}_{visit}.nii")
    save_image(make_hounsfield_array(), source / "images" / "spare.mha")
    options = ("--labels", "liver=255", "tumor=7,8", "--skip-unpaired")
    assert "10 cases of 5 patients" in convert(*options, "--dry-run")
    assert "10 cases of 2 patients" in convert(*options, "--dry-run", "--patient", r"_(\w+)")
    dataset = convert(*options)

    assert read_dataset_json(dataset)["labels"] == {"background": 0, "liver": 1, "tumor": 2}
    assert read_dataset_json(dataset)["channel_names"] == {"0": "CT"}
    scan, label = str(dataset / "imagesTr" / "p3_after_0000.nii.gz"), str(dataset / "labelsTr" / "p3_after.nii.gz")
    assert_images_equal(sitk.ReadImage(scan), make_image(make_hounsfield_array()))
    assert_images_equal(sitk.ReadImage(label), make_image(MASK))
    assert check_cases([scan], label, 1, SimpleITKIOWithReorient)
    assert verify_labels(label, SimpleITKIOWithReorient, [0, 1, 2])
    folds = sorted(split["val"] for split in json.loads((dataset / "splits_final.json").read_text()))
    assert folds == [[f"p{patient}_after", f"p{patient}_before"] for patient in range(5)]


def test_convert_directory_assigns_2d_channels_by_name(source, convert):
    for seed, name in enumerate(("t1ce", "t1")):
        save_image(make_hounsfield_array((7, 9), seed), source / "b1" / f"b1_{name}.nii")
    save_image(MASK[2], source / "b1" / "b1_seg.nii")
    options = ("--labels", "a", "b", "--channels", "T1ce", "T1")
    assert "one scan for each channel" in convert(*options, "T2", fails=True)
    dataset = convert(*options)
    for seed in (0, 1):
        actual = sitk.ReadImage(str(dataset / "imagesTr" / f"b1_000{seed}.nii.gz"))
        assert_images_equal(actual, make_image(make_hounsfield_array((7, 9), seed)))
    assert_images_equal(read_masks(dataset)["b1.nii.gz"], make_image(MASK[2]))


def test_convert_directory_reads_every_mask_format_for_dicom(source, convert):
    slices = [make_ct_slices(PatientID=f"{SECRET}{number // 2}") for number in range(5)]
    for number, series in enumerate(slices):
        save_dicom(series, source / f"visit{number}" / "study" / "series")
    save_dicom(
        [make_rtstruct(slices[0], {**CONTOURS, "Couch": [make_box_contour(0, 9, 0, 1, 0.5)]})], source / "anywhere"
    )
    save_dicom([make_rtstruct(slices[1], CONTOURS, refer_to_series=False)], source / "visit0")
    write_seg(make_image(MASK), only_series(source / "visit2"), {"LIVER": [1, 2], "gtv 2": 2}, source / "a.dcm")
    save_image(MASK, source / "visit3_seg.nii.gz")
    save_image((MASK > 0).astype(np.uint8), source / "visit4" / "liver.nii.gz")
    save_dicom(make_ct_slices((MASK == 2) * 255), source / "visit4" / "MASKS_DICOM" / "gtv")

    assert "The structures are 'Couch', 'GTV_1', 'LIVER'" in convert("--dry-run", fails=True)
    assert "'GTV_1' -> tumor" in convert("--labels", "liver", "tumor=gtv*,2", "--dry-run")
    dataset = convert("--labels", "liver", "tumor=gtv*,2")
    assert len(read_masks(dataset)) == 5
    for mask in read_masks(dataset).values():
        assert_images_equal(mask, make_image(MASK))
    with (dataset / "sources.csv").open() as file:
        patients = [row["patient"][-1] for row in csv.DictReader(file) if row["role"] == "scan"]
    assert patients == list("11223")
    assert not any(SECRET.encode() in path.read_bytes() for path in dataset.rglob("*.*"))


def test_convert_directory_reports_unmatched_dicom(source, convert):
    first, gap = make_ct_slices(), make_ct_slices(make_hounsfield_array((12, 7, 9)))
    second = make_ct_slices(FrameOfReferenceUID=first[0].FrameOfReferenceUID)
    annotations = [make_rtstruct(first, CONTOURS, refer_to_series=False), make_rtstruct(make_ct_slices(), CONTOURS)]
    save_dicom([*first, *second, *gap[:3], *gap[9:], *annotations, *[make_rtstruct(gap, CONTOURS)] * 2], source)
    output = convert("--labels", "liver", fails=True)
    for expected_error in ("matches several scans", "refers to was not found", "missing slice", "conflicting masks"):
        assert expected_error in output


def test_convert_directory_rejects_misspelled_structure(source, convert):
    for number, name in enumerate(("GTV_1", "Tumor", None)):
        slices = make_ct_slices(PatientID=str(number))
        contours = {
            "Liver": CONTOURS["Liver"],
            "Body": [make_box_contour(0, 9, 0, 7, 2)],
            **({name: CONTOURS["GTV_1"]} if name else {}),
        }
        save_dicom([*slices, make_rtstruct(slices, contours)], source / str(number))
    output = convert("--labels", "liver", "tumor=GTV*", fails=True)
    assert "no structure for tumor, but has 'Tumor'." in output
    assert len(output.splitlines()) == 1
    assert "list liver before tumor" in convert("--labels", "tumor=GTV*,tumor", "liver", fails=True)
    assert "matches the labels" in convert("--labels", "liver", "tumor=*r", fails=True)
    assert "No mask has a voxel of cyst" in convert("--labels", "liver", "cyst", "background=*", fails=True)
    dataset = convert("--labels", "liver", "tumor=GTV*,tumor")
    assert sorted(sitk.GetArrayViewFromImage(mask).max() for mask in read_masks(dataset).values()) == [1, 2, 2]


def test_convert_directory_reports_all_invalid_files(source, convert):
    for case in "abcde":
        save_image(make_hounsfield_array() + 1024 * (case == "b"), source / f"{case}.nii")
        save_image({"c": MASK.T, "d": MASK * 2}.get(case, MASK), source / f"{case}_seg.nii")
    (source / "e.nii").write_bytes((source / "e.nii").read_bytes()[:-9])
    output = convert("--labels", "x", "y", "--channels", "CT", fails=True)
    for expected_error in (
        "b.nii is not in Hounsfield",
        "c_seg.nii is not aligned",
        "contains the value 4",
        "e.nii is truncated",
    ):
        assert expected_error in output
    assert "b.nii appears to have the modality 'image'" in convert("--labels", "x", "y", fails=True)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--labels", "a", "a"], "Pass each label once"),
        (["--labels", "a="], "Invalid label"),
        (["--labels", "a=7-3"], "Invalid label"),
        (["--labels", "a", "--test-share", "20"], "such as 0.2"),
        (["--labels", "a", "--test-share", "0.5"], "leaves none to train on"),
        (["--labels", "a", "--patient", "p", "--groups", "g.csv"], "not by both"),
        (["--labels", "a", "--patient", "("], "not a regular expression"),
        (["--labels", "a", "--patient", "z"], "matches nothing in p1.nii"),
        (["--labels", "a", "--name", "../x"], "name (--name) is '../x'"),
        ([], "No labels are specified"),
    ],
)
def test_convert_directory_rejects_invalid_options(source, convert, options, expected_error):
    touch_files(source, ["p1.nii", "p1_seg.nii"])
    assert expected_error in convert(*options, fails=True)


def test_convert_directory_does_not_binarize_label_map_named_like_structure(source, convert):
    save_image(make_hounsfield_array(), source / "p1.nii")
    save_image(MASK, source / "p1_liver_seg.nii")
    assert "contains 2 values" in convert("--labels", "liver", fails=True)
    assert_images_equal(read_masks(convert("--labels", "liver=1", "tumor=2"))["p1.nii.gz"], make_image(MASK))


def test_convert_directory_reads_zipped_cohort(source, convert, tmp_path):
    save_image(make_hounsfield_array(), tmp_path / "loose" / "p1.nii.gz")
    save_image(MASK, tmp_path / "loose" / "p1_seg.nii.gz")
    shutil.make_archive(str(source / "all"), "zip", tmp_path / "loose")
    (mask,) = read_masks(convert("--labels", "liver=1,2")).values()
    assert_images_equal(mask, make_image(MASK.clip(0, 1)))
