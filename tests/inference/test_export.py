import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from nnunet_ext.cli import main
from nnunet_ext.inference.backends.runtimes import CPU, OpenVinoBackend
from nnunet_ext.inference.backends.selection import get_backend, has_openvino
from nnunet_ext.inference.export import onnx_export
from nnunet_ext.inference.model import load_model
from nnunet_ext.trainers.registry import find_trainer, get_trainer_class
from tests.inference.builders import make_cascade, make_model, read_voxels, run_predict, run_upstream_predict


def run_export(model, path, *flags):
    return main(["export", "-m", str(model), "-o", str(path), *flags])


@pytest.mark.upstream
def test_export_zip_omits_case_names_and_optimizer_and_runs_upstream(tmp_path, scans, out):
    private = {"nnunet_ext": {"patients": {"case_17": "1"}}, "dataset": {"case_17": {}}, "description": "case_17"}
    model, path = make_model(tmp_path, folds=(0, 1, 2), dataset=private), tmp_path / "model.zip"
    assert run_export(model, path, "-f", "0", "2") == 0
    assert not any(word in path.read_bytes() for word in (b"case_17", b"optimizer", str(tmp_path).encode()))
    assert run_predict(model, scans, tmp_path / "direct", "-f", 0, 2) == run_predict(path, scans, out) == 0
    np.testing.assert_array_equal(read_voxels(out / "a.nii.gz"), read_voxels(tmp_path / "direct" / "a.nii.gz"))
    zipfile.ZipFile(path).extractall(tmp_path / "installed")
    upstream = run_upstream_predict(
        tmp_path / "installed" / model.parent.name / model.name, scans, tmp_path / "upstream"
    )
    assert np.mean(read_voxels(upstream / "a.nii.gz") == read_voxels(out / "a.nii.gz")) > 0.998


def test_export_zip_contains_first_stage_and_postprocessing(tmp_path, scans, out):
    model = make_cascade(tmp_path, trainer="nnUNetTrainerFast")
    steps = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"] * 2,
        "postprocessing_kwargs": [{"labels_or_regions": [1, 2]}, {"labels_or_regions": 2}],
    }
    (model / "postprocessing.json").write_text(json.dumps(steps))
    assert run_export(model, tmp_path / "m.zip") == 0
    assert load_model(tmp_path / "m.zip").largest_only == [[1, 2], [2]]
    assert run_predict(model, scans, tmp_path / "direct") == run_predict(tmp_path / "m.zip", scans, out) == 0
    np.testing.assert_array_equal(read_voxels(out / "a.nii.gz"), read_voxels(tmp_path / "direct" / "a.nii.gz"))


@pytest.mark.parametrize(("name", "existing"), [("m.zip", "m.zip"), ("m.onnx", "m.json"), ("m.pt", "other")])
def test_export_replaces_no_file(tmp_path, model, name, existing):
    (tmp_path / existing).write_text("mine")
    assert run_export(model, tmp_path / name) == 1
    assert [path.read_text() for path in tmp_path.iterdir() if path.is_file()] == ["mine"]


@pytest.mark.parametrize("network", ["", "TGUNet", "MSFANet", "CAUNetPP", "DenseBiFPN"])
def test_export_preserves_logits_in_zip_onnx_and_openvino(tmp_path, network, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")  # for the session below
    trainer = f"nnUNetTrainer{network}_5steps"
    build = get_trainer_class(trainer).build_network_architecture
    model = make_model(tmp_path, trainer=trainer, build=build)
    assert run_export(model, tmp_path / "m.zip") == run_export(tmp_path / "m.zip", tmp_path / "m.onnx") == 0

    loaded, tile = load_model(model), torch.randn(1, 1, 8, 16, 16)
    reference = build(loaded.plans, loaded.configuration, 1, 3, False).eval()
    reference.load_state_dict(loaded.weights[0])
    expected = reference(tile).detach()
    import onnxruntime

    logits = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["logits"], {"image": tile.numpy()})[0]
    np.testing.assert_allclose(logits, expected, atol=2e-3)
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
    constants = json.loads((tmp_path / "m.json").read_text())
    assert (constants["patch_size"], constants["channels"][0]["std"]) == ([8, 16, 16], 150)
    if has_openvino():
        backend = get_backend(loaded, CPU, voxel_count=2**40)
        assert isinstance(backend, OpenVinoBackend)
        np.testing.assert_allclose(next(backend(tile)), expected, atol=2e-3)


def test_export_onnx_rejects_graph_that_differs_from_torch(tmp_path, model, monkeypatch):
    monkeypatch.setattr(onnx_export, "TOLERANCE", 1e-12)
    assert run_export(model, tmp_path / "m.onnx") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["results"]


# Runs without the plugin's .pth file (-S), and fails if anything imports the plugin.
UPSTREAM_ONLY_SCRIPT = """
import sys
sys.path[:], sys.modules["nnunet_ext"] = sys.argv[4:], None
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.model_sharing.model_import import install_model_from_zip_file
from nnunetv2.utilities.file_path_utilities import get_output_folder

install_model_from_zip_file(sys.argv[1])
predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
predictor.initialize_from_trained_model_folder(get_output_folder(7), None)
predictor.predict_from_files_sequential(sys.argv[2], sys.argv[3])
"""


@pytest.mark.slow
@pytest.mark.upstream
def test_export_zip_of_planned_network_runs_without_plugin(tmp_path, nnunet_directories, scans, out):
    trainer, path = "nnUNetTrainerFast_Muon_NoMirroring_5steps", tmp_path / "m.zip"
    model = make_model(tmp_path / "trained", trainer=trainer, mirror=None)
    assert run_export(model, path) == run_predict(path, scans, out) == 0
    assert (load_model(path).trainer_name, load_model(path).mirrors_every_axis) == (trainer, False)
    environment = {name: value for name, value in os.environ.items() if name != "nnUNet_extTrainer"}
    (upstream := tmp_path / "upstream").mkdir()
    command = [sys.executable, "-S", "-c", UPSTREAM_ONLY_SCRIPT, path, scans, upstream, *sys.path]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert np.mean(read_voxels(upstream / "a.nii.gz") == read_voxels(out / "a.nii.gz")) > 0.998


USER_TRAINERS = """
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class OtherLoss(nnUNetTrainer):
    pass

class OtherSlope(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(*args, **kwargs):
        network = nnUNetTrainer.build_network_architecture(*args, **kwargs)
        network.encoder.stages[0][0].convs[0].nonlin.negative_slope = 0.2
        return network
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        ("OtherLoss", "nnUNetTrainer"),
        ("OtherSlope", "OtherSlope"),
        ("nnUNetTrainerBN_5steps", "nnUNetTrainerBN"),
        ("nnUNetTrainerTGUNet", "nnUNetTrainerTGUNet"),
    ],
)
def test_export_zip_renames_trainer_only_if_network_is_equal(tmp_path, trainer, expected, monkeypatch):
    (tmp_path / "user").mkdir()
    (tmp_path / "user" / "user_trainers.py").write_text(USER_TRAINERS)
    monkeypatch.setenv("nnUNet_extTrainer", f"{tmp_path / 'user'}{os.pathsep}{os.environ['nnUNet_extTrainer']}")
    model = make_model(tmp_path, trainer=trainer, build=find_trainer(trainer).build_network_architecture)
    assert run_export(model, tmp_path / "m.zip") == 0
    assert load_model(tmp_path / "m.zip").directory.name == f"{expected}__nnUNetPlans__3d_fullres"
