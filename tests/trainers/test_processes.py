import os
import random
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch

from tests.trainers import subprocess_helpers
from tests.trainers.cohort import load_fold_checkpoint, make_trainer


def test_training_survives_twenty_kills_with_same_weights(cohort, processes, tmp_path):
    def start_training(results_name, worker_count=0):
        step_pipe, sender = processes.Pipe()
        variables = {"nnUNet_results": str(tmp_path / results_name), "nnUNet_n_proc_DA": str(worker_count)}
        child = processes.Process(target=subprocess_helpers.resume_training, args=({**os.environ, **variables}, sender))
        child.start()
        sender.close()
        return child, step_pipe

    def finish_training(results_name):
        child, step_pipe = start_training(results_name)
        step_pipe.send("continue")
        child.join()
        assert child.exitcode == 0
        return load_fold_checkpoint(next((tmp_path / results_name).glob("*/*/fold_0")))

    generator, first_steps = random.Random(0), []
    for number in [signal.SIGKILL] * 20 + [signal.SIGTERM] * 2:
        child, step_pipe = start_training("killed", worker_count=2 if number == signal.SIGTERM else 0)
        first_steps.append(step_pipe.recv())
        start_time = time.monotonic()
        step_pipe.recv()
        # The delay only spreads the kills over the next step and its checkpoint. No assertion depends on it.
        time.sleep(generator.random() * min(time.monotonic() - start_time, 0.1))
        os.killpg(child.pid, number)
        with suppress(ConnectionError):
            step_pipe.send("continue")
        child.join()
        assert child.exitcode == (143 if number == signal.SIGTERM else -number)
    assert first_steps == sorted(set(first_steps))

    actual, expected = finish_training("killed"), finish_training("uninterrupted")
    assert actual["nnunet_ext"]["step"] == 72
    for key in ("lrs", "train_losses", "val_losses"):
        assert actual["logging"][key] == expected["logging"][key]
    torch.testing.assert_close(actual["network_weights"], expected["network_weights"], rtol=0, atol=0)
    assert not list((tmp_path / "killed").rglob(".partial*"))


USER_TRANSFORM_SOURCE = """
from nnunet_ext.trainers.base import ExtTrainer


class Sevens:
    def __call__(self, **sample):
        return sample | {"image": sample["image"] * 0 + 7}


class nnUNetTrainerSevens(ExtTrainer):
    seed = 1

    @staticmethod
    def get_training_transforms(*arguments, **options):
        transforms = ExtTrainer.get_training_transforms(*arguments, **options)
        transforms.transforms.append(Sevens())
        return transforms
"""


@pytest.mark.skipif(sys.platform != "linux", reason="On other systems, a worker is a new interpreter.")
def test_workers_run_transform_from_user_trainer_file(cohort, tmp_path, monkeypatch):
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "sevens.py").write_text(USER_TRANSFORM_SOURCE)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "trainers"))
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    trainer = make_trainer("nnUNetTrainerSevens")
    trainer.initialize()
    assert next(trainer.get_dataloaders()[0])["data"].unique().tolist() == [7]
