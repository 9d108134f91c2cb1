"""Tiny datasets, and an executor whose folds only look trained."""

import shutil

import numpy as np
import SimpleITK as sitk

from nnunet_ext.benchmark.prediction_task import PredictionTask
from nnunet_ext.benchmark.preprocessing_task import PreprocessingTask
from nnunet_ext.benchmark.training_task import TrainingTask
from nnunet_ext.datasets.preprocessed_data import DATA_RECORD_FILE, PreprocessedData
from nnunet_ext.formats.case_list import CaseList
from nnunet_ext.formats.raw_dataset_index import RawDatasetIndex
from nnunet_ext.upstream.checkpoint_files import get_checkpoint_path
from nnunet_ext.utils.files import read_json, write_json
from tests.evaluation.builders import create_box, create_image, write_masks

SHAPE = (8, 16, 16)


def write_dataset(raw, name="Dataset001_Toy", cases=tuple(f"toy_{n}" for n in range(6)), seed=0, **case_list):
    """Write noisy boxes in two folds: the even cases validate fold 0, and the odd ones fold 1."""
    directory, generator = raw / name, np.random.default_rng(seed)
    for case in cases:
        mask = create_box(generator.integers(1, 4, 3), (4, 8, 8), SHAPE)
        scan = (100 * mask + generator.normal(50, 5, SHAPE)).round().astype(np.float32)
        write_masks(directory / "labelsTr", {case: create_image(mask, (1, 1, 1))})
        write_masks(directory / "imagesTr", {f"{case}_0000": create_image(scan, (1, 1, 1))})
    description = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "box": 1}, "file_ending": ".nii.gz"}
    write_json(directory / "dataset.json", description | {"numTraining": len(cases)})
    write_json(directory / "splits_final.json", [{"train": cases[1 - n :: 2], "val": cases[n::2]} for n in (0, 1)])
    if case_list:
        CaseList(**case_list).write(directory)
    return directory


def create_plans(name, dataset="Dataset001_Toy"):
    """Return plans with only the entries that a benchmark reads."""
    common = {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [False], "batch_size": 2}
    common |= {f"resampling_fn_{kind}{suffix}": None for kind in ("data", "seg") for suffix in ("", "_kwargs")}
    architecture = {"features_per_stage": [32, 64, 128], "n_stages": 3, "strides": [1, 2, 2], "kernel_sizes": [3, 3, 3]}
    common |= {"preprocessor_name": "None", "architecture": {"arch_kwargs": architecture}}
    return {
        "plans_name": name,
        "dataset_name": dataset,
        "image_reader_writer": "None",
        "transpose_forward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": {}},
        "configurations": {
            key: common | {"data_identifier": f"{name}_{key}", "patch_size": shape, "spacing": [1.0] * len(shape)}
            for key, shape in {"2d": list(SHAPE[1:]), "3d_fullres": list(SHAPE)}.items()
        },
    }


class FakeExecutor:
    """Copies the reference masks in place of training and predicting, and preprocesses no arrays."""

    def __init__(self, raw, failing="no task"):
        self.raw, self.failing, self.task_names = raw, failing, []

    def run(self, tasks):
        for task in tasks:
            self.task_names.append(task.name)
            if self.failing in task.name:
                pass
            elif isinstance(task, PreprocessingTask):
                self._preprocess(task)
            elif isinstance(task, TrainingTask):
                self._train(task)
            elif isinstance(task, PredictionTask):
                dataset = task.test_name.removesuffix("_test")
                masks = self.raw / dataset / ("labelsTr" if dataset == task.test_name else "labelsTs")
                copy_masks(masks, task.images, task.target, task.npz)
            else:
                task.run()
            yield task

    def _preprocess(self, task):
        dataset, directory = task.dataset, task.dataset.preprocessed_directory
        plans = dataset.load_plans(task.plans) or create_plans(task.plans, dataset.name)
        write_json(directory / f"{task.plans}.json", plans)
        shutil.copyfile(dataset.directory / "dataset.json", directory / "dataset.json")
        copy_masks(dataset.directory / "labelsTr", dataset.masks, directory / "gt_segmentations")
        data = PreprocessedData(directory, plans, task.configuration)
        for case in dataset.masks:
            write_json(data.directory / f"{case}.pkl", None)
        record = data.create_record(RawDatasetIndex(dataset.directory), {}, data.directory)
        record.write(data.directory / DATA_RECORD_FILE)

    def _train(self, task):
        dataset = self.raw / task.model_directory.parent.name
        cases = read_json(dataset / "splits_final.json")[int(task.fold)]["val"]
        copy_masks(dataset / "labelsTr", cases, task.target / "validation", task.npz)
        get_checkpoint_path(task.target).touch()
        (task.target / "validation" / "summary.json").touch()


def copy_masks(source, cases, target, npz=False):
    target.mkdir(parents=True, exist_ok=True)
    for case in cases:
        path = shutil.copyfile(source / f"{case}.nii.gz", target / f"{case}.nii.gz")
        if npz:
            mask = sitk.GetArrayFromImage(sitk.ReadImage(path)).astype(np.float32)
            np.savez(target / f"{case}.npz", probabilities=np.stack([1 - mask, mask]))
