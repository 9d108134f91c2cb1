import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

import nnunet_ext
from nnunet_ext.cli import main
from nnunet_ext.inference import ensemble_predictor
from nnunet_ext.inference.scan_loader import Channel, build_scan
from nnunet_ext.utils.files import read_json
from tests.imaging.builders import assert_images_equal, make_ct_slices, make_image, save_dicom, save_image
from tests.inference.builders import (
    LABELS,
    REGIONS,
    make_cascade,
    make_model,
    make_scan,
    read_table,
    read_voxels,
    run_predict,
    run_upstream_predict,
)

REORIENTING = {"image_reader_writer": "SimpleITKIOWithReorient"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"plans": REORIENTING}, {"dataset": REGIONS}])
def test_ensemble_matches_upstream_ensembling(tmp_path, out, options):
    models = [make_model(tmp_path, **options), make_model(tmp_path, "2d", patch=(16, 16), **options)]
    image = sitk.DICOMOrient(make_image(np.pad(make_scan(), [(1, 0), (2, 1), (0, 3)])), "PRI")
    scans = save_image(image, tmp_path / "scans" / "a_0000.nii.gz").parent
    assert run_predict(models[0], scans, out, "-m", models[1], "--save_probabilities") == 0
    parts = [run_upstream_predict(model, scans, tmp_path / f"upstream{index}") for index, model in enumerate(models)]
    plans = PlansManager(str(models[0] / "plans.json"))
    writer, labels = plans.image_reader_writer_class(), plans.get_label_manager(read_json(out / "dataset.json"))
    merge_files([str(part / "a.npz") for part in parts], str(tmp_path / "a"), ".nii.gz", writer, labels, True)
    actual = read_voxels(out / "a.nii.gz")
    assert np.mean(actual == read_voxels(tmp_path / "a.nii.gz")) > 0.998
    assert all(np.mean(actual == read_voxels(part / "a.nii.gz")) < 0.95 for part in parts)
    difference = np.load(out / "a.npz")["probabilities"] - np.load(tmp_path / "a.npz")["probabilities"]
    assert np.percentile(np.abs(difference), 95) < 5e-3


def test_ensemble_accepts_different_readers_and_cascades(tmp_path, out):
    models = [make_model(tmp_path, plans=REORIENTING), make_cascade(tmp_path)]
    series, settings = (
        save_dicom(make_ct_slices(make_scan()), tmp_path / "ct"),
        nnunet_ext.Settings(save_probabilities=True),
    )
    masks = [next(iter(nnunet_ext.predict(series, out / each.name, each, settings).masks.values())) for each in models]
    first, second = (np.load(str(mask).replace(".nii.gz", ".npz"))["probabilities"] for mask in masks)
    ((case, mask),) = nnunet_ext.predict(series, out, models).masks.items()
    assert np.mean(read_voxels(mask) == (first[:, :, ::-1, ::-1] + second).argmax(0)) > 0.999
    assert_images_equal(nnunet_ext.segment(series, models), sitk.ReadImage(mask))
    assert (out / "dicom_seg" / f"{case}.dcm").exists()


def test_model_arguments_combine_several_trainers(nnunet_directories, scans, out, capsys):
    trainers = ["nnUNetTrainer", "nnUNetTrainerNoMirroring"]
    for trainer in trainers:
        model = make_model(nnunet_directories["nnUNet_results"], trainer=trainer)
    assert main(["predict", "-i", str(scans), "-o", str(out), "-d", "7", "-c", "3d_fullres", "-tr", *trainers]) == 0
    assert read_table(out / "volumes.csv")[0]["model"].count("3d_fullres") == 2
    assert main(["export", "-d", "7", "-c", "3d_fullres", "-tr", *trainers, "-o", str(out / "m.zip")]) == 1
    assert run_predict(model, scans, out, "-tr", "nnUNetTrainer") == 1
    with pytest.raises(SystemExit):
        run_predict(model, scans, out, "-i", out)
    assert "given twice" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"dataset": {"labels": LABELS | {"organ": 2, "lesion": 1}}}, {"channels": ["T1"]}])
def test_ensemble_rejects_mismatched_labels_or_channels(tmp_path, model, scans, out, options):
    with pytest.raises(nnunet_ext.UserError, match="cannot form an ensemble"):
        nnunet_ext.predict(scans, out, [model, make_model(tmp_path, **options)])
    assert not out.exists()


def test_ensemble_with_shared_axis_order_uses_no_temporary_file(tmp_path, scans, monkeypatch):
    monkeypatch.delattr(ensemble_predictor, "DiskBuffer")
    models = [make_model(tmp_path), make_model(tmp_path, "2d", patch=(16, 16))]
    assert len(np.unique(sitk.GetArrayFromImage(nnunet_ext.segment(scans, models)))) == 3


@pytest.mark.parametrize("dataset", [{}, REGIONS])
def test_predict_case_reports_agreement_between_passes(tmp_path, dataset):
    directory = make_model(tmp_path, folds=(0, 1), dataset=dataset)

    def compute_agreement(folds, mirror):
        models = [nnunet_ext.load_model(directory, folds)]
        ensemble = ensemble_predictor.EnsemblePredictor(models, nnunet_ext.Settings(mirror=mirror))
        scan = build_scan([Channel(make_image(make_scan()), "scan")], models, check=False)
        return ensemble.predict_case(ensemble.prepare_case(scan)).agreement

    assert compute_agreement([0], mirror=False) == {}
    for agreement in (compute_agreement([0], mirror=True), compute_agreement([0, 1], mirror=False)):
        assert list(agreement) == ["organ", "lesion"]
        assert all(0 < score < 0.95 for score in agreement.values())
    shutil.copytree(directory / "fold_0", directory / "fold_1", dirs_exist_ok=True)
    assert compute_agreement([0, 1], mirror=False) == {"organ": 1, "lesion": 1}
