import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.evaluation.find_best_configuration import find_best_configuration
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

import nnunet_ext
from nnunet_ext.cli import main
from nnunet_ext.trainers.base import ExtTrainer
from nnunet_ext.trainers.baseline import BaselineTrainer
from nnunet_ext.trainers.name_parser import NETWORKS, list_variants
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.upstream.checkpoint_files import find_checkpoint
from tests.trainers.cohort import (
    CLASSES,
    REGIONS,
    SHAPE,
    THREADS_FOR_PROCESSES,
    create_upstream_predictor,
    interrupt_training,
    make_cohort,
    make_trainer,
    train,
)

LABELS = {
    "classes, ignore": {"labels": CLASSES["labels"] | {"ignore": 3}},
    "regions": REGIONS,
    "regions, ignore": REGIONS | {"labels": REGIONS["labels"] | {"ignore": 3}},
}


def test_trainers_derive_directly_from_upstream():
    assert ExtTrainer.__bases__ == BaselineTrainer.__bases__ == (nnUNetTrainer,)


@pytest.mark.parametrize(
    "labels", ["classes, ignore", "regions", pytest.param("regions, ignore", marks=pytest.mark.upstream)]
)
def test_networks_train_and_predict_in_upstream(labels, nnunet_directories):
    make_cohort(nnunet_directories, labels=LABELS[labels], channels=("CT", "MRI"))
    for index, network in enumerate(NETWORKS):
        trainer = train(f"nnUNetTrainer{network}_2steps", ("2d", "3d_fullres")[(index + len(labels)) % 2])
        assert trainer.progress.skipped_steps == 0
        logits = create_upstream_predictor(trainer).predict_logits_from_preprocessed_data(torch.randn(2, 2, 16, 16))
        assert logits.shape == (2 if "regions" in labels else 3, 2, 16, 16)
        assert logits.isfinite().all()


@pytest.mark.parametrize(("suffixes", "label_count"), [("200steps", 1), ("Muon_250steps", 2)])
def test_training_reaches_dice_threshold(cohort, suffixes, label_count):
    """Whether nnU-Net's SGD finds the small lesion this early depends on the seed and on rounding."""
    trainer = train(f"nnUNetTrainerTGUNet_{suffixes}_seed0")
    assert min(trainer.logger.get_value("dice_per_class_or_region", -1)[:label_count]) > 0.7


def test_seed_determines_weights_for_any_worker_count(cohort, tmp_path, monkeypatch):
    weights = []
    for run_index, (seed, worker_count) in enumerate([(1, 0), (1, 2), (2, 0)]):
        monkeypatch.setenv("nnUNet_results", str(tmp_path / str(run_index)))
        monkeypatch.setenv("nnUNet_n_proc_DA", str(worker_count))
        network = train(f"nnUNetTrainerFast_25steps_seed{seed}").network
        weights.append(torch.cat([parameter.flatten() for parameter in network.parameters()]))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


@pytest.mark.upstream
@pytest.mark.usefixtures("thread_pools")
def test_cascade_trains_and_find_best_configuration_accepts_it(nnunet_directories):
    name, cases = "nnUNetTrainerTGUNet_2steps", [f"cube_{index}" for index in range(5)]
    # With a single patient, a fold may validate on its training cases.
    directory = make_cohort(nnunet_directories, nnunet_ext={"patients": dict.fromkeys(cases, "a")})
    (directory / "splits_final.json").write_text(json.dumps([{"train": cases, "val": cases}]))
    train(name, "first")
    make_trainer(name, "first", resume=True).perform_actual_validation()  # as --val does
    assert train(name, "second").num_input_channels == 3
    model = {"plans": "nnUNetPlans", "configuration": "first", "trainer": name}
    best = find_best_configuration(1, [model], allow_ensembling=False, num_processes=1, folds=(0,))
    assert best["best_model_or_ensemble"]["selected_model_or_models"][0]["trainer"] == name


