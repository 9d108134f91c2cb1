"""Masks are aligned with their scans, and networks get scans in the orientation and scale of their training data."""

import json
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import nnunet_ext
from nnunet_ext.imaging.geometry import Grid
from nnunet_ext.imaging.hounsfield import compute_scan_intensities, summarize_intensities
from tests.imaging.builders import (
    SECRET,
    SPHERE_RADIUS,
    assert_images_equal,
    assert_matches_sphere,
    make_ct_slices,
    make_image,
    make_sphere_slices,
    sample_sphere,
    save_dicom,
    save_image,
)
from tests.inference.builders import (
    make_model,
    make_scan,
    make_threshold_model,
    read_statuses,
    read_table,
    read_voxels,
    record_training,
    run_predict,
    run_upstream_predict,
)

SPHERE_ML = 4 / 3 * np.pi * SPHERE_RADIUS**3 / 1000
RAS = np.diag([-1, -1, 1, 1])
UNMIRRORED = {"trainer": "nnUNetTrainerNoMirroring", "mirror": None}


def test_predict_handles_tilted_series_with_missing_slice(tmp_path, out):
    slices = make_sphere_slices(np.delete(np.arange(0, 42, 2.0), 9), tilt=18)
    assert run_predict(make_threshold_model(tmp_path), save_dicom(slices, tmp_path / "ct"), out, "--fast") == 0
    row = read_table(out / "volumes.csv")[0]
    assert (row["status"], float(row["volume_ml"])) == ("ok", pytest.approx(SPHERE_ML, rel=0.05))
    assert ("tilt of 18.0" in row["note"], "1 missing" in row["note"]) == (True, True)
    mask = sitk.ReadImage(out / f"{row['case']}.nii.gz")
    assert_matches_sphere(sitk.GetArrayFromImage(mask), Grid.from_image(mask).affine)
    seg = pydicom.dcmread(out / "dicom_seg" / f"{row['case']}.dcm")
    sources = {dicom_slice.SOPInstanceUID: dicom_slice.pixel_array - 1024.0 for dicom_slice in slices}
    for frame, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        source = sources[groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert source[frame > 0].min() > 25
        assert source[frame == 0].max() < 75
    assert seg.SegmentSequence[0].SegmentAlgorithmName == "Dataset007_Tiny nnUNetTrainer"


def test_predict_treats_phases_as_separate_cases(tmp_path, model, out):
    early = make_ct_slices(make_scan(), AcquisitionNumber=1)
    directory = save_dicom(
        early + make_ct_slices(make_scan(seed=1), like=early[0], AcquisitionNumber=2), tmp_path / "ct"
    )
    assert run_predict(model, directory, out, "--series", "2.2", "--fast") == 0
    (mask,) = out.glob("*.gz")
    assert_images_equal(
        sitk.ReadImage(mask), nnunet_ext.segment(make_image(make_scan(seed=1)), model, nnunet_ext.Settings(fast=True))
    )
    assert run_predict(model, directory, out, "--series", "2", "--fast") == 0
    assert sorted(row["series"] for row in read_table(out / "sources.csv")) == ["2.1", "2.2"]


@pytest.mark.parametrize("file_format", ["sform", "both transforms", "nrrd"])
def test_predict_writes_mask_on_sheared_grid(tmp_path, out, file_format):
    affine = np.array([[1, 0, 0, 0], [0, 1, 0.7, -6], [0, 0, 2, 0], [0, 0, 0, 1]])
    array = sample_sphere(np.moveaxis(np.indices((40, 36, 18)), 0, -1) @ affine[:3, :3].T + affine[:3, 3]).astype(
        np.int16
    )
    if file_format == "nrrd":
        path = save_image(Grid(array.shape, affine).create_image(array.T), tmp_path / "in" / "a.nrrd")
    else:
        stored = nibabel.Nifti1Image(array, RAS @ affine)
        stored.set_qform(stored.affine, code=int(file_format != "sform"))
        stored.header["descrip"] = SECRET
        (tmp_path / "in").mkdir()
        nibabel.save(stored, path := tmp_path / "in" / "a.nii")
    model = make_threshold_model(tmp_path)
    assert run_predict(model, path, out, "--fast") == 0
    mask = nibabel.load(out / "a.nii.gz")
    assert (mask.shape, mask.header["descrip"]) == (array.shape, b"")
    np.testing.assert_allclose(mask.affine, RAS @ affine, atol=1e-5)
    assert_matches_sphere(mask.get_fdata().T, affine)
    assert float(read_table(out / "volumes.csv")[0]["volume_ml"]) == pytest.approx(mask.get_fdata().sum() * 2 / 1000)
    (out / ".nnunet-ext" / "a.json").unlink()
    assert (run_predict(model, path, out, "--continue_prediction"), read_statuses(out)) == (0, {"a": "kept"})


@pytest.mark.slow
def test_nibabel_model_uses_nibabel_geometry(tmp_path, out):
    model, directory = make_model(tmp_path, plans={"image_reader_writer": "NibabelIOWithReorient"}), tmp_path / "in"
    directory.mkdir()
    axial, sheared = np.diag([0.7, -0.9, 1.6, 1]), np.diag([0.7, -0.9, 1.6, 1])
    sheared[1, 2] = 0.5
    for name, sform in (("two", axial), ("sheared", sheared)):
        image = nibabel.Nifti1Image(make_scan().T, sform)
        image.set_qform(np.diag([-1, 1, 1, 1]) @ sform + np.eye(4, k=3) * 40, code=1, update_affine=False)
        nibabel.save(image, directory / f"{name}_0000.nii.gz")
    assert run_predict(model, directory, out) == 0
    upstream = run_upstream_predict(model, directory, tmp_path / "upstream")
    for name in ("two", "sheared"):
        actual, given = nibabel.load(out / f"{name}.nii.gz"), nibabel.load(directory / f"{name}_0000.nii.gz")
        assert np.mean(actual.get_fdata() == nibabel.load(upstream / f"{name}.nii.gz").get_fdata()) > 0.998
        np.testing.assert_array_equal([actual.get_sform(), actual.get_qform()], [given.get_sform(), given.get_qform()])


@pytest.fixture
def unmirrored(tmp_path):
    """A model, a scan that is stored in another way than it was trained on, and the mask for the right way."""
    model, image = make_model(tmp_path / "results", **UNMIRRORED), make_image(make_scan())
    expected = nnunet_ext.segment(sitk.DICOMOrient(image, "RAS"), model)
    return (
        model,
        save_image(sitk.DICOMOrient(image, "PIL"), tmp_path / "in" / "a.nii.gz"),
        sitk.DICOMOrient(expected, "PIL"),
    )


def test_predict_uses_recorded_orientation_after_export(unmirrored, tmp_path, out):
    model, file, expected = unmirrored
    as_stored = sitk.GetArrayFromImage(nnunet_ext.segment(file, model))
    assert np.mean(as_stored == sitk.GetArrayFromImage(expected)) < 0.8
    nnunet_ext.export(record_training(model, orientations={"RAS": 99, "PIL": 1}), tmp_path / "m.zip")
    assert run_predict(tmp_path / "m.zip", file, out, "--save_probabilities") == 0
    assert_images_equal(sitk.ReadImage(out / "a.nii.gz"), expected)
    np.testing.assert_array_equal(np.load(out / "a.npz")["probabilities"].argmax(0), read_voxels(out / "a.nii.gz"))
    assert run_predict(tmp_path / "m.zip", file, out, "--orientation", "stored") == 0
    np.testing.assert_array_equal(read_voxels(out / "a.nii.gz"), as_stored)
    record_training(model, orientations={"RAS": 60, "PIL": 40})
    np.testing.assert_array_equal(sitk.GetArrayFromImage(nnunet_ext.segment(file, model)), as_stored)


@pytest.mark.parametrize(
    ("root", "name"), [("nnUNet_raw", "imagesTr/x_0000.nii.gz"), ("nnUNet_preprocessed", "gt_segmentations/x.nii.gz")]
)
def test_orientation_is_read_from_matching_local_dataset(unmirrored, nnunet_directories, root, name):
    (model, file, expected), data = unmirrored, nnunet_directories[root] / "Dataset007_Tiny"
    save_image(sitk.DICOMOrient(make_image(make_scan()), "RAS"), data / name)
    shutil.copy(model / "dataset.json", data)
    assert_images_equal(nnunet_ext.segment(file, model), expected)
    (data / "dataset.json").write_text(json.dumps({"labels": {"kidney": 1}, "channel_names": {"0": "CT"}}))
    assert not nnunet_ext.load_model(model).orientations


def test_dicom_needs_an_orientation_unless_mirroring_makes_it_harmless(unmirrored, tmp_path, out):
    (model, _, expected), axial = unmirrored, save_dicom(make_ct_slices(make_scan()), tmp_path / "axial")
    assert run_predict(model, axial, out) == 1
    assert "--orientation" in next(iter(read_statuses(out).values()))
    actual = nnunet_ext.segment(axial, model, nnunet_ext.Settings(orientation="RAS"))
    assert_images_equal(sitk.DICOMOrient(actual, "PIL"), expected)
    mirrored = make_model(tmp_path, trainer="nnUNetTrainer_5epochs", mirror=(0, 1, 2))
    nnunet_ext.segment(axial, mirrored, nnunet_ext.Settings(fast=True))
    with pytest.raises(nnunet_ext.UserError, match="--orientation"):
        nnunet_ext.segment(save_dicom(make_ct_slices(make_scan(), angle=2), tmp_path / "oblique"), mirrored)
    with pytest.raises(nnunet_ext.UserError, match="no orientation RAR"):
        nnunet_ext.Settings(orientation="RAR")


def make_intensity_plans(*ranges):
    scales = [{"min": a, "mean": (a + b) / 2, "std": b, "percentile_00_5": a, "percentile_99_5": b} for a, b in ranges]
    return {"foreground_intensity_properties_per_channel": dict(zip("01", scales, strict=False))}


def test_validate_channel_rejects_other_modality(tmp_path, model):
    mr_model, ct = make_model(tmp_path, channels=["T1w"], plans=make_intensity_plans((20, 900))), make_scan().clip(-150)
    ct[:, :5] = -1000
    for scan_model, given, message in (
        (mr_model, save_dicom(make_ct_slices(make_scan()), tmp_path / "ct"), "is CT, and the model takes 'T1w'"),
        (mr_model, make_image(ct), "is CT"),
        (
            make_model(tmp_path / "unnamed", channels=["image"], plans=make_intensity_plans((20, 900))),
            tmp_path / "ct",
            "is CT",
        ),
        (
            model,
            save_dicom(make_ct_slices(make_scan(), Modality="MR"), tmp_path / "mr"),
            "is MR, and the model takes 'CT'",
        ),
    ):
        with pytest.raises(nnunet_ext.UserError, match=message):
            nnunet_ext.segment(given, scan_model)
    nnunet_ext.segment(tmp_path / "mr", mr_model)
    nnunet_ext.segment(tmp_path / "ct", mr_model, nnunet_ext.Settings(check_hounsfield=False))


def test_validate_channel_accepts_pet_named_ct_unless_swapped(tmp_path):
    model = make_model(tmp_path, channels=["CT", "CT"], plans=make_intensity_plans((-200, 300), (1, 40)))
    ct, pet = make_image(make_scan()), make_image(np.random.default_rng(0).gamma(2, 1, make_scan().shape))
    nnunet_ext.segment([ct, pet], model)
    with pytest.raises(nnunet_ext.UserError, match="Channel 0 of the scan is not in Hounsfield"):
        nnunet_ext.segment([pet, ct], model)


def test_validate_channel_compares_with_whole_scan_statistics(tmp_path):
    """The labels are a small bright structure, so the plans' statistics say little about the scale of a scan."""
    scan = np.abs(make_scan()) + 3000
    profile = summarize_intensities([compute_scan_intensities(scan)])
    model = make_model(tmp_path, plans=make_intensity_plans((-100, 200)))
    with pytest.raises(nnunet_ext.UserError, match="not in Hounsfield"):
        nnunet_ext.segment(make_image(scan), model)
    nnunet_ext.export(record_training(model, intensity_profiles=[profile]), tmp_path / "m.zip")
    nnunet_ext.segment(make_image(scan), tmp_path / "m.zip")
    with pytest.raises(nnunet_ext.UserError, match="Scale the scan"):
        nnunet_ext.segment(make_image(make_scan()), tmp_path / "m.zip")
