"""A model's training metadata reaches its predictions and its card, and only while it applies to the weights."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from nnunetv2.evaluation.evaluate_predictions import save_summary_json

import nnunet_ext
from nnunet_ext.formats.fold_record import record_validation
from nnunet_ext.formats.provenance import Provenance
from nnunet_ext.imaging.lesions import LabelProfile
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from nnunet_ext.upstream.checkpoints import load_checkpoint_data, save_checkpoint_data
from tests.inference.builders import REGIONS, edit_json, make_model, record_training

STEPS = {
    "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"],
    "postprocessing_kwargs": [{"labels_or_regions": 2}],
}


def write_summary(model, fold, sizes, keys=(1, 2)):
    """Write a fold's summary.json with nnU-Net's own writer, for masks of ``sizes`` voxels."""
    (model / f"fold_{fold}" / "validation").mkdir(exist_ok=True)
    summary = {
        "mean": {keys[0]: {"Dice": 0.9 + fold / 100}, keys[1]: {"Dice": float("nan")}},
        "foreground_mean": {"n_pred": np.mean(sizes)},
        "metric_per_case": [{"metrics": {}, "prediction_file": "case_17"} for _ in sizes],
    }
    save_summary_json(summary, str(model / f"fold_{fold}" / "validation" / "summary.json"))


def perturb_weights(model):
    path = find_checkpoint(model / "fold_0")
    checkpoint = load_checkpoint_data(path)
    next(iter(checkpoint["network_weights"].values())).add_(0.1)
    save_checkpoint_data(checkpoint, path)


def load_steps(model):
    return nnunet_ext.load_model(model).largest_only


@pytest.fixture
def cross_validated(tmp_path):
    model = make_model(tmp_path, folds=(0, 1))
    write_summary(model, 0, [10, 20])
    write_summary(model, 1, [60])
    (model / "crossval_results_folds_0_1").mkdir()
    scores = {"input_folder": {"foreground_mean": {"n_pred": 30}}}
    (model / "crossval_results_folds_0_1" / "postprocessing.json").write_text(json.dumps(STEPS | scores))
    return model


@pytest.mark.parametrize("omitted", ["", "validation"])
def test_postprocessing_survives_copy_in_any_order(tmp_path, cross_validated, omitted):
    record_validation(cross_validated / "fold_0")
    copy = shutil.copytree(cross_validated, tmp_path / "copy", ignore=shutil.ignore_patterns(omitted))
    for file in copy.rglob("*.json"):
        os.utime(file, (10**9, 10**9))
    assert load_steps(cross_validated) == load_steps(copy) == [[2]]
    assert load_steps(shutil.make_archive(str(copy), "zip", copy)) == [[2]]


def test_postprocessing_is_omitted_for_other_validation(cross_validated):
    write_summary(cross_validated, 1, [61])
    assert load_steps(cross_validated) == []


def test_postprocessing_and_dice_are_omitted_for_weights_changed_after_validation(cross_validated):
    record_validation(cross_validated / "fold_0")
    assert nnunet_ext.load_model(cross_validated).validation_dice == {"organ": pytest.approx((2 * 0.9 + 0.91) / 3)}
    perturb_weights(cross_validated)
    assert load_steps(cross_validated) == []
    assert nnunet_ext.load_model(cross_validated).validation_dice == {"organ": 0.91}


def test_postprocessing_is_omitted_for_checkpoint_of_running_training(cross_validated):
    final = cross_validated / "fold_0" / "checkpoint_final.pth"
    shutil.copy(final, final.with_stem("checkpoint_best"))
    assert nnunet_ext.load_model(cross_validated, [0], "checkpoint_best").largest_only == [[2]]
    shutil.copy(final, final.with_stem("checkpoint_latest"))
    for name in ("checkpoint_best", "checkpoint_latest.pth"):
        assert nnunet_ext.load_model(cross_validated, [0], name).largest_only == []


def test_postprocessing_of_installed_export_is_omitted_for_other_weights(tmp_path, model):
    (model / "postprocessing.json").write_text(json.dumps(STEPS))
    nnunet_ext.export(model, tmp_path / "m.zip")
    shutil.unpack_archive(tmp_path / "m.zip", tmp_path / "installed")
    installed = tmp_path / "installed" / model.parent.name / model.name
    assert load_steps(model) == load_steps(installed) == [[2]]
    perturb_weights(installed)
    assert load_steps(installed) == []


def test_label_profiles_survive_export(tmp_path, model):
    profiles = {"organ": LabelProfile(1.0, 1.5, None), "lesion": LabelProfile(0.5, None, "organ")}
    assert nnunet_ext.load_model(model).label_profiles is None
    nnunet_ext.export(record_training(model, label_profiles=profiles), tmp_path / "m.zip")
    assert nnunet_ext.load_model(tmp_path / "m.zip").label_profiles == profiles


def test_load_model_rejects_folds_with_other_plans_or_labels(tmp_path, model):
    wider = make_model(tmp_path, folds=(1,), config={"spacing": [3, 3, 3]})
    shutil.move(wider / "fold_1", model)
    with pytest.raises(nnunet_ext.UserError, match=r"Folds 0 and 1 .* different spacing"):
        nnunet_ext.load_model(model)
    Provenance({"labels": {"organ": [1], "lesion": [2]}}).write(model / "fold_0" / "made_from.json")
    nnunet_ext.load_model(model, [0])
    edit_json(model / "dataset.json", lambda dataset: dataset["labels"].update(organ=2, lesion=1))
    with pytest.raises(nnunet_ext.UserError, match=r"other labels \(organ.*lesion"):
        nnunet_ext.load_model(model, [0])


@pytest.mark.parametrize("facts", [{"orientations": {"XYZ": 1}}, {"volume_ml": {"organ": "big"}}, {"area_mm2": 3}])
def test_load_model_reports_corrupt_record(model, facts):
    with pytest.raises(nnunet_ext.UserError, match=r"made_from\.json is corrupt"):
        nnunet_ext.load_model(record_training(model, **facts))


def read_card(path):
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if Path(name).name == "MODEL_CARD.md")
        return archive.read(name).decode()


def test_model_card_survives_second_export(tmp_path):
    model = make_model(tmp_path, folds=(0, 1), dataset=REGIONS | {"licence": "CC <BY> | 4.0", "numTraining": 3})
    record_training(model, orientations={"LAS": 2}, volume_ml={"organ": [900, 2500]})
    (model / "fold_0" / "run.json").write_text('{"step": 700}')
    write_summary(model, 0, [1, 2], keys=((1, 2), 2))
    write_summary(model, 1, [3], keys=((1, 2), 2))
    nnunet_ext.export(model, tmp_path / "m.zip")
    nnunet_ext.export(tmp_path / "m.zip", tmp_path / "again.zip")
    card = read_card(tmp_path / "m.zip")
    expected = [
        "| 0000 | CT |",
        "1.6 x 0.9 x 0.7 mm",
        "trained on LAS",
        "| organ | 1, 2 | 900 to 2500 ml |",
        "700 steps",
    ]
    expected += ["Fold 0 (2 cases)", "| organ | 0.900 | 0.910 |", "| lesion | absent | absent |", r"CC \<BY\> \| 4.0"]
    assert [text for text in expected if text not in card] == []
    assert ("source file" in card, read_card(tmp_path / "again.zip")) == (False, card)
    assert b"case_17" not in (tmp_path / "m.zip").read_bytes()


@pytest.mark.slow
def test_export_warns_about_missing_trainer_source(tmp_path, caplog):
    nnunet_ext.export(make_model(tmp_path, trainer="nnUNetTrainerMine"), tmp_path / "m.zip")
    assert all("source file is not in this export" in text for text in (read_card(tmp_path / "m.zip"), caplog.text))
