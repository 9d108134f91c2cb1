"""Signals at selected moments. test_processes.py sends them at random ones."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from nnunet_ext.trainers.data import seeded_loader
from nnunet_ext.upstream.checkpoint_files import list_checkpoints
from tests.trainers.cohort import call_before_step, make_trainer

NAME = "nnUNetTrainerFast_4steps"


def run_until_exit(trainer):
    """Run a training that a signal must end, and return the step of its checkpoint."""
    with pytest.raises(SystemExit) as exit_info:
        trainer.run_training()
    assert exit_info.value.code == 143
    return make_trainer(NAME, resume=True).step


@pytest.mark.upstream
@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGUSR1", 0)])
@pytest.mark.parametrize("step", [0, 1])
def test_signal_finishes_and_saves_step(cohort, name, code, step):
    trainer = make_trainer(NAME)
    previous_handler = signal.getsignal(number := getattr(signal, name))
    call_before_step(trainer, step, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit) as exit_info:
        trainer.run_training()
    assert (exit_info.value.code, signal.getsignal(number)) == (code, previous_handler)
    assert make_trainer(NAME, resume=True).step == step + 1


def test_signal_handler_is_reinstalled_after_each_step(cohort):
    trainer = make_trainer(NAME)
    call_before_step(trainer, 0, lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))  # as a kernel compiler does
    call_before_step(trainer, 2, lambda: signal.raise_signal(signal.SIGTERM))
    assert run_until_exit(trainer) == 3


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_sigterm_ends_workers_cleanly_before_first_step(cohort, monkeypatch):
    monkeypatch.setattr(seeded_loader, "get_worker_count", lambda *_: 4)  # nnU-Net's limit is the core count.
    trainer, other_processes, workers = make_trainer(NAME), set(multiprocessing.active_children()), []

    def signal_all_processes():
        signal.raise_signal(signal.SIGTERM)
        workers.extend(set(multiprocessing.active_children()) - other_processes)
        for worker in workers:
            os.kill(worker.pid, signal.SIGTERM)
            worker.join()

    call_before_step(trainer, 0, signal_all_processes)
    assert run_until_exit(trainer) == 1
    assert [worker.exitcode for worker in workers] == [0] * 6  # four for training, and two for validation


@pytest.mark.parametrize("error", [RuntimeError, EOFError, ConnectionResetError, FileNotFoundError])
@pytest.mark.parametrize(("loader", "step"), [("dataloader_train", 2), ("dataloader_val", 4)])
def test_sigterm_during_batch_loses_no_step(cohort, error, loader, step):
    def fail_batch():
        signal.raise_signal(signal.SIGTERM)
        raise error

    trainer = make_trainer(NAME)
    call_before_step(trainer, 1, lambda: setattr(trainer, loader, iter(fail_batch, None)))
    assert run_until_exit(trainer) == step


def test_loader_error_without_signal_propagates(cohort):
    def fail_batch():
        raise EOFError

    trainer = make_trainer(NAME)
    call_before_step(trainer, 1, lambda: setattr(trainer, "dataloader_train", iter(fail_batch, None)))
    with pytest.raises(EOFError):
        trainer.run_training()


def test_sigterm_after_last_step_saves_final_checkpoint_and_skips_validation(cohort):
    trainer = make_trainer(NAME)
    trainer.logger.plot_progress_png = lambda directory: signal.raise_signal(signal.SIGTERM)
    assert run_until_exit(trainer) == 4
    names = [path.stem for path in list_checkpoints(Path(trainer.output_folder))]
    assert names == ["checkpoint_best", "checkpoint_final"]
