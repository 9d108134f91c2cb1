"""A tiny preprocessed dataset with a tiny network in its plans, on which a real training takes a second."""

import json
import os
import sys
from contextlib import nullcontext
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint, run_training_entry
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.trainers.name_parser import parse_trainer_name
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.upstream.checkpoint_files import FINAL_CHECKPOINT, find_checkpoint
from nnunet_ext.upstream.checkpoints import load_checkpoint_data

CLASSES = {"labels": {"background": 0, "organ": 1, "lesion": 2}}
REGIONS = {"labels": {"background": 0, "organ": [1, 2], "lesion": 2}, "regions_class_order": [1, 2]}
SHAPE = (12, 16, 16)
THREADS_FOR_PROCESSES = SimpleNamespace(get_context=lambda method: SimpleNamespace(Pool=lambda size: ThreadPool(1)))
_CLASS_FINDER = "nnunetv2.run.run_training.recursive_find_trainer_class_by_name"
_FILE_LIST_POOL = "nnunetv2.utilities.utils.Pool"
_PLOTTER = "nnunetv2.training.logging.nnunet_logger.MetaLogger.plot_progress_png"  # It takes longer than these runs.


def make_cohort(directories, number=1, labels=CLASSES, channels=("CT",), **extra_keys):
    """Five cubes with a brighter core. A second channel is a mask of the left half."""
    name = f"Dataset{number:03d}_Cubes"
    raw, preprocessed = directories["nnUNet_raw"] / name, directories["nnUNet_preprocessed"] / name
    for directory in (raw / "imagesTr", raw / "labelsTr", preprocessed / "gt_segmentations"):
        directory.mkdir(parents=True)
    dataset = {"channel_names": dict(enumerate(channels)), "numTraining": 5, "file_ending": ".nii.gz"}
    statistics = {"mean": 80.0, "std": 40.0, "percentile_00_5": -40.0, "percentile_99_5": 240.0}
    fingerprint = {
        "spacings": [[1.0] * 3] * 5,
        "shapes_after_crop": [SHAPE] * 5,
        "median_relative_size_after_cropping": 1.0,
        "foreground_intensity_properties_per_channel": {str(c): statistics for c in range(len(channels))},
    }
    (raw / "dataset.json").write_text(json.dumps(dataset | labels | extra_keys))
    (preprocessed / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    random = np.random.default_rng(0)
    for case in range(5):
        mask = np.zeros(SHAPE, np.uint8)
        mask[2:10, 2 + case : 10 + case, 3:12] = 1
        mask[4:8, 4 + case : 8 + case, 5:9] = 2 if "lesion" in labels["labels"] else 1
        images = [mask * 100 + random.normal(0, 10, SHAPE), np.indices(SHAPE)[2] < 8][: len(channels)]
        for channel, image in enumerate(images):
            _write_image(image.astype(np.float32), raw / "imagesTr" / f"cube_{case}_{channel:04d}.nii.gz")
        if "ignore" in labels["labels"]:
            mask[:, :2] = labels["labels"]["ignore"]
        for directory in (raw / "labelsTr", preprocessed / "gt_segmentations"):
            _write_image(mask, directory / f"cube_{case}.nii.gz")

    # The planner uses the worker count as a thread count, and would start a process pool to list the files.
    with mock.patch.dict(os.environ, nnUNet_n_proc_DA="1"), mock.patch(_FILE_LIST_POOL, ThreadPool):
        plans = ExperimentPlanner(number).plan_experiment()
    for configuration in plans["configurations"].values():
        dims = len(configuration["patch_size"])
        configuration |= {"patch_size": [8, 16, 16][-dims:], "batch_size": 2}
        configuration["architecture"]["arch_kwargs"] |= {
            "n_stages": 3,
            "features_per_stage": [4, 8, 8],
            "kernel_sizes": [[3] * dims] * 3,
            "strides": [[1] * dims, [2] * dims, [2] * dims],
            "n_conv_per_stage": [2] * 3,
            "n_conv_per_stage_decoder": [2] * 2,
        }
    plans["configurations"]["first"] = {"inherits_from": "3d_fullres", "next_stage": "second"}
    plans["configurations"]["second"] = {"inherits_from": "3d_fullres", "previous_stage": "first"}
    (preprocessed / "nnUNetPlans.json").write_text(json.dumps(plans))
    manager, dataset = PlansManager(plans), json.loads((raw / "dataset.json").read_text())
    for configuration in map(manager.get_configuration, ("2d", "3d_fullres")):
        (directory := preprocessed / configuration.data_identifier).mkdir()
        for case in (f"cube_{index}" for index in range(5)):
            images = [str(file) for file in sorted(raw.glob(f"imagesTr/{case}_*"))]
            paths = (str(directory / case), images, str(raw / "labelsTr" / f"{case}.nii.gz"))
            DefaultPreprocessor(False).run_case_save(*paths, manager, configuration, dataset)
        if IS_NNUNET_2_9:
            _extract_sampling_locations(directory, manager.get_label_manager(dataset))
    return preprocessed


def make_trainer(name, configuration="3d_fullres", fold=0, number=1, resume=False, pretrained=None, device="cpu"):
    """Do what ``nnUNetv2_train`` does before it trains. ``name`` may also be a class."""
    is_plugin_name = isinstance(name, str) and (parsed := parse_trainer_name(name)) and parsed.network
    with _patch_class_finder(get_trainer_class(name) if is_plugin_name else name):  # nnU-Net's search takes long.
        arguments = (str(number), configuration, fold, name, "nnUNetPlans", resume, torch.device(device))
        trainer = get_trainer_from_args(*arguments)
    trainer.logger.plot_progress_png = lambda directory: None
    maybe_load_checkpoint(trainer, resume, False, pretrained and str(pretrained))
    return trainer


def train(*arguments, **options):
    trainer = make_trainer(*arguments, **options)
    trainer.run_training()
    return trainer


def run_train_command(name, *flags, fold=0, number=1):
    """Run ``nnUNetv2_train`` in this process, including the final validation."""
    argv = ["nnUNetv2_train", number, "3d_fullres", fold, "-tr", name, "-device", "cpu", *flags]
    thread_count = torch.get_num_threads()
    with (
        mock.patch.object(sys, "argv", list(map(str, argv))),
        mock.patch("multiprocessing.cpu_count", lambda: thread_count),
        mock.patch(_PLOTTER),
        mock.patch("nnunetv2.evaluation.evaluate_predictions.multiprocessing", THREADS_FOR_PROCESSES),
        _patch_class_finder(name),
    ):
        run_training_entry()


def call_before_step(trainer, step, action):
    """Call ``action`` when the trainer is about to take its zero-based ``step``."""
    train_step = trainer.train_step

    def run_action_and_step(batch):
        if trainer.step == step:
            action()
        return train_step(batch)

    trainer.train_step = run_action_and_step


def interrupt_training(trainer, step):
    """Crash the run before ``step``, with a checkpoint of the steps so far."""
    trainer.seconds_between_checkpoints = 0
    call_before_step(trainer, step, lambda: 1 / 0)
    try:
        trainer.run_training()
    except ZeroDivisionError:
        return
    raise AssertionError(f"The run ended before step {step}.")


def load_fold_checkpoint(directory, name=FINAL_CHECKPOINT):
    return load_checkpoint_data(find_checkpoint(Path(directory), name))


def create_upstream_predictor(trainer):
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, [0])
    return predictor


def _patch_class_finder(name):
    return nullcontext() if isinstance(name, str) else mock.patch(_CLASS_FINDER, return_value=name)


def _extract_sampling_locations(directory, label_manager):
    from nnunetv2.preprocessing.sampling_locations import extract_sampling_locations as module

    def map_in_process(function, arguments, *_, **__):
        return enumerate(function(*item) for item in arguments)

    labels = label_manager.foreground_regions if label_manager.has_regions else label_manager.foreground_labels
    annotated = [label_manager.annotated_classes_key] if label_manager.has_ignore_label else []
    with mock.patch.object(module, "imap_unordered_with_progress", map_in_process):
        module.extract_sampling_locations_for_folder(str(directory), [*labels, *annotated])


def _write_image(array, path):
    sitk.WriteImage(sitk.GetImageFromArray(array), str(path))
