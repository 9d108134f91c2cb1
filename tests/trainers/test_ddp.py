"""``-num_gpus 2`` and ``torchrun`` as nnU-Net runs them, on two processes that communicate through gloo."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest
import torch
from nnunetv2.run import run_training

from nnunet_ext.trainers.loop import SIGNAL_DELAY_STEPS
from nnunet_ext.trainers.name_parser import NETWORKS
from nnunet_ext.upstream.checkpoint_files import LATEST_CHECKPOINT
from tests.trainers import subprocess_helpers
from tests.trainers.cohort import load_fold_checkpoint, train


def run_processes(processes):
    for process in processes:
        process.start()
    for process in processes:
        process.join(240)
        process.kill()
    return [process.exitcode for process in processes]


@pytest.fixture
def run_ranks(cohort, processes, tmp_path_factory):
    """Calls a function on two ranks, and returns their exit codes and results."""

    def run_function(*call):
        directory = tmp_path_factory.mktemp("rendezvous")
        arguments = [(rank, directory, dict(os.environ), *call) for rank in (0, 1)]
        codes = run_processes([processes.Process(target=subprocess_helpers.run_as_rank, args=a) for a in arguments])
        return codes, [json.loads(path.read_text()) for path in sorted(directory.glob("?.json"))]

    return run_function


def get_fold_directory():
    (directory,) = Path(os.environ["nnUNet_results"]).glob("*/*/fold_0")
    return directory


def test_ddp_ranks_share_random_seed(run_ranks):
    codes, (first, second) = run_ranks(subprocess_helpers.start_repeatedly, 20)
    assert codes == [0, 0]
    assert first == second
    assert len({seed for seed, _ in first}) == 20


def test_ddp_gradient_matches_single_process(run_ranks, monkeypatch):
    monkeypatch.setenv("NNUNET_EXT_FLOAT32", "1")
    names = [f"nnUNetTrainer{network}" for network in NETWORKS if network != "Fast"]
    _, (first, second) = run_ranks(subprocess_helpers.compute_gradients, names)
    assert first == second
    for name, expected in subprocess_helpers.compute_gradients(names, [0, 1]).items():
        torch.testing.assert_close(torch.tensor(first[name]), torch.tensor(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.upstream
def test_ddp_signal_to_one_rank_resumes_to_same_weights(run_ranks, monkeypatch, tmp_path):
    name = "nnUNetTrainerTGUNet_Muon_12steps_seed1"
    for rank, step, number, code in [
        (1, 0, signal.SIGTERM, 143),
        (0, 3, signal.SIGINT, 143),
        (1, 6, signal.SIGUSR1, 0),
    ]:
        assert run_ranks(subprocess_helpers.train_until_signal, name, rank, step, number) == ([code, code], [])
        state = load_fold_checkpoint(get_fold_directory(), LATEST_CHECKPOINT)["nnunet_ext"]
        assert state["step"] == step + 1 + SIGNAL_DELAY_STEPS
    codes, resumed = run_ranks(subprocess_helpers.train_until_signal, name)
    assert codes == [0, 0]
    assert len(json.loads((get_fold_directory() / "validation" / "summary.json").read_text())["metric_per_case"]) == 1
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "uninterrupted"))
    assert run_ranks(subprocess_helpers.train_until_signal, name)[1] == resumed


def test_ddp_infinite_loss_on_one_rank_skips_step_on_all(run_ranks):
    _, (first, second) = run_ranks(subprocess_helpers.train_with_infinite_loss, 1)
    assert first == second
    assert first[0] == 1


def test_ddp_user_error_reaches_all_ranks(run_ranks):
    train("nnUNetTrainerFast_1steps")
    _, (first, second) = run_ranks(subprocess_helpers.get_error_message, "nnUNetTrainerFast_1steps")
    assert first == second
    assert first.startswith("UserError")
    assert "Add --c" in first


@pytest.mark.upstream(since="2.9")
@pytest.mark.parametrize("name", ["nnUNetTrainerTGUNet_3steps", "nnUNetTrainer_3steps"])
def test_torchrun_trains_on_two_nodes(name, cohort, processes):
    """Both processes have local rank 0, so only the global rank keeps them from writing the same files."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    options = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"]
    command = [run_training.__file__, "1", "3d_fullres", "0", "-tr", name]
    arguments = [(dict(os.environ), [*options, "--node-rank", str(node), *command]) for node in (0, 1)]
    nodes = [processes.Process(target=subprocess_helpers.run_torchrun_node, args=a) for a in arguments]
    assert run_processes(nodes) == [0, 0]
    directory = get_fold_directory()
    assert load_fold_checkpoint(directory)["current_epoch"] == 1
    assert [line.partition(",")[0] for line in (directory / "losses.csv").read_text().split()] == ["1", "2", "3"]
    assert len(json.loads((directory / "validation" / "summary.json").read_text())["metric_per_case"]) == 1
