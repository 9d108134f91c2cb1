import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch

import nnunet_ext
from nnunet_ext.cli import main
from nnunet_ext.inference.ensemble_predictor import EnsemblePredictor
from nnunet_ext.inference.jobs import case_report, input_digests, pipeline
from nnunet_ext.inference.jobs.cases import find_cases
from nnunet_ext.inference.predict import find_current_masks
from nnunet_ext.inference.scan_loader import read_case_channels
from tests.imaging.builders import (
    ORIENTATIONS,
    SECRET,
    assert_images_equal,
    make_ct_slices,
    make_image,
    save_dicom,
    save_image,
)
from tests.inference.builders import (
    make_model,
    make_scan,
    read_statuses,
    read_table,
    read_voxels,
    record_training,
    run_predict,
)

REORIENTING = {"image_reader_writer": "SimpleITKIOWithReorient"}


@pytest.mark.slow
def test_predict_mask_is_independent_of_axis_order_dtype_and_format(tmp_path, out):
    model = make_model(tmp_path, plans=REORIENTING, mirror=None)
    image, scans = make_image(make_scan((6, 18, 20)), angle=0.2), tmp_path / "scans"
    for number, code in enumerate(ORIENTATIONS):
        stored = sitk.Cast(sitk.DICOMOrient(image, code), (sitk.sitkInt16, sitk.sitkFloat32)[number % 2])
        save_image(stored, scans / f"{code}{('.nii.gz', '.nrrd', '.mha')[number % 3]}")
    save_dicom(make_ct_slices(make_scan((6, 18, 20)), angle=0.2), scans / "dicom")
    assert run_predict(model, scans, out, "--no_report") == 0
    expected, masks = sitk.ReadImage(out / "LPS.nii.gz"), sorted(out.glob("*.nii.gz"))
    assert (len(masks), len(np.unique(sitk.GetArrayViewFromImage(expected)))) == (49, 3)
    for path in masks:
        mask = sitk.ReadImage(path)
        code = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(mask.GetDirection())
        assert code == ("LPS" if path.name.startswith("series") else path.name[:3])
        assert_images_equal(sitk.DICOMOrient(mask, "LPS"), expected)


def test_predict_derives_case_names_from_unusual_file_names(model, scans, out):
    for name in ("b, ü 1.5.NII.GZ", "scan_0001.nii.gz", "scan_0002.nii.gz", "=1+1.nii.gz", "._a.nii.gz", "Thumbs.db"):
        shutil.copy(scans / "a_0000.nii.gz", scans / name)
    assert run_predict(model, scans, out, "--fast") == 0
    names = {"a", "b, ü 1.5", "scan_0001", "scan_0002", "=1+1"}
    assert {path.name for path in out.glob("*.gz")} == {f"{name}.nii.gz" for name in names}
    assert {path.stem for path in (out / "overlays").iterdir()} == names
    assert "'=1+1" in read_statuses(out)
    assert [case.name for case in find_cases(scans / "scan_0002.nii.gz")] == ["scan_0002"]


def test_predict_reports_invalid_scans_and_continues(model, scans, out, capsys):
    save_image(make_scan() + 1024, scans / "offset.nii.gz")
    save_image(make_scan() / 1000, scans / "scaled.nii.gz")
    save_image(np.where(make_scan() > 300, np.nan, make_scan()), scans / "nan.nrrd")
    save_image(make_scan((20, 20)), scans / "flat.nii.gz")
    in_microns = make_image(make_scan())
    in_microns.SetSpacing((700, 700, 2000))
    save_image(in_microns, scans / "microns.nii.gz")
    for name in ("two_0000", "two_0001", "z"):
        save_image(make_scan(), scans / f"{name}.nii.gz")
    (scans / "cut.nii.gz").write_bytes((scans / "z.nii.gz").read_bytes()[:3000])
    assert run_predict(model, scans, out, "--fast") == 1
    expected = {"offset": "Hounsfield", "scaled": "Hounsfield", "nan": "ok", "flat": "2D", "microns": "millimet"}
    expected |= {"two": "wrong channels", "cut": "truncated", "a": "ok", "z": "ok"}
    statuses, log = read_statuses(out), capsys.readouterr().err
    assert statuses.keys() == expected.keys()
    assert all(text in statuses[case] and (text == "ok" or statuses[case] in log) for case, text in expected.items())
    assert sorted(path.name for path in out.glob("*.gz")) == ["a.nii.gz", "nan.nii.gz", "z.nii.gz"]
    assert run_predict(model, scans / "offset.nii.gz", out, "--allow_non_hu") == 0


