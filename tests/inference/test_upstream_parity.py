import json
import pickle

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import nnUNetTrainerBN
from PIL import Image

import nnunet_ext
from nnunet_ext.inference.backends import selection
from nnunet_ext.inference.backends.selection import has_openvino
from nnunet_ext.inference.sliding_window import accumulator, slab_stream
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import make_image, save_image
from tests.inference.builders import (
    MANY_LABELS,
    REGIONS,
    make_cascade,
    make_model,
    make_scan,
    read_table,
    read_voxels,
    run_predict,
    run_upstream_predict,
)

TORCH_RESAMPLER = {
    "resampling_fn_probabilities": "resample_torch_fornnunet",
    "resampling_fn_probabilities_kwargs": {"is_seg": False, "force_separate_z": False},
}
MODELS = {
    "3d": {"mirror": (0, 1, 2)},
    "2d": {"name": "2d", "patch": (16, 16), "mirror": (0, 1)},
    "residual folds": {"residual": True, "folds": (0, 1, 3)},
    "regions": {"dataset": REGIONS, "mirror": None, "trainer": "nnUNetTrainer_250epochs_NoMirroring"},
    "batch norm": {"trainer": "nnUNetTrainerBN", "build": nnUNetTrainerBN.build_network_architecture},
    "transposed": {"plans": {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}},
    "larger tile than scan": {"patch": (16, 24, 36)},
    "two channels": {"channels": ("T1", "CT")},
    "reorienting": {"plans": {"image_reader_writer": "SimpleITKIOWithReorient"}},
    "nibabel": {"plans": {"image_reader_writer": "NibabelIOWithReorient"}},
    "ignore label": {"dataset": {"labels": {"background": 0, "organ": 1, "lesion": 2, "ignore": 3}}},
    "torch resampler": {"config": TORCH_RESAMPLER},
}


def assert_outputs_agree(actual_directory, upstream, name="a.nii.gz"):
    actual, expected = read_voxels(actual_directory / name), read_voxels(upstream / name)
    assert len(np.unique(expected)) == 3
    assert np.mean(actual == expected) > 0.998
    actual, expected = (np.load(directory / "a.npz")["probabilities"] for directory in (actual_directory, upstream))
    assert np.percentile(np.abs(actual - expected), 95) < 5e-3  # float16 sums are coarse in a scan's corners.


def load_properties(directory):
    if (file := directory / "a.pkl").exists():
        return pickle.loads(file.read_bytes())
    from nnunetv2.utilities.serialization import load_properties

    return load_properties(str(directory / "a"))


def save_case(directory, channels, orientation="LPS"):
    for channel in range(channels):
        array = np.pad(make_scan(seed=channel), [(1, 0), (2, 1), (0, 3)])  # A border of zeros is cropped.
        save_image(sitk.DICOMOrient(make_image(array), orientation), directory / f"a_{channel:04d}.nii.gz")
    return directory


UPSTREAM_MODELS = {"reorienting", "regions", "torch resampler"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.upstream] * (name in UPSTREAM_MODELS)) for name in MODELS]
)
def test_predict_matches_upstream(tmp_path, out, name):
    model = make_model(tmp_path, **MODELS[name])
    scans = save_case(tmp_path / "scans", len(MODELS[name].get("channels", "x")), "PRI")
    assert run_predict(model, scans, out, "--save_probabilities", "-step_size", 0.7) == 0
    upstream = run_upstream_predict(model, scans, tmp_path / "upstream", tile_step_size=0.7)
    assert_outputs_agree(out, upstream)
    actual, expected = (load_properties(directory) for directory in (out, upstream))
    assert actual.keys() == expected.keys()
    for key in actual:
        for part, value in expected[key].items() if isinstance(expected[key], dict) else [(None, expected[key])]:
            actual_value = actual[key][part] if part else actual[key]
            assert actual_value == value if isinstance(value, str) else np.allclose(actual_value, value, atol=1e-4)


@pytest.mark.skipif(not has_openvino(), reason="needs OpenVINO")
@pytest.mark.parametrize("name", ["2d", "residual folds", "batch norm"])
def test_openvino_matches_upstream(tmp_path, scans, out, name, monkeypatch):
    monkeypatch.setattr(selection, "CONVERSION_VOXELS", 1)
    monkeypatch.setattr(selection.TorchBackend, "__call__", None)
    model = make_model(tmp_path, **MODELS[name])
    assert run_predict(model, scans, out, "--save_probabilities") == 0
    assert_outputs_agree(out, run_upstream_predict(model, scans, tmp_path / "upstream"))


def test_predict_matches_upstream_with_thick_slices_and_sums_on_disk(tmp_path, model, out, monkeypatch):
    monkeypatch.setattr(accumulator, "HOST_MEMORY_BUDGET", 10_000)
    monkeypatch.setattr(slab_stream, "SLAB_VOXELS", 1)
    image = make_image(make_scan((6, 24, 36)))
    image.SetSpacing((0.6, 0.6, 5))
    scans = save_image(image, tmp_path / "scans" / "a_0000.nii.gz").parent
    assert run_predict(model, scans, out, "--save_probabilities", "--disable_tta") == 0
    assert_outputs_agree(out, run_upstream_predict(model, scans, tmp_path / "upstream", use_mirroring=False))
    assert [path.name for path in out.glob(".*")] == [".nnunet-ext"]


