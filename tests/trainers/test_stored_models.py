"""Models that a release has stored must open, and give the same logits, in every later release.

Each zip in stored/ is a results directory after two of four steps on the synthetic cubes of cohort.py, with the logits
that nnU-Net's predictor then gave for ``create_scan()`` in float32. Never regenerate one to fix a test. For a new
network or format, add one with stored/add.py.
"""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_ext.inference.backends.network_builder import build_fold_ensemble
from nnunet_ext.inference.model import load_model
from nnunet_ext.trainers.name_parser import NETWORKS
from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.upstream.checkpoint_files import LATEST_CHECKPOINT, find_checkpoint
from tests.trainers.cohort import call_before_step, make_cohort, make_trainer

STORED_DIRECTORY = Path(__file__).parent / "stored"
DATASET_OPTIONS = {"channels": ("CT", "nonorm"), "nnunet_ext": {"lung_mask_channel": 1}}


def create_scan():
    return torch.arange(2 * 8 * 16 * 16, dtype=torch.float64).sin().float().view(1, 2, 8, 16, 16)


def compute_upstream_logits(checkpoint):
    predictor = nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(checkpoint.parents[1]), [0], checkpoint.name)
    with torch.inference_mode():
        return predictor.network.eval()(create_scan())


@pytest.mark.parametrize("network", [pytest.param("Fast", marks=pytest.mark.upstream), *NETWORKS[1:]])
def test_stored_model_gives_stored_logits_and_resumes(network, nnunet_directories, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    dataset_name = make_cohort(nnunet_directories, **DATASET_OPTIONS).name
    paths = list(STORED_DIRECTORY.glob(f"nnUNetTrainer{network}_*.zip"))
    assert paths
    for path in paths:
        directory = nnunet_directories["nnUNet_results"] / dataset_name / f"{path.stem}__nnUNetPlans__3d_fullres"
        with zipfile.ZipFile(path) as archive:
            archive.extractall(directory)
        expected = torch.from_numpy(np.load(directory / "logits.npy"))
        checkpoint = find_checkpoint(directory / "fold_0", LATEST_CHECKPOINT)
        actual = build_fold_ensemble(load_model(directory, [0], checkpoint.name))(create_scan())
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
        if IS_NNUNET_2_9 or checkpoint.suffix == ".pth":
            torch.testing.assert_close(compute_upstream_logits(checkpoint), expected, atol=1e-3, rtol=1e-3)
        trainer = make_trainer(path.stem, resume=True)
        call_before_step(trainer, 1, lambda: pytest.fail("The run restarted."))
        trainer.run_training()
        assert (trainer.step, trainer.progress.skipped_steps) == (4, 0)