@pytest.mark.upstream
@pytest.mark.parametrize("labels", [CLASSES, LABELS["regions, ignore"]])
def test_in_process_validation_writes_upstream_files(labels, nnunet_directories, thread_pools):
    make_cohort(nnunet_directories, labels=labels)
    trainer, contents = train("nnUNetTrainerTGUNet_Muon_10steps_seed0"), []
    directory = Path(trainer.output_folder, "validation")
    for validate in (type(trainer).perform_actual_validation, nnUNetTrainer.perform_actual_validation):
        validate(trainer, True)
        probabilities = {path.name: np.load(path)["probabilities"].tobytes() for path in directory.glob("*.npz")}
        contents.append({path.name: path.read_bytes() for path in directory.iterdir()} | probabilities)
        shutil.rmtree(directory)
    assert len(contents[0]) == 4
    assert contents[0] == contents[1]


@pytest.mark.upstream
def test_fast_checkpoint_loads_into_upstream_trainer(cohort, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    fast, upstream, x = train("nnUNetTrainerFast_3steps"), make_trainer("nnUNetTrainer"), torch.randn(1, 1, 8, 16, 16)
    upstream.load_checkpoint(str(find_checkpoint(Path(fast.output_folder))))
    torch.testing.assert_close(fast.network(x), upstream.network(x), atol=1e-4, rtol=1e-4)


@pytest.mark.upstream
def test_fast_matches_upstream_steps_in_float32(cohort, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    fast, baseline = train("nnUNetTrainerFast_5steps_seed3"), train("nnUNetTrainer_5steps_seed3")
    assert type(baseline).train_step is not type(fast).train_step
    torch.testing.assert_close(fast.network.state_dict(), baseline.network.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["nnUNetTrainer_260steps", "nnUNetTrainerFast_260steps"])
def test_length_suffix_sets_steps_learning_rates_and_validation(name, cohort, monkeypatch):
    trainer, rates, validation_batches = make_trainer(name, "2d"), [], []
    counts = {key: np.ones(2) for key in ("tp_hard", "fp_hard", "fn_hard")}

    def record_rate(self, batch):
        rates.append(self.optimizer.param_groups[0]["lr"])
        return {"loss": np.float32(1)}

    monkeypatch.setattr(ExtTrainer if "Fast" in name else nnUNetTrainer, "train_step", record_rate)
    trainer.get_dataloaders = lambda: (iter(dict, None), iter(dict, None))
    trainer.validation_step = lambda batch: validation_batches.append(batch) or {"loss": np.float32(1), **counts}
    trainer.run_training()
    assert rates == pytest.approx([0.01 * (1 - step / 260) ** 0.9 for step in range(260)])
    assert len(validation_batches) == 52


def test_baseline_reads_no_loss_of_recent_gpu_steps(cohort, monkeypatch):
    """nnU-Net 2.9 returns the loss on the device, where reading it would make the host wait."""
    read_steps = []

    class MonitoredLoss(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "tolist", "numpy", "__float__", "__bool__", "__array__"):
                read_steps.append(trainer.step)
            return super().__torch_function__(func, types, args, kwargs)

    monkeypatch.setattr(nnUNetTrainer, "train_step", lambda *_: {"loss": torch.ones(()).as_subclass(MonitoredLoss)})
    trainer = make_trainer("nnUNetTrainer_200steps", "2d")
    trainer.initialize()
    trainer.device = torch.device("cuda")
    for _ in range(35):
        trainer.train_step({})
    assert read_steps == [20, 30]  # Each read is of the interval before the last.


@pytest.mark.parametrize("network", [pytest.param(NETWORKS[0], marks=pytest.mark.upstream), *NETWORKS[1:]])
def test_pretrained_weights_transfer_to_other_labels(network, cohort, nnunet_directories):
    source = train(f"nnUNetTrainer{network}_1steps")
    make_cohort(nnunet_directories, 2, {"labels": {"background": 0, "organ": 1}})
    name = f"nnUNetTrainer{network}_finetune_2steps"
    interrupt_training(make_trainer(name, number=2, pretrained=find_checkpoint(Path(source.output_folder))), 0)
    resumed = make_trainer(name, number=2, resume=True)  # Even a run that crashed in its first step keeps them.
    assert torch.equal(next(resumed.network.parameters()), next(source.network.parameters()))
    resumed.run_training()
    assert resumed.step == 2


def test_lung_mask_channel_is_not_intensity_augmented(nnunet_directories):
    make_cohort(nnunet_directories, channels=("CT", "nonorm"), nnunet_ext={"lung_mask_channel": 1})
    trainer = make_trainer("nnUNetTrainerDenseBiFPN_60steps_seed0")
    trainer.initialize()
    masks = torch.cat([batch["data"][:, 1] for batch in trainer.get_dataloaders()[0]])
    assert masks.min() >= 0
    assert masks.max() <= 1 + 1e-6
    assert ((masks < 1e-6) | (masks > 1 - 1e-6)).float().mean() > 0.9  # Only a rotated edge has other values.
    assert 0.3 < masks.mean() < 0.55
    lungs = create_upstream_predictor(train("nnUNetTrainerDenseBiFPN_1steps")).network.lungs
    assert (lungs.enabled.item(), lungs.air.item()) == (True, -3)


def test_documented_user_network_trains_and_predicts(cohort, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "own-network.md").read_text(encoding="utf-8")
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "tiny_net.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "trainers"))
    nnunet_ext.register()
    trainer = train("nnUNetTrainerTinyNet_3steps_seed1")
    assert (trainer.step, trainer.seed) == (3, 1)
    logits = create_upstream_predictor(trainer).predict_logits_from_preprocessed_data(torch.randn(1, *SHAPE))
    assert logits.shape == (3, *SHAPE)


def test_list_command_prints_networks_and_memory(cohort, capsys):
    assert main(["list"]) == 0
    listing = capsys.readouterr().out
    assert all(word in listing for name in NETWORKS for word in (name, *list_variants(name)))
    assert main(["list", "-d", "1", "-c", "3d_fullres"]) == 0
    assert capsys.readouterr().out.count(" GB\n") == len(NETWORKS)
    assert main(["list", "-d", "1", "-c", "4d"]) == 1
    assert "4d" in capsys.readouterr().err


@pytest.mark.upstream(since="2.9")
@pytest.mark.parametrize("network", ["Fast", "TGUNet"])
def test_progressive_patch_size_mixin_trains_and_resumes(network, cohort, monkeypatch, tmp_path):
    from nnunetv2.training.nnUNetTrainer.variants.patch_size.nnUNetTrainer_PGPS import PGPSEfficiencyMixin

    class nnUNetTrainerProgressive(PGPSEfficiencyMixin, get_trainer_class(f"nnUNetTrainer{network}_seed1")):
        def initialize(self):
            self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 7, 2, 1
            self.patch_sizes = []
            super().initialize()

        def train_step(self, batch):
            self.patch_sizes.append(tuple(batch["data"].shape[2:]))
            return super().train_step(batch)

    expected = train(nnUNetTrainerProgressive, "2d")
    assert expected.patch_sizes[::2] == [(4, 4), (8, 4), (8, 8), (12, 8), (12, 12), (16, 12), (16, 16)]
    assert expected.progress.skipped_steps == 0
    plans = json.loads(Path(expected.output_folder_base, "plans.json").read_text())
    assert plans["configurations"]["2d"]["patch_size"] == [16, 16]
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "interrupted"))
    interrupt_training(make_trainer(nnUNetTrainerProgressive, "2d"), 5)
    actual = train(nnUNetTrainerProgressive, "2d", resume=True)
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), rtol=0, atol=0)


@pytest.mark.upstream(since="2.9")
@pytest.mark.parametrize("network", NETWORKS)
def test_streaming_validation_mixin_matches_default_validation(network, cohort, thread_pools, monkeypatch):
    from nnunetv2.training.nnUNetTrainer.variants.validation import nnUNetTrainer_streamingValidation as streaming

    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    monkeypatch.setattr(streaming, "multiprocessing", THREADS_FOR_PROCESSES)
    base = get_trainer_class(f"nnUNetTrainer{network}_Muon_NoMirroring_8steps_seed1")
    trainer, masks = train(type("nnUNetTrainerStreaming", (streaming.StreamingValidationMixin, base), {})), []
    for validate in (type(trainer).perform_actual_validation, base.perform_actual_validation):
        validate(trainer)
        (path,) = Path(trainer.output_folder, "validation").glob("*.nii.gz")
        masks.append(sitk.GetArrayFromImage(sitk.ReadImage(path)))
    assert len(np.unique(masks[1])) > 1
    assert np.mean(masks[0] == masks[1]) > 0.995