def test_cascade_matches_upstream_with_given_and_computed_first_stage(tmp_path, scans, out):
    model = make_cascade(tmp_path)
    first = run_upstream_predict(model.with_name("nnUNetTrainer__nnUNetPlans__3d_lowres"), scans, tmp_path / "first")
    upstream = run_upstream_predict(model, scans, tmp_path / "upstream", previous=first)
    assert run_predict(model, scans, out, "--save_probabilities", "-prev_stage_predictions", first) == 0
    assert_outputs_agree(out, upstream)
    assert run_predict(model, scans, tmp_path / "both") == 0
    assert np.mean(read_voxels(tmp_path / "both" / "a.nii.gz") == read_voxels(upstream / "a.nii.gz")) > 0.99


def test_predict_matches_upstream_on_2d_image(tmp_path, out):
    model = make_model(tmp_path, **MODELS["2d"])
    scans = save_image(make_scan((40, 50)), tmp_path / "scans" / "a_0000.nii.gz").parent
    assert run_predict(model, scans, out, "--save_probabilities") == 0
    assert_outputs_agree(out, run_upstream_predict(model, scans, tmp_path / "upstream"))
    organ = read_table(out / "volumes.csv")[0]
    assert (float(organ["area_mm2"]), organ["volume_ml"]) == (int(organ["voxels"]) * 0.375, "")


def test_predict_matches_upstream_on_color_png(tmp_path, scans, out):
    raster = {"plans": {"image_reader_writer": "NaturalImage2DIO"}, "dataset": {"file_ending": ".png"}}
    model = make_model(tmp_path, "2d", patch=(16, 16), channels="RGB", **raster)
    Image.fromarray((make_scan((40, 50, 3)) // 8 + 128).astype(np.uint8)).save(scans / "a_0000.png")
    assert run_predict(model, scans, out, "--save_probabilities") == 0
    assert_outputs_agree(out, run_upstream_predict(model, scans, tmp_path / "upstream"), "a.png")
    assert read_table(out / "volumes.csv")[0]["volume_ml"] == ""


@pytest.mark.upstream
def test_saved_probabilities_load_in_upstream_ensembling(tmp_path, model, scans, out):
    from nnunetv2.ensembling.ensemble import merge_files
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    from nnunet_ext.utils.files import read_json

    assert run_predict(model, scans, out, "--save_probabilities") == 0
    plans = PlansManager(str(out / "plans.json"))
    labels = plans.get_label_manager(read_json(out / "dataset.json"))
    merge_files([str(out / "a.npz")], str(tmp_path / "merged"), ".nii.gz", plans.image_reader_writer_class(), labels)
    np.testing.assert_array_equal(read_voxels(tmp_path / "merged.nii.gz"), read_voxels(out / "a.nii.gz"))


@pytest.mark.upstream(since="2.9")
@pytest.mark.parametrize("options", [MODELS["residual folds"], MODELS["2d"], {"dataset": MANY_LABELS}])
def test_predict_matches_upstream_streaming_predictor(tmp_path, scans, out, options):
    from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming

    model = make_model(tmp_path, **options)
    assert run_predict(model, scans, out) == 0
    upstream = nnUNetPredictorStreaming(device=torch.device("cpu"), allow_tqdm=False, quiet=True)
    upstream.initialize_from_trained_model_folder(str(model), None)
    # Features are summed in float32 here. In float16, they underflow in the corners of the scan.
    dtype = torch.float32 if "dataset" in options else torch.float16
    upstream.predict_from_files_streaming(str(scans), str(tmp_path / "upstream"), ring_dtype=dtype)
    assert np.mean(read_voxels(out / "a.nii.gz") == read_voxels(tmp_path / "upstream" / "a.nii.gz")) > 0.998


def test_predict_matches_upstream_on_tiff_volume_with_spacing(tmp_path, out):
    model = make_model(tmp_path, plans={"image_reader_writer": "Tiff3DIO"}, dataset={"file_ending": ".tif"})
    scans, volume = tmp_path / "stacks", make_scan().astype(np.float32)
    scans.mkdir()
    volume[0, :3] = 0
    tifffile.imwrite(scans / "a_0000.tif", volume)
    (scans / "a.json").write_text(json.dumps({"spacing": [2.0, 0.5, 0.6]}))
    upstream = run_upstream_predict(model, scans, tmp_path / "upstream")
    (scans / "a_0000.tif").unlink()
    volume[0, :3] = np.nan
    tifffile.imwrite(scans / "a.tif", volume)  # Without a channel suffix, nnU-Net would miss the spacing file.
    assert run_predict(model, scans, out) == 0
    mask = tifffile.imread(out / "a.tif")
    assert np.mean(mask == tifffile.imread(upstream / "a.tif")) > 0.998
    assert json.loads((out / "a.json").read_text()) == {"spacing": [2.0, 0.5, 0.6]}
    assert float(read_table(out / "volumes.csv")[0]["volume_ml"]) == pytest.approx((mask == 1).sum() * 6e-4, abs=1e-3)
    tifffile.imwrite(scans / "a.tif", volume + 1024)
    with pytest.raises(UserError, match="not in Hounsfield"):
        nnunet_ext.segment(scans, model)


def test_predict_reads_4d_file_as_channels(tmp_path, out):
    model, scans = make_model(tmp_path, **MODELS["two channels"]), save_case(tmp_path / "scans", 2)
    channels = [sitk.ReadImage(path) for path in sorted(scans.iterdir())]
    (tmp_path / "4d").mkdir()
    sitk.WriteImage(sitk.JoinSeries(channels), tmp_path / "4d" / "a_0000.nii.gz")
    assert run_predict(model, scans, out) == run_predict(model, tmp_path / "4d", tmp_path / "joined") == 0
    np.testing.assert_array_equal(read_voxels(tmp_path / "joined" / "a.nii.gz"), read_voxels(out / "a.nii.gz"))