def test_predict_fails_for_diverged_model(model, scans, out):
    path = model / "fold_0" / "checkpoint_final.pth"
    checkpoint = torch.load(path, weights_only=False)
    next(iter(checkpoint["network_weights"].values())).fill_(np.nan)
    torch.save(checkpoint, path)
    assert run_predict(model, scans, out) == 1
    assert "NaN" in read_statuses(out)["a"]


@pytest.mark.parametrize("duplicate_name", ["a.nii.gz", "A.nrrd", "a_0000.mha"])
def test_predict_rejects_inputs_with_same_case_name(model, scans, out, duplicate_name, capsys):
    save_image(make_scan(), scans / duplicate_name)
    assert run_predict(model, scans, out) == 1
    assert "would both be saved" in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize("file", ["", "a_0000.nii.gz"])
def test_predict_rejects_input_directory_as_output(model, scans, file):
    assert run_predict(model, scans / file, scans / ".." / scans.name) == 1
    assert len(list(scans.iterdir())) == 1


@pytest.mark.parametrize("name", ["a.nii.gz", "a.pkl", "dataset.json", "volumes.csv"])
def test_predict_does_not_replace_foreign_files(model, scans, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    assert run_predict(model, scans, out) == 1
    assert [path.read_text() for path in out.iterdir()] == ["mine"]


def test_predict_keeps_edited_mask(model, scans, out):
    assert run_predict(model, scans, out) == 0
    edited = save_image(np.ones((11, 24, 36), np.uint8), out / "a.nii.gz").read_bytes()
    assert run_predict(model, scans, out) == 0
    assert "edited since" in read_table(out / "volumes.csv")[0]["note"]
    assert run_predict(model, scans, out, "--fast") == 1
    (out / ".nnunet-ext" / "a.json").unlink()
    assert run_predict(model, scans, out, "--fast", "--continue_prediction") == 0
    assert ((out / "a.nii.gz").read_bytes(), read_statuses(out)) == (edited, {"a": "kept"})


@pytest.mark.slow
def test_predict_rerun_recomputes_only_changed_cases(tmp_path, model, scans, out, capsys):
    def list_computed_cases(model, *flags):
        run_predict(model, scans, out, *flags)
        return [line[0] for line in capsys.readouterr().err.splitlines() if "is done" in line]

    save_image(make_scan(seed=1), scans / "b.nii.gz")
    assert list_computed_cases(model, "-num_parts", 2, "-part_id", 1) == ["b"]
    assert list_computed_cases(model) == ["a"]
    assert (list_computed_cases(model), read_statuses(out)) == ([], {"a": "ok", "b": "ok"})
    save_image(make_scan(seed=2), scans / "b.nii.gz")
    assert list_computed_cases(model) == ["b"]
    assert list_computed_cases(model, "--fast") == ["a", "b"]
    assert list_computed_cases(model, "--fast", "--save_probabilities") == ["a", "b"]
    (scans / "b.nii.gz").write_text("broken")
    assert list_computed_cases(make_model(tmp_path / "other", folds=(0, 1)), "--fast") == ["a"]
    assert sorted(path.name for path in out.glob("[ab].n*")) == ["a.nii.gz", "b.nii.gz", "b.npz"]
    assert [path.name[0] for path in [*out.glob("*.pkl"), *out.glob("*_properties.json")]] == ["b"]


@pytest.mark.parametrize("step", [(EnsemblePredictor, "predict_case"), (case_report, "measure_mask")])
def test_predict_interrupt_leaves_no_partial_result(model, scans, out, step, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(*step, raise_interrupt)
        assert run_predict(model, scans, out) == 130
    assert not [*out.glob("*.gz"), *out.glob("*.csv")]
    assert (run_predict(model, scans, out), read_statuses(out)) == (0, {"a": "ok"})


def test_predict_handles_pacs_export(tmp_path, model, out, capsys):
    tree, slices = tmp_path / "export", make_ct_slices(make_scan())
    save_dicom(slices, tree / f"{SECRET}_Don" / "study" / "2")
    gapped = make_ct_slices(make_scan(), SeriesNumber=3)
    save_dicom(gapped[:3] + gapped[8:], tree / SECRET, SECRET)
    save_dicom(make_ct_slices(make_scan(), SeriesNumber=4, SeriesDescription="Late Phase"), tree / "other")
    (tree / "other" / f"{SECRET}.zip").write_text("broken")

    assert main(["predict", "-i", str(tree), "--dry-run"]) == 0
    listed = capsys.readouterr().out
    assert (listed.count("11 slices"), listed.count("missing slice"), listed.count("Late Phase")) == (2, 1, 0)
    assert [case.series.number for case in find_cases(tree, ["late", "2"]) if case.series] == [2, 4]

    assert run_predict(model, tree, out, "--series", 2, 3) == 1
    case = {row["series"]: row["case"] for row in read_table(out / "sources.csv")}
    assert (read_statuses(out)[case["2"]], len(case)) == ("ok", 3)
    assert "missing slice" in read_statuses(out)[case["3"]]
    shared = [*capsys.readouterr(), *map(str, out.rglob("*")), *(path.read_text() for path in out.glob("[vl]*.csv"))]
    assert SECRET not in "".join(shared)

    seg, mask = pydicom.dcmread(out / "dicom_seg" / f"{case['2']}.dcm"), read_voxels(out / f"{case['2']}.nii.gz")
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == slices[0].SeriesInstanceUID
    uids, rebuilt = [dataset.SOPInstanceUID for dataset in slices], np.zeros_like(mask)
    for frame, groups in zip(seg.pixel_array, seg.PerFrameFunctionalGroupsSequence, strict=True):
        index = uids.index(groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)
        rebuilt[index][frame > 0] = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
    np.testing.assert_array_equal(rebuilt, mask)

    (tree / "other" / f"{SECRET}.zip").unlink()
    shutil.rmtree(tree / SECRET)
    assert (run_predict(model, tree, out), list(read_statuses(out).values())) == (0, ["ok", "ok"])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems admit no such name")
def test_predict_accepts_latin_1_directory_name(tmp_path, model, out):
    save_dicom(make_ct_slices(make_scan()), tmp_path / "export" / os.fsdecode(b"M\xfcller"))
    assert run_predict(model, tmp_path / "export", out) == 0
    assert read_table(out / "sources.csv")[0]["source"].endswith("ller")


def test_predict_completes_case_without_seg(tmp_path, model, out, capsys):
    slices = make_ct_slices(make_scan())
    for dataset in slices:
        del dataset.StudyInstanceUID
    assert run_predict(model, save_dicom(slices, tmp_path / "export"), out) == 0
    row = read_table(out / "volumes.csv")[0]
    assert (row["status"], int(row["voxels"])) == ("ok", (read_voxels(out / f"{row['case']}.nii.gz") == 1).sum())
    assert ("StudyInstanceUID" in row["note"], capsys.readouterr().err.count("StudyInstanceUID")) == (True, 1)


def test_predict_computes_lung_mask_channel(tmp_path, out):
    from nnunet_ext.imaging.lungs import lung_mask

    plugin_data = {"nnunet_ext": {"format": 1, "lung_mask_channel": 1}}
    model = make_model(tmp_path, channels=("CT", "nonorm"), dataset=plugin_data, config={"spacing": [8, 8, 8]})
    chest = np.full((30, 50, 70), -1000, np.int16)
    chest[:, 5:45, 5:65], chest[3:27, 12:38, 10:31], chest[3:27, 12:38, 39:60] = 40, -850, -850
    image = make_image(chest)
    image.SetSpacing((5, 5, 5))
    for name, content in {"alone": image, "given_0000": image, "given_0001": lung_mask(image)}.items():
        save_image(content, tmp_path / "scans" / f"{name}.nii.gz")
    assert run_predict(model, tmp_path / "scans", out, "--fast") == 0
    np.testing.assert_array_equal(read_voxels(out / "alone.nii.gz"), read_voxels(out / "given.nii.gz"))


def test_predict_reads_first_scan_while_model_loads(model, scans, out, monkeypatch):
    has_read, paths = threading.Event(), []

    def read_channels(case):
        paths.append(case.source)
        has_read.set()
        return read_case_channels(case)

    def load_model():
        assert has_read.wait(timeout=60)
        return model

    monkeypatch.setattr(input_digests, "read_case_channels", read_channels)
    outcome = nnunet_ext.predict(scans, out, load_model, nnunet_ext.Settings(fast=True))
    assert (list(outcome.masks), paths) == (["a"], [scans / "a_0000.nii.gz"])


@pytest.mark.slow
def test_predict_module_does_not_import_torch():
    program = "import sys, nnunet_ext.inference.predict; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("large_scan_voxels", [0, 2**26])
def test_predict_with_several_workers_matches_one(tmp_path, model, scans, out, large_scan_voxels, monkeypatch):
    for seed in range(1, 4):
        save_image(make_scan(seed=seed), scans / f"b{seed}.nii.gz")
    (scans / "b2.nii.gz").write_text("broken")
    for directory, cpu_count in ((tmp_path / "expected", 1), (out, 16)):
        monkeypatch.setattr(pipeline, "get_cpu_count", lambda count=cpu_count: count)
        assert run_predict(model, scans, directory, "--fast") == 1
        monkeypatch.setattr(pipeline, "LARGE_SCAN_VOXELS", large_scan_voxels)
    for name in ("volumes.csv", "lesions.csv", "a.nii.gz", "b1.nii.gz", "b3.nii.gz"):
        assert (out / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()


def test_predict_takes_explicit_cases_and_adds_report_later(model, scans, out):
    cases, settings = {"first": [scans / "a_0000.nii.gz"]}, nnunet_ext.Settings(fast=True)
    assert find_current_masks(cases, out, model, settings) == {}
    masks = nnunet_ext.predict(cases, out, model, settings, report=False).masks
    assert masks == find_current_masks(cases, out, model, settings) == {"first": out / "first.nii.gz"}
    assert (find_current_masks(cases, out, model), list(out.glob("*/first.[hp]*"))) == ({}, [])

    inode = masks["first"].stat().st_ino
    for organs, expected in ((None, {"lesion"}), ([], {"organ", "lesion"})):
        nnunet_ext.predict(cases, out, model, settings, organs=organs)
        assert {row["label"] for row in read_table(out / "lesions.csv")} == expected
    assert (masks["first"].stat().st_ino, len(list(out.glob("*/first.[hp]*")))) == (inode, 2)


def test_predict_and_measure_write_equal_measurements(tmp_path, scans, out):
    """Only the training statistics tell that ``b`` is an organ with the lesions ``a`` inside."""
    profiles = {"a": {"presence": 0.2, "host": "b"}, "b": {"presence": 1, "size_ratio": 1.5}}
    model = make_model(tmp_path, dataset={"labels": {"background": 0, "a": 1, "b": 2}})
    record_training(model, label_profiles=profiles)
    assert run_predict(model, scans, out, "--fast") == 0
    assert [(row["type"], bool(row["tumor_burden"])) for row in read_table(out / "volumes.csv")] == [
        ("lesion", False),
        ("organ", True),
    ]
    for labels in (None, model / "dataset.json"):
        assert not nnunet_ext.write_measurements(scans, out, tmp_path / "measured", labels)
        assert (out / "lesions.csv").read_bytes() == (tmp_path / "measured" / "lesions.csv").read_bytes()
    with pytest.raises(nnunet_ext.UserError, match="output directory of predict"):
        nnunet_ext.write_measurements(scans, out, out)
