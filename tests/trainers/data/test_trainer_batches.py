"""The batches that trainers get from a preprocessed dataset, against those of the baseline trainer."""

import json
from pathlib import Path

import blosc2
import numpy as np
import pytest
import torch
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

from nnunet_ext.formats.plans import INTENSITY_PROPERTIES_KEY
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.upstream import dataloading
from tests.trainers.cohort import CLASSES, REGIONS, SHAPE, make_cohort, make_trainer
from tests.trainers.data.builders import assert_batches_close


def edit_plans(directory, edit):
    plans = json.loads((directory / "nnUNetPlans.json").read_text())
    edit(plans)
    (directory / "nnUNetPlans.json").write_text(json.dumps(plans))


def get_first_batches(name, configuration="3d_fullres", count=30, validation_count=0):
    trainer = make_trainer(name, configuration)
    if trainer.is_cascaded:
        directory = Path(trainer.folder_with_segs_from_previous_stage)
        directory.mkdir(parents=True)
        for case in range(5):
            mask = np.random.default_rng(case).integers(3, size=(3, 4, 4)).repeat(4, 0).repeat(4, 1).repeat(4, 2)
            nnUNetDatasetBlosc2.save_seg(mask.astype(np.uint8), str(directory / f"cube_{case}"))
    trainer.initialize()
    iterators = zip(trainer.get_dataloaders(), (count, validation_count), strict=True)
    return [iterator.get_batch(step) for iterator, step_count in iterators for step in range(step_count)]


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("configuration", "labels", "settings"),
    [
        ("3d_fullres", CLASSES, {"use_mask_for_norm": [True, False]}),
        ("3d_fullres", REGIONS | {"labels": REGIONS["labels"] | {"ignore": 3}}, {"patch_size": [4, 16, 16]}),
        ("2d", {"labels": CLASSES["labels"] | {"ignore": 3}}, {}),
        ("second", CLASSES, {}),
    ],
    ids=["masked norm, uncached", "thick slices, regions", "2d, ignore", "cascade"],
)
def test_fast_trainer_gets_baseline_batches(configuration, labels, settings, nnunet_directories, monkeypatch):
    if "use_mask_for_norm" in settings:
        monkeypatch.setattr(dataloading, "_MAX_CACHE_BYTES", 0)
    directory = make_cohort(nnunet_directories, labels=labels, channels=("CT", "MRI"))
    edit_plans(directory, lambda plans: plans["configurations"][configuration].update(settings))
    names = (f"nnUNetTrainer{network}_30steps_seed1" for network in ("Fast", ""))
    assert_batches_close(*(get_first_batches(name, configuration, 15, validation_count=2) for name in names))


@pytest.mark.parametrize(("network", "rotates"), [("TGUNet", False), ("CAUNetPP", False), ("DenseBiFPN", True)])
def test_paper_trainer_uses_only_its_papers_augmentation(network, rotates, cohort):
    dataset = nnUNetDatasetBlosc2(str(cohort / "nnUNetPlans_3d_fullres"))
    stored = np.concatenate([[0], *(dataset.load_case(case)[0][:].ravel() for case in dataset.identifiers)])
    patches = torch.cat([batch["data"] for batch in get_first_batches(f"nnUNetTrainer{network}_paper_seed1")]).numpy()
    unchanged_fraction = np.mean([np.isin(patch, stored).all() for patch in patches])
    assert 0.6 < unchanged_fraction < 0.95 if rotates else unchanged_fraction == 1
    trainer = make_trainer(f"nnUNetTrainer{network}_paper")
    assert bool(trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()[-1]) == rotates


def test_windowed_channel_is_augmented_as_strongly_as_z_scores(cohort, monkeypatch):
    """The cohort's foreground has a mean of 80 HU and a standard deviation of 40. The window is from -40 to 240."""

    def get_central_bbox(loader, *_):  # Outside the case the two differ, since 0 stands for different values.
        start = np.array(SHAPE) // 2 - np.array(loader.patch_size) // 2
        return start, start + loader.patch_size

    def get_unrotated_batches(name):
        class nnUNetTrainerUnrotated(get_trainer_class(name)):
            def get_training_transforms(self, *arguments, **options):
                composed = super().get_training_transforms(*arguments, **options)
                vars(composed.transforms[0]).update(p_rotation=0, p_scaling=0)
                return composed

        return get_first_batches(nnUNetTrainerUnrotated)

    monkeypatch.setattr(nnUNetDataLoader, "get_bbox", get_central_bbox)
    z_score_batches = get_unrotated_batches("nnUNetTrainer_seed1")
    for path in (cohort / "nnUNetPlans_3d_fullres").glob("cube_?.b2nd"):
        blosc2.asarray((blosc2.open(path)[:] * 40 + 80 + 40) / 280, urlpath=str(path), mode="w")
    edit_plans(cohort, lambda plans: plans[INTENSITY_PROPERTIES_KEY]["0"].update(mean=-40.0, std=280.0))
    for name in ("nnUNetTrainerFast_seed1", "nnUNetTrainer_seed1"):
        pairs = zip(get_unrotated_batches(name), z_score_batches, strict=True)
        differences = torch.cat([(a["data"] * 280 - 40) - (b["data"] * 40 + 80) for a, b in pairs])
        assert differences.abs().max() < 0.05
