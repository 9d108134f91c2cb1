import importlib.util
import logging
import os
import sys
import warnings

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import nnunet_ext
from nnunet_ext.acceleration.config import AccelerationConfig
from nnunet_ext.inference import predictor
from nnunet_ext.inference.backends import selection
from nnunet_ext.inference.backends.network_builder import build_fold_ensemble
from nnunet_ext.inference.backends.runtimes import CPU, TorchBackend
from nnunet_ext.inference.backends.selection import get_backend, has_openvino
from nnunet_ext.trainers.registry import get_trainer_class
from tests.imaging.builders import make_ct_slices, make_image, save_dicom
from tests.inference.builders import MANY_LABELS, REGIONS, make_cascade, make_model, make_scan, run_predict

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def compute_mask(model, **settings):
    image = nnunet_ext.segment(make_image(make_scan()), model, nnunet_ext.Settings(**settings))
    return sitk.GetArrayFromImage(image)


def test_get_backend_builds_once_per_model(model, monkeypatch):
    built = []
    monkeypatch.setattr(selection, "build_fold_ensemble", lambda each: built.append(1) or build_fold_ensemble(each))
    loaded = nnunet_ext.load_model(model)
    np.testing.assert_array_equal(compute_mask(loaded, device="cpu"), compute_mask(loaded, device="cpu"))
    assert len(built) == 1


def test_build_fold_ensemble_skips_random_initialization(model, monkeypatch):
    loaded, states = nnunet_ext.load_model(model), []
    original = torch.nn.Conv3d.reset_parameters

    def record_state(layer):
        original(layer)
        states.append(torch.get_rng_state())

    monkeypatch.setattr(torch.nn.Conv3d, "reset_parameters", record_state)
    build_fold_ensemble(loaded)
    assert len(states) > 1
    assert all(torch.equal(state, torch.get_rng_state()) for state in states)


@pytest.mark.parametrize(("folds", "is_detached"), [((0,), True), ((0, 1), False)])
def test_backend_detaches_head_of_single_fold_with_many_classes(tmp_path, folds, is_detached):
    model, tile = (
        nnunet_ext.load_model(make_model(tmp_path, folds=folds, dataset=MANY_LABELS)),
        torch.randn(1, 1, 8, 16, 16),
    )
    backend = get_backend(model, CPU)
    output = next(backend(tile))[0]
    assert len(output) == (8 if is_detached else 20)
    expected = build_fold_ensemble(model).folds[0](tile)[0]
    torch.testing.assert_close(backend.head(output) if is_detached else output, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("limit", "expected"), [(1, [16, 1]), (0, [16, 1, "cpu"])])
def test_predictor_retries_after_out_of_memory(model, limit, expected, monkeypatch, caplog):
    """The failure comes after slabs have been written, so a retry must not add to their probabilities."""
    loaded, attempts, settings = nnunet_ext.load_model(model), [], nnunet_ext.Settings(sums_on_device=False)

    def segment_scan(device):
        actual, probabilities = predictor.Predictor(loaded, settings), np.zeros((3, 22, 24, 36), np.float32)
        actual.device = torch.device(device)
        prepared = actual.prepare(make_scan((22, 24, 36))[None], {"spacing": (1.6, 0.9, 0.7)})
        return actual.segment(prepared, probabilities), probabilities

    class SmallGpuBackend(TorchBackend):
        tile_count = 0

        def __call__(self, tiles):
            if not self.tile_count:
                attempts.append(len(tiles))
            self.tile_count += len(tiles)
            if self.tile_count > 40 and len(tiles) > limit:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().__call__(tiles)

    def get_fake_backend(model, device, voxel_count):
        backend = get_backend(model, CPU)
        if device == CPU:
            attempts.append("cpu")
            return backend
        return SmallGpuBackend(
            build_fold_ensemble(model), backend.shape, AccelerationConfig.resolve(CPU, training=False)
        )

    expected_mask, expected_probabilities = segment_scan("cpu")
    monkeypatch.setattr("nnunet_ext.inference.sliding_window.slab_stream.SLAB_VOXELS", 1)
    monkeypatch.setattr(predictor, "get_backend", get_fake_backend)
    mask, probabilities = segment_scan("meta")
    assert attempts == expected
    assert np.mean(mask == expected_mask) > 0.999
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    assert np.abs(probabilities - expected_probabilities).mean() < 1e-3
    assert "Retrying with device=meta, accumulator_device=cpu, batch_size=1" in caplog.text


def test_get_backend_uses_torch_if_openvino_fails(model, scans, out, monkeypatch, capsys):
    monkeypatch.setattr(selection, "CONVERSION_VOXELS", 1)
    monkeypatch.setattr(selection, "has_openvino", lambda: True)
    monkeypatch.setattr(selection, "OpenVinoBackend", None)
    assert run_predict(model, scans, out) == 0
    assert "Using torch" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not has_openvino() or not importlib.util.find_spec("onnxruntime"), reason="needs both runtimes")
def test_runtimes_restore_process_state_and_load_no_telemetry(tmp_path, out, monkeypatch):
    trainer = "nnUNetTrainerMSFANet_5steps"
    directory = make_model(tmp_path, trainer=trainer, build=get_trainer_class(trainer).build_network_architecture)
    series, model = save_dicom(make_ct_slices(make_scan()), tmp_path / "series"), nnunet_ext.load_model(directory)
    monkeypatch.setattr(selection, "CONVERSION_VOXELS", 1)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    random_state = torch.get_rng_state()

    assert not nnunet_ext.predict(series, out, model, nnunet_ext.Settings(orientation="LPS", device="cpu")).failures
    assert isinstance(get_backend(model, CPU), selection.OpenVinoBackend)
    nnunet_ext.export(model, tmp_path / "model.onnx")
    assert "openvino_telemetry" not in sys.modules
    assert "ORT_DISABLE_TELEMETRY" not in os.environ
    assert not logging.getLogger("pydicom").disabled
    assert not any("dicom" in str(module) for _, _, _, module, _ in warnings.filters)
    assert torch.equal(torch.get_rng_state(), random_state)


CUDA_MODELS = {
    "folds": lambda parent: make_model(parent, folds=(0, 1), mirror=(0, 1, 2)),
    "2d regions": lambda parent: make_model(parent, "2d", patch=(16, 16), dataset=REGIONS),
    "thick slices": lambda parent: make_model(parent, config={"spacing": [4, 0.6, 0.6]}),
    "many classes": lambda parent: make_model(parent, dataset=MANY_LABELS),
    "cascade": make_cascade,
    "ensemble": lambda parent: [make_model(parent), make_model(parent, "2d", patch=(16, 16))],
}


@requires_cuda
@pytest.mark.parametrize("name", CUDA_MODELS)
@pytest.mark.parametrize("settings", [{}, {"sums_on_device": False, "fast": True}])
def test_cuda_mask_matches_cpu(tmp_path, name, settings, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = CUDA_MODELS[name](tmp_path)
    actual, expected = (compute_mask(model, device=device, **settings) for device in ("cuda", "cpu"))
    assert np.mean(actual == expected) > 0.995
    assert "Retrying" not in caplog.text


@requires_cuda
def test_cuda_out_of_memory_still_returns_mask(model, caplog):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        image = nnunet_ext.segment(make_image(make_scan((60, 120, 120))), model, nnunet_ext.Settings(fast=True))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Retrying" in caplog.text
    assert len(np.unique(sitk.GetArrayFromImage(image))) == 3
