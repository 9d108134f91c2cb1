"""The safeguards on a fold's inputs, through ``nnUNetv2_train`` on data from nnU-Net's own preprocessor."""

import json
import shutil

import pytest

from nnunet_ext.formats.digests import compute_checkpoint_digest
from nnunet_ext.formats.fold_record import is_validation_current, read_fold_record
from nnunet_ext.trainers.baseline import BaselineTrainer
from nnunet_ext.trainers.registry import get_trainer_class
from nnunet_ext.trainers.trainer_identity import get_trainer_identity
from nnunet_ext.upstream.checkpoint_files import find_checkpoint, list_checkpoints
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json
from tests.trainers.cohort import interrupt_training, make_cohort, make_trainer, run_train_command, train

NAME = "nnUNetTrainerFast_4steps"


@pytest.fixture(scope="module")
def trained_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    directories = {name: root / name for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**directories, "nnUNet_n_proc_DA": 0}.items():
            patch.setenv(name, str(value))
        make_cohort(directories, nnunet_ext={"patients": {"cube_0": "a", "cube_3": "a"}})
        run_train_command(NAME)
    return root


@pytest.fixture
def fold(trained_root, nnunet_directories, tmp_path):
    """The directory of a trained and validated fold 0."""
    shutil.copytree(trained_root, tmp_path, dirs_exist_ok=True)
    return next(tmp_path.glob("nnUNet_results/*/*/fold_0"))


@pytest.fixture
def preprocessed(fold, nnunet_directories):
    return nnunet_directories["nnUNet_preprocessed"] / "Dataset001_Cubes"


@pytest.fixture
def raw(fold, nnunet_directories):
    return nnunet_directories["nnUNet_raw"] / "Dataset001_Cubes"


def edit_json(path, keys, value):
    entry = json_data = read_json(path)
    for key in keys[:-1]:
        entry = entry[key]
    entry[keys[-1]] = value
    write_json(path, json_data)


def test_fold_record_has_cases_split_by_patient(fold):
    record = read_fold_record(fold)
    assert record.sources["validation cases"] == ["cube_0", "cube_3"]
    assert record.facts.orientations == {"LPS": 3}
    assert record.facts.volume_ml == {"organ": (0.512, 0.512), "lesion": (0.064, 0.064)}  # 8 x 8 x 9 less 4 x 4 x 4
    assert "cube" not in json.dumps(record.facts.to_json())
    assert is_validation_current(fold)
    with pytest.raises(UserError, match="has no fold 4"):
        run_train_command(NAME, fold=4)


@pytest.mark.parametrize("name", [NAME, "nnUNetTrainer_1steps"])
def test_shared_model_files_contain_no_case_names(name, nnunet_directories):
    make_cohort(nnunet_directories, nnunet_ext={"patients": {"cube_0": "a", "cube_3": "a"}})
    train(name)
    (directory,) = nnunet_directories["nnUNet_results"].glob("*/*/fold_0")
    paths = [*list_checkpoints(directory), directory / "debug.json", *directory.parent.glob("*.json")]
    assert len(paths) == 6
    assert [path.name for path in paths if b"cube_" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("file", "keys", "value"),
    [
        ("nnUNetPlans.json", ["configurations", "3d_fullres", "spacing"], [2, 2, 2]),
        ("nnUNetPlans.json", ["foreground_intensity_properties_per_channel", "0", "mean"], 0),
        ("dataset.json", ["labels"], {"background": 0, "organ": 2, "lesion": 1}),
    ],
)
def test_train_command_rejects_changed_plans_or_labels(file, keys, value, fold, preprocessed):
    shared_files = {path: path.read_bytes() for path in fold.parent.glob("*.json")}
    edit_json(preprocessed / file, keys, value)
    for flags, fold_index in [([], 1), (["--c"], 0), (["--val"], 0)]:
        with pytest.raises(UserError, match="other plans or labels"):
            run_train_command(NAME, *flags, fold=fold_index)
    assert {path: path.read_bytes() for path in shared_files} == shared_files


def test_train_command_accepts_change_in_other_configuration(fold, preprocessed):
    edit_json(preprocessed / "nnUNetPlans.json", ["configurations", "2d", "batch_size"], 3)
    assert train(NAME, fold=1).step == 4


def test_train_command_accepts_changed_plans_after_run_without_checkpoint(cohort):
    interrupt_training(make_trainer(NAME), 0)
    edit_json(cohort / "nnUNetPlans.json", ["configurations", "3d_fullres", "batch_size"], 1)
    assert train(NAME).step == 4


