import multiprocessing
from multiprocessing import forkserver

import pytest

from tests.trainers.cohort import THREADS_FOR_PROCESSES, make_cohort


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")


@pytest.fixture
def cohort(nnunet_directories):
    """The preprocessed directory of dataset 1."""
    return make_cohort(nnunet_directories)


@pytest.fixture
def thread_pools(monkeypatch):
    """nnU-Net's process pools do the same work in one thread, without seconds of imports."""
    for module in ("training.nnUNetTrainer.nnUNetTrainer", "evaluation.evaluate_predictions"):
        monkeypatch.setattr(f"nnunetv2.{module}.multiprocessing", THREADS_FOR_PROCESSES)


@pytest.fixture(scope="session")
def processes():
    """A context whose processes fork from a server that has already imported everything that training needs."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork and POSIX signals")
    forkserver._forkserver._stop()  # A server that an earlier test has started would ignore the preload list.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.trainers.subprocess_helpers"])
    return context
