import pytest
import torch

from nnunet_ext.trainers.callbacks import cpu_threads
from nnunet_ext.trainers.data import seeded_loader
from tests.trainers.cohort import make_trainer


@pytest.fixture
def thread_counts(monkeypatch):
    """Each thread count that was set, after nnUNetv2_train's on a host of eight cores, of which six are allowed."""
    counts = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr("nnunet_ext.utils.cpu_count.get_cpu_count", lambda: 6)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return counts


@pytest.mark.parametrize("name", ["nnUNetTrainerFast", "nnUNetTrainer_9steps"])
def test_thread_count_respects_cpu_limit(name, cohort, thread_counts, monkeypatch):
    for requested, expected in [("", 6), ("2", 2), ("3,1", 3), ("64", 6), ("0", 6)]:
        monkeypatch.setenv("OMP_NUM_THREADS", requested)
        thread_counts.append(8)
        make_trainer(name)
        assert thread_counts[-1] == expected


@pytest.mark.parametrize(("deterministic", "expected"), [(False, [6, 3, 1, 6]), (True, [6])])
def test_thread_count_follows_idle_cores_unless_deterministic(deterministic, expected, thread_counts, monkeypatch):
    clocks, spin_wait_calls = iter([(-40, 0), (-30, 31), (-20, 33), (-10, 92)]), []
    monkeypatch.setattr(cpu_threads.ThreadCountController, "_read_clocks", lambda self: next(clocks))
    monkeypatch.setattr(cpu_threads, "_disable_spin_wait", spin_wait_calls.append)
    controller = cpu_threads.ThreadCountController(deterministic=deterministic)
    for _ in range(3):
        controller.on_step_end(None)
    assert (thread_counts[1:], bool(spin_wait_calls)) == (expected, deterministic)


def test_worker_count_divides_cores_among_local_ranks(monkeypatch):
    monkeypatch.delenv("nnUNet_n_proc_DA")
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr(seeded_loader, "get_cpu_count", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [seeded_loader.get_worker_count(torch.device("cuda"), ranks) for ranks in (1, 2, 4, 8)] == [12, 8, 4, 4]
