import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import nnunet_ext
from nnunet_ext.cli import main
from nnunet_ext.inference.backends.network_builder import build_fold_ensemble
from nnunet_ext.inference.model import load_model
from nnunet_ext.inference.model.allowlist import UntrustedModelError
from nnunet_ext.utils.errors import UserError
from tests.imaging.builders import iter_corrupt_copies
from tests.inference.builders import edit_json, make_cascade, make_model, read_voxels, run_predict

OLD_TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

class OldTrainer(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(architecture_class_name, kwargs, imports, inputs, outputs, enable_deep_supervision):
        return get_network_from_plans(architecture_class_name, kwargs, imports, inputs, outputs, True, False)
"""


class DirectoryCreator:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_load_model_runs_no_code_from_checkpoint(tmp_path, model):
    path = model / "fold_0" / "checkpoint_final.pth"
    torch.save(torch.load(path, weights_only=False) | {"logging": DirectoryCreator(tmp_path / "ran")}, path)
    with pytest.raises(UntrustedModelError, match="could run code"):
        load_model(model)
    assert not (tmp_path / "ran").exists()


def test_load_model_reports_corrupt_checkpoint(model):
    (model / "fold_0" / "checkpoint_final.pth").write_text("<html>Not found</html>")
    with pytest.raises(UserError, match="corrupt"):
        load_model(model)


@pytest.mark.parametrize(
    ("default", "other"),
    [
        ("dynamic_network_architectures.architectures.unet.PlainConvUNet", "builtins.dict"),
        ("torch.nn.LeakyReLU", "builtins.print"),
        ("torch.nn.LeakyReLU", "torch.nn.init.uniform_"),
        ("torch.nn.LeakyReLU", "torch.nn.modules.module.torch.jit.ScriptModule"),
        ("torch.nn.LeakyReLU", "torch.jit.ScriptModule"),
        ("SimpleITKIO", "BaseReaderWriter"),
        ("resample_data_or_seg_to_shape", "deepcopy"),
        ("CTNormalization", "ABC"),
        ("DefaultPreprocessor", "tqdm"),
        ("LabelManager", "time"),
    ],
)
def test_load_model_rejects_names_outside_allowlist(model, default, other):
    plans = model / "plans.json"
    plans.write_text(plans.read_text().replace(f'"{default}"', f'"{other}"'))
    with pytest.raises(UntrustedModelError, match=f"names the .* '{other}'"):
        load_model(model)


def test_load_model_validates_inherited_names(model):
    def add_inheritance(plans):
        base = plans["configurations"]["3d_fullres"] | {"resampling_fn_seg": "deepcopy"}
        plans["configurations"] = {"base": base, "3d_fullres": {"inherits_from": "base"}}

    edit_json(model / "plans.json", add_inheritance)
    with pytest.raises(UserError, match="deepcopy"):
        load_model(model)


def test_load_model_selects_folds(tmp_path, caplog):
    model = make_model(tmp_path, folds=(0, 2, "all"))
    (model / "fold_3").mkdir()
    assert (list(load_model(model).checkpoints), "without fold_3" in caplog.text) == (["0", "2"], True)
    assert list(load_model(model, ["all"]).checkpoints) == ["all"]
    with pytest.raises(UserError, match=r"fold 1\. Folds that have it: 0, 2, all"):
        load_model(model, [0, 1])
    with pytest.raises(UserError, match=r"no checkpoint_best\.pth"):
        load_model(model, checkpoint="checkpoint_best.pth")


@pytest.mark.slow
def test_build_fold_ensemble_rejects_mismatched_weights(tmp_path, model):
    edit_json(model / "dataset.json", lambda dataset: dataset["labels"].update(more=3))
    with pytest.raises(UserError, match="do not fit"):
        build_fold_ensemble(load_model(model))
    with pytest.raises(UserError, match=r"Elsewhere.*not installed.*nnUNet_extTrainer"):
        build_fold_ensemble(
            load_model(make_model(tmp_path, trainer="Elsewhere", build=lambda *_: torch.nn.Conv3d(1, 3, 1)))
        )


@pytest.mark.slow
def test_predict_uses_planned_network_for_missing_or_old_trainer(tmp_path, model, scans, out, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "old_trainer.py").write_text(OLD_TRAINER)
    monkeypatch.setenv("nnUNet_extTrainer", f"{tmp_path / 'own'}{os.pathsep}{os.environ['nnUNet_extTrainer']}")
    assert run_predict(model, scans, out) == 0
    for trainer in ("nnUNetTrainer_2000_epochs_DA5NoMirroring", "OldTrainer"):
        assert run_predict(make_model(tmp_path, trainer=trainer), scans, tmp_path / trainer) == 0
        assert (read_voxels(tmp_path / trainer / "a.nii.gz") == read_voxels(out / "a.nii.gz")).all()


def test_load_model_reports_each_missing_plans_key(model):
    original = json.loads((model / "plans.json").read_text())
    key_paths = [[key] for key in original] + [
        ["configurations", "3d_fullres", key] for key in original["configurations"]["3d_fullres"]
    ]
    for *parents, key in key_paths:
        plans = inner = json.loads(json.dumps(original))
        for parent in parents:
            inner = inner[parent]
        del inner[key]
        (model / "plans.json").write_text(json.dumps(plans))
        if key == "label_manager":
            build_fold_ensemble(load_model(model))
        else:
            with pytest.raises(UserError, match="do not describe"):
                load_model(model)


def test_load_model_reports_corrupt_zips(tmp_path, model):
    path = tmp_path / "model.zip"
    assert main(["export", "-m", str(model), "-o", str(path)]) == 0
    original = path.read_bytes()
    from_the_end = (copy[::-1] for copy in iter_corrupt_copies(original[::-1], 80, 600))
    rejected_count = 0
    for content in (original[:-30], *iter_corrupt_copies(original, 30, len(original)), *from_the_end):
        path.write_bytes(content)
        try:
            load_model(path)
        except UserError:
            rejected_count += 1
    assert rejected_count > 50


def test_load_model_rejects_zip_bomb(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("fold_0/checkpoint_final.pth", bytes(80 * 2**20))
    with pytest.raises(UserError, match="unpacks to 80 MiB"):
        load_model(tmp_path / "m.zip")


def test_load_model_requires_configuration_for_several_models(tmp_path):
    make_model(tmp_path / "results")
    make_model(tmp_path / "results", "2d", patch=(16, 16))
    path = tmp_path / shutil.make_archive(str(tmp_path / "both"), "zip", tmp_path / "results")
    with pytest.raises(UserError, match="Choose one with -c"):
        load_model(path)
    assert load_model(path, configuration="2d").configuration.patch_size == [16, 16]


def test_cascade_reports_missing_first_stage(tmp_path, scans, out, capsys):
    model = make_cascade(tmp_path)
    shutil.rmtree(model.with_name("nnUNetTrainer__nnUNetPlans__3d_lowres"))
    assert run_predict(model, scans, out) == 1
    assert "-prev_stage_predictions" in capsys.readouterr().err


def test_predict_accepts_upstream_flags(nnunet_directories, scans, out, capsys):
    make_model(nnunet_directories["nnUNet_results"])
    argv = (
        f"predict -i {scans} -o {out} -d 7 -f 0 -npp 1 -nps 1 -device cpu --disable_progress_bar --verbose -c".split()
    )
    assert main([*argv, "2d"]) == 1
    assert "nnUNetTrainer__nnUNetPlans__3d_fullres" in capsys.readouterr().err
    assert main([*argv, "3d_fullres"]) == 0
    assert (out / "a.nii.gz").exists()


@pytest.mark.upstream(since="2.9")
def test_load_model_accepts_layer_of_trusted_package(model, monkeypatch):
    plans = model / "plans.json"
    plans.write_text(
        plans.read_text().replace("torch.nn.LeakyReLU", "nnunet_ext.inference.backends.network_builder.FoldEnsemble")
    )
    with pytest.raises(UntrustedModelError):
        load_model(model)
    monkeypatch.setenv("nnUNet_trusted_packages", "nnunet_ext.inference")
    load_model(model)


@pytest.mark.upstream
def test_predict_runs_hub_download(tmp_path, model, scans, out):
    """The stored checkpoint has the weights of ``model``, in half precision as nnU-Net 2.9.2's hub code writes them."""
    root = tmp_path / "snapshots" / "revision"
    variant = root / model.parent.name / "MyTrainer__nnUNetPlans__3d_fullres"
    shutil.copytree(model, variant, ignore=shutil.ignore_patterns("*.pth"))
    stored = shutil.copy(Path(__file__).with_name("stored") / "hub_checkpoint.safetensors", tmp_path / "blob")
    (variant / "fold_0" / "checkpoint_final.safetensors").symlink_to(stored)
    scores = {"cv_dice_per_label": {"1": 0.9, "2": None}}
    (root / "model_info.json").write_text(json.dumps({"variants": {variant.name: scores}}))

    loaded = load_model(root)
    assert {weight.dtype for weight in loaded.weights[0].values()} == {torch.float16, torch.float32}
    path = model / "fold_0" / "checkpoint_final.pth"
    weights = {key: weight.float() for key, weight in loaded.weights[0].items()}
    torch.save(torch.load(path, weights_only=False) | {"network_weights": weights}, path)
    assert run_predict(variant, scans, out) == run_predict(model, scans, tmp_path / "expected") == 0
    assert (read_voxels(out / "a.nii.gz") == read_voxels(tmp_path / "expected" / "a.nii.gz")).all()
    nnunet_ext.export(loaded, tmp_path / "m.zip")
    assert loaded.validation_dice == load_model(tmp_path / "m.zip").validation_dice == {"organ": 0.9}
