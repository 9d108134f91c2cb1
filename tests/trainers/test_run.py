import json
import shutil
from pathlib import Path

import pytest
import torch

import nnunet_ext
from nnunet_ext.formats.digests import compute_checkpoint_digest
from nnunet_ext.formats.fold_record import PRETRAINED_SOURCE, read_fold_record
from nnunet_ext.trainers import nnUNetTrainerFast
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from tests.trainers.cohort import load_fold_checkpoint, train

pytestmark = pytest.mark.usefixtures("thread_pools")


def load_weights(model_directory, fold=0):
    return load_fold_checkpoint(model_directory / f"fold_{fold}")["network_weights"]


@pytest.mark.upstream
def test_train_accepts_class_and_resumes_only_on_request(cohort, nnunet_directories):
    class nnUNetTrainerNotebook(nnUNetTrainerFast):
        steps = 1
        mirroring = False

    model = nnunet_ext.train(1, "3d_fullres", 0, nnUNetTrainerNotebook)
    dataset = nnunet_directories["nnUNet_results"] / cohort.name
    assert model == dataset / "nnUNetTrainerNotebook__nnUNetPlans__3d_fullres"
    assert json.loads((model / "fold_0" / "validation" / "summary.json").read_text())["metric_per_case"]
    weights = load_weights(model)
    with pytest.raises(nnunet_ext.UserError, match="fold_0 has a checkpoint and resume is False"):
        nnunet_ext.train(1, "3d_fullres", [1, 0], nnUNetTrainerNotebook)
    assert not (model / "fold_1").exists()

    nnunet_ext.train(cohort.name, "3d_fullres", [0, 1], nnUNetTrainerNotebook, resume=True)
    torch.testing.assert_close(load_weights(model), weights, rtol=0, atol=0)
    assert find_checkpoint(model / "fold_1")
    scan = nnunet_directories["nnUNet_raw"] / cohort.name / "imagesTr" / "cube_0_0000.nii.gz"
    assert nnunet_ext.segment(scan, model).GetSize() == (16, 16, 12)


def test_train_initializes_from_pretrained_weights(cohort, tmp_path):
    source = Path(train("nnUNetTrainerFast_1steps_seed1").output_folder_base)
    checkpoint = shutil.copy(find_checkpoint(source / "fold_0"), tmp_path)
    name = "nnUNetTrainerFast_lr1e-9_finetune_NoMirroring_1steps_seed2"
    model = nnunet_ext.train(1, "3d_fullres", 0, name, pretrained_weights=checkpoint)
    expected, actual = load_weights(source), load_weights(model)
    for key in (key for key in expected if ".seg_layers." not in key):
        torch.testing.assert_close(actual[key], expected[key])
    assert read_fold_record(model / "fold_0").sources[PRETRAINED_SOURCE] == compute_checkpoint_digest(Path(checkpoint))


def test_train_rejects_invalid_arguments_before_writing(cohort, nnunet_directories):
    for arguments, message in [
        ({"folds": "0,1"}, "folds is '0,1'"),
        ({"folds": []}, r"folds is \[\]"),
        ({"configuration": "3d"}, "no configuration 3d"),
        ({"plans": "other"}, "no plans other"),
        ({"trainer": "nnUNetTrainerMissing"}, "no trainer nnUNetTrainerMissing"),
        ({"trainer": type("nnUNetTrainerDA5", (nnUNetTrainerFast,), {})}, "another trainer has that name"),
        ({"trainer": type("Custom", (nnUNetTrainerFast,), {})}, "starts with nnUNetTrainer"),
        ({"pretrained_weights": "missing"}, "pretrained_weights is missing"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "cpu", "gpu_count": 2}, "gpu_count is 2"),
    ]:
        with pytest.raises(nnunet_ext.UserError, match=message):
            nnunet_ext.train(**{"dataset": 1, "configuration": "2d", "folds": 0} | arguments)
    assert not any(nnunet_directories["nnUNet_results"].iterdir())
