import errno
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from nnunet_ext.trainers import safeguards
from nnunet_ext.upstream import IS_NNUNET_2_9
from nnunet_ext.upstream.checkpoint_files import find_checkpoint, list_checkpoints
from nnunet_ext.upstream.checkpoints import UntrustedCheckpointError
from nnunet_ext.utils.errors import UserError
from tests.trainers.cohort import (
    interrupt_training,
    load_fold_checkpoint,
    make_trainer,
    run_train_command,
    train,
)

NAME = "nnUNetTrainerFast_4steps"


def get_fold_directory(fold=0):
    return next(Path(os.environ["nnUNet_results"]).glob(f"*/*/fold_{fold}"))


def read_model_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.suffix in (".pth", ".safetensors", ".json")]
    return {path: path.read_bytes() for path in paths if "validation" not in str(path.relative_to(directory))}


def convert_to_pickles(directory):
    for path in list_checkpoints(directory):
        checkpoint = load_fold_checkpoint(directory, path.name)
        path.unlink()
        torch.save(checkpoint, path.with_suffix(".pth"))


@pytest.mark.upstream
def test_train_command_writes_installed_format(cohort):
    run_train_command(NAME)
    directory, extension = get_fold_directory(), ".safetensors" if IS_NNUNET_2_9 else ".pth"
    assert [path.name for path in list_checkpoints(directory)] == [
        f"checkpoint_{n}{extension}" for n in ("best", "final")
    ]
    assert zipfile.is_zipfile(find_checkpoint(directory)) != IS_NNUNET_2_9
    assert not list(directory.rglob("*.pkl"))
    assert ("optimizer_state" in load_fold_checkpoint(directory)) != IS_NNUNET_2_9
    summary = (directory / "validation" / "summary.json").read_text()
    for flags in (["--val"], ["--val", "--val_best"]):  # After one epoch, the best weights are the final ones.
        shutil.rmtree(directory / "validation")
        run_train_command(NAME, *flags)
        assert (directory / "validation" / "summary.json").read_text() == summary


@pytest.mark.upstream
def test_train_command_continues_pickled_folds(cohort):
    interrupt_training(make_trainer(NAME), 2)
    convert_to_pickles(directory := get_fold_directory())
    with pytest.raises(UserError, match="Add --c"):
        run_train_command(NAME)
    run_train_command(NAME, "--c")
    assert [path.stem for path in list_checkpoints(directory)] == ["checkpoint_best", "checkpoint_final"]
    convert_to_pickles(directory)
    shutil.rmtree(directory / "validation")
    run_train_command(NAME, "--val")
    assert (directory / "validation" / "summary.json").exists()
    run_train_command(NAME, fold=1)
    run_train_command("nnUNetTrainerFast_finetune_1steps", "-pretrained_weights", directory / "checkpoint_final.pth")


@pytest.mark.upstream(since="2.9")
def test_converted_checkpoints_validate_and_keep_provenance(cohort, monkeypatch):
    from importlib.metadata import entry_points

    run_train_command(NAME)
    convert_to_pickles(directory := get_fold_directory())
    expected = load_fold_checkpoint(directory)
    (command,) = entry_points(name="nnUNetv2_convert_checkpoints_to_safetensors")
    monkeypatch.setattr(sys, "argv", [command.name, "-i", str(directory.parent)])
    assert not command.load()()
    assert {path.suffix for path in list_checkpoints(directory)} == {".safetensors"}
    actual = load_fold_checkpoint(directory)
    torch.testing.assert_close(actual["network_weights"], expected["network_weights"], rtol=0, atol=0)
    assert actual["nnunet_ext"] == expected["nnunet_ext"]
    run_train_command(NAME, "--val")
    run_train_command(NAME, fold=1)


def test_train_command_rerun_preserves_checkpoints(cohort):
    run_train_command(NAME)
    files = read_model_files(model_directory := get_fold_directory().parent)
    with pytest.raises(UserError, match="Add --c"):
        run_train_command(NAME)
    run_train_command(NAME, "--c")
    assert read_model_files(model_directory) == files


def test_train_command_rejects_running_fold(cohort, monkeypatch):
    monkeypatch.setattr(safeguards, "LOCK_TIMEOUT_SECONDS", 0)
    trainer = make_trainer(NAME)
    train_step = trainer.train_step

    def start_second_run(batch):
        with pytest.raises(UserError, match="Another process is training"):
            run_train_command(NAME, "--c")
        return train_step(batch)

    trainer.train_step = start_second_run
    trainer.run_training()
    assert trainer.step == 4


@pytest.mark.upstream
def test_train_command_keeps_last_checkpoint_on_full_disk(cohort, monkeypatch):
    fsync, sync_count = os.fsync, 0

    def fail_third_checkpoint(descriptor):
        nonlocal sync_count
        if (sync_count := sync_count + 1) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(type(make_trainer(NAME)), "seconds_between_checkpoints", 0)
    monkeypatch.setattr("nnunet_ext.upstream.checkpoints.os", type("FullDisk", (), {"fsync": fail_third_checkpoint}))
    with pytest.raises(UserError, match="No space left"):
        run_train_command(NAME)
    assert make_trainer(NAME, resume=True).step == 2
    assert not list(get_fold_directory().glob(".partial*"))


def test_load_checkpoint_rejects_pickled_objects_unless_allowed(cohort, monkeypatch):
    directory = Path(train(NAME).output_folder)
    checkpoint = load_fold_checkpoint(directory)
    find_checkpoint(directory).unlink()
    torch.save(checkpoint | {"extra": Path("any object")}, directory / "checkpoint_final.pth")
    with pytest.raises(UntrustedCheckpointError):
        make_trainer(NAME, resume=True)
    monkeypatch.setenv("nnUNet_allow_unsafe_pickle", "1")
    assert make_trainer(NAME, resume=True).step == 4


def test_bfloat16_checkpoint_loads_with_enabled_scaler(cohort):
    first, second = make_trainer(NAME), make_trainer(NAME)
    first.initialize()
    first.grad_scaler = torch.GradScaler("cpu", enabled=False)
    first.run_training()
    second.initialize()
    second.grad_scaler = torch.GradScaler("cpu")
    second.load_checkpoint(f"{first.output_folder}/checkpoint_best.pth")
    assert second.step == 4


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_lock_directory_without_flock_leaves_no_stale_marker(error_number, tmp_path, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_flock)
    (tmp_path / "killed").mkdir()
    with safeguards.lock_directory(tmp_path / "killed"):
        shutil.copytree(tmp_path / "killed", tmp_path / "requeued")  # the state that a kill would leave
    with safeguards.lock_directory(tmp_path / "requeued"):
        assert not any(file.stat().st_size for file in tmp_path.glob("*/*"))