@pytest.mark.parametrize("has_record", [True, False])
def test_train_command_rejects_changed_splits(fold, preprocessed, has_record):
    if not has_record:
        (fold / "made_from.json").unlink()
    make_trainer(NAME, resume=True)
    write_json(path := preprocessed / "splits_final.json", read_json(path)[::-1])
    for flags, fold_index in [([], 1), (["--c"], 0), (["--val"], 0)]:
        with pytest.raises(UserError, match=r"fold_0 was trained with other .*validation cases"):
            run_train_command(NAME, *flags, fold=fold_index)


@pytest.mark.parametrize("name", ["nnUNetTrainerFast_1steps", "nnUNetTrainer_1steps"])
@pytest.mark.parametrize(("training_case", "message"), [("cube_0", "cube_0"), ("cube_3", "patient")])
def test_train_command_rejects_leaking_split(name, training_case, message, preprocessed):
    write_json(preprocessed / "splits_final.json", [{"train": ["cube_1", training_case], "val": ["cube_0"]}])
    with pytest.raises(UserError, match=message):
        run_train_command(name)


@pytest.mark.parametrize("name", ["nnUNetTrainerFast_1steps", "nnUNetTrainer_1steps"])
@pytest.mark.parametrize("change", ["spacing", "mask", "scan", "new case"])
def test_train_command_rejects_stale_preprocessed_data(name, change, preprocessed, raw):
    if change == "spacing":
        edit_json(preprocessed / "nnUNetPlans.json", ["configurations", "3d_fullres", "spacing"], [2, 1, 1])
    case = "cube_9" if change == "new case" else "cube_1"
    if change in ("mask", "new case"):
        shutil.copyfile(raw / "labelsTr/cube_2.nii.gz", raw / f"labelsTr/{case}.nii.gz")
    if change in ("scan", "new case"):
        shutil.copyfile(raw / "imagesTr/cube_2_0000.nii.gz", raw / f"imagesTr/{case}_0000.nii.gz")
    if change != "spacing":
        make_trainer(NAME, resume=True).run_training()  # A fold that has started needs no raw data.
    with pytest.raises(UserError, match="spacing" if change == "spacing" else case):
        run_train_command(name)


def test_train_command_splits_fewer_cases_than_folds(cohort, nnunet_directories):
    for root in ("nnUNet_raw", "nnUNet_preprocessed"):
        for path in list(nnunet_directories[root].rglob("cube_[234]*")):
            path.unlink()
    run_train_command(NAME, fold=1)
    assert sorted(split["val"] for split in read_json(cohort / "splits_final.json")) == [["cube_0"], ["cube_1"]]


@pytest.mark.parametrize("name", ["nnUNetTrainerFast_1steps", "nnUNetTrainer_1steps"])
def test_finetune_requires_pretrained_weights(name, cohort):
    with pytest.raises(UserError, match="no weights"):
        run_train_command(type("nnUNetTrainerTuned", (get_trainer_class(name),), {"finetune": True}))


def test_new_revision_rejects_new_fold_but_resumes_old_one(fold, monkeypatch):
    monkeypatch.setattr(get_trainer_class(NAME), "revision", 2, raising=False)
    with pytest.raises(UserError, match="revision"):
        run_train_command(NAME, fold=1)
    train(NAME, resume=True)
    assert read_fold_record(fold).facts.revisions == [1]
    monkeypatch.setattr(get_trainer_class(NAME), "steps", 251)
    trainer = make_trainer(NAME, resume=True)
    trainer.on_train_start()
    assert read_fold_record(fold).facts.revisions == [1, 2]

    plans = trainer.plans_manager.plans
    plans["foreground_intensity_properties_per_channel"]["0"]["mean"] = -40.0  # a recipe's window
    assert get_trainer_identity(BaselineTrainer, plans, "2d")["revision"] == 2


def test_train_command_rejects_pretrained_weights_that_saw_validation_cases(fold):
    name, flags = "nnUNetTrainerFast_finetune_1steps", ("-pretrained_weights", find_checkpoint(fold))
    with pytest.raises(UserError, match=r"trained on the patients of cube_\d, on which fold 1 validates"):
        run_train_command(name, *flags, fold=1)
    run_train_command(name, *flags, fold=0)
    (directory,) = fold.parents[1].glob(f"{name}__*/fold_0")
    assert read_fold_record(directory).sources["pretrained weights"] == compute_checkpoint_digest(flags[1])
