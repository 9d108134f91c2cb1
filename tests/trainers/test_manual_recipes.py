"""Each recipe of docs/recipes.md runs as written, but for its length, and has the effect that it describes."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from nnunet_ext.benchmark.local_executor import LocalExecutor
from nnunet_ext.utils.files import read_json
from tests.benchmark.cohort import FakeExecutor, write_dataset
from tests.imaging.builders import save_image
from tests.inference.builders import make_model, make_scan
from tests.trainers.cohort import load_fold_checkpoint, make_cohort, make_trainer, train

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
RECIPES = {
    section.partition("\n")[0]: "\n".join(re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL))
    for section in PAGE.split("\n## ")[1:]
}


def run_recipe(title):
    """Run the recipe with 2 steps in place of 500, and return its variables."""
    Path("recipe.py").write_text(
        "import nnunet_ext\n" + re.sub(r"(?<![0-9])500", "2", RECIPES[title]), encoding="utf-8"
    )
    return runpy.run_path("recipe.py")


def shorten_trainer(trainer):
    return type(trainer.__name__, (trainer,), {"steps": 2, "seed": 1})


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, nnunet_directories, thread_pools, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nnunetv2.training.logging.nnunet_logger.MetaLogger.plot_progress_png", lambda *_: None)


@pytest.fixture
def preprocessed_directory(nnunet_directories):
    return make_cohort(nnunet_directories, 4)


def test_recipes_all_have_test():
    assert set(re.findall(r'run_recipe\("(.*?)"\)', Path(__file__).read_text(encoding="utf-8"))) == set(RECIPES)


def test_report_recipe_scores_validation_cases(nnunet_directories):
    write_dataset(nnunet_directories["nnUNet_raw"], "Dataset004_Hippocampus")
    variables = run_recipe("From a dataset to a report")
    assert len(list(variables["model"].glob("fold_*/validation/*.nii.gz"))) == 6
    assert all(f"toy_{index}" in Path("report/metrics.csv").read_text() for index in range(6))
    assert len(variables["summary"]["models"]) == 1


def test_loss_recipe_trains_with_tversky_loss(preprocessed_directory):
    variables = run_recipe("Your own loss")
    assert "TverskyLoss" in (variables["model"] / "fold_0" / "run.json").read_text()
    # One true positive, one false positive, two false negatives, and an ignored voxel that is predicted as foreground.
    prediction, target = torch.tensor([[1, 1, 0, 0, 0, 1]]), torch.tensor([[[1, 0, 1, 1, 0, 2]]])
    logits = 100.0 * torch.stack([1 - prediction, prediction], 1)
    expected = 1 - (1 + 1) / (1 + 0.3 * 1 + 0.7 * 2 + 1)
    assert variables["TverskyLoss"](ignore_label=2)(logits, target).item() == pytest.approx(expected)


def test_optimizer_recipe_sets_optimizer_and_learning_rate(preprocessed_directory):
    variables = run_recipe("Your own optimizer")
    # The last of two steps is halfway through the cosine, and in the first epoch of the scheduler.
    for name, optimizer_class, learning_rate in [
        ("AdamWCosine", torch.optim.AdamW, 1.5e-4),
        ("RAdam", torch.optim.RAdam, 1e-3),
    ]:
        optimizer = train(shorten_trainer(variables[f"nnUNetTrainer{name}"]), number=4).optimizer
        assert type(optimizer) is optimizer_class
        assert float(optimizer.param_groups[0]["lr"]) == pytest.approx(learning_rate, rel=0.02)


def test_augmentation_recipe_inverts_some_patches(preprocessed_directory):
    trainer = make_trainer(shorten_trainer(run_recipe("Your own augmentation")["nnUNetTrainerInverted"]), number=4)
    type(trainer).steps, contrasts = 8, []

    def record_contrasts(batch):
        for image, target in zip(batch["data"], batch["target"][0], strict=True):
            contrasts.append(float(image[target > 0].mean() - image[target == 0].mean()))
        return {"loss": torch.zeros(())}

    trainer.train_step = record_contrasts
    trainer.run_training()
    assert np.nanmin(contrasts) < -1 < 1 < np.nanmax(contrasts)


def test_block_recipe_trains_second_transformer(preprocessed_directory):
    trainer = train(shorten_trainer(run_recipe("Changing a block of TGU-Net")["nnUNetTrainerDeepTGUNet"]), number=4)
    assert trainer.optimizer.state[trainer.unwrapped_network.transformer[1].mlp[1].weight]["momentum_buffer"].any()
    weights = load_fold_checkpoint(trainer.output_folder)["network_weights"]
    assert {"transformer.0.mlp.1.weight", "transformer.1.mlp.1.weight"} <= weights.keys()


def test_resenc_recipe_compares_three_rows(nnunet_directories, monkeypatch):
    name = write_dataset(nnunet_directories["nnUNet_raw"], "Dataset004_Hippocampus").name
    monkeypatch.setattr(LocalExecutor, "run", FakeExecutor(nnunet_directories["nnUNet_raw"]).run)
    outcome = run_recipe("Comparing with ResEnc")["outcome"]
    plans = read_json(nnunet_directories["nnUNet_preprocessed"] / name / "nnUNetResEncUNetLPlans.json")
    assert plans["configurations"]["3d_fullres"]["architecture"]["network_class_name"].endswith("ResidualEncoderUNet")
    assert not outcome.failures
    assert {
        path.name.removesuffix("__3d_fullres") for path in (nnunet_directories["nnUNet_results"] / name).glob("nn*")
    } == {
        "nnUNetTrainer_2steps__nnUNetPlans",
        "nnUNetTrainer_2steps__nnUNetResEncUNetLPlans",
        "nnUNetTrainerTGUNet_2steps__nnUNetPlans",
    }


def test_sparse_label_recipe_trains_with_ignore_label(tmp_path):
    for index in range(2):
        scan = np.random.default_rng(index).normal(0, 300, (8, 16, 16)).astype(np.int16)
        mask = (scan > 0).astype(np.uint8)
        mask[1::2] = 255
        save_image(scan, tmp_path / "scribbles" / f"patient{index}.nii.gz")
        save_image(mask, tmp_path / "scribbles" / f"patient{index}_mask.nii.gz")
    model = run_recipe("Sparse labels")["model"]
    assert read_json(model / "dataset.json")["labels"] == {"background": 0, "liver": 1, "ignore": 2}
    predictions = [sitk.ReadImage(path) for path in model.glob("fold_all/validation/*.nii.gz")]
    assert len(predictions) == 2
    assert all(sitk.GetArrayViewFromImage(mask).max() <= 1 for mask in predictions)


def test_small_lesion_recipe_sets_spacing_and_oversampling(preprocessed_directory):
    model = run_recipe("Small lesions")["model"]
    assert read_json(model / "plans.json")["configurations"]["3d_fullres"]["spacing"] == [0.8] * 3
    assert read_json(model / "fold_0" / "debug.json")["oversample_foreground_percent"] == "0.66"


def test_totalsegmentator_recipe_reorients_scan(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    results = tmp_path / ".totalsegmentator" / "nnunet" / "results"
    model = make_model(results, trainer="nnUNetTrainer_4000epochs_NoMirroring", mirror=None)
    model.parent.rename(results / "Dataset297_TotalSegmentator_total_3mm_1559subj")
    save_image(make_scan(), tmp_path / "imagesTs" / "first.nii.gz")
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage("imagesTs/first.nii.gz"), "PIR"), "imagesTs/second.nii.gz")
    masks = run_recipe("A TotalSegmentator or hub model")["outcome"].masks
    first, second = (sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "RAS")) for path in masks.values())
    assert first.any()
    np.testing.assert_array_equal(first, second)
