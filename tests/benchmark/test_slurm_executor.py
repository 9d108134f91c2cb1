"""Against a real one-node Slurm, which one_node_slurm.sh starts for these tests alone."""

import os
import pickle
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nnunet_ext.benchmark.candidates import create_candidates
from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.slurm_executor import SlurmExecutor
from nnunet_ext.benchmark.task_planner import BenchmarkOptions, BenchmarkPlan
from nnunet_ext.cli import main
from nnunet_ext.utils.errors import UserError
from tests.benchmark.fake_tasks import RESUMABLE_SCRIPT, ScriptTask, has_logged, wait_until
from tests.evaluation.builders import read_results

ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue")


def run_command(command):
    return subprocess.run(command.split(), capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if not all(shutil.which(name, path="/usr/sbin:/usr/bin") for name in ("slurmctld", "slurmd", "munged", *CLIENTS)):
        pytest.skip("needs Slurm; .ci/system-packages installs it")
    if os.geteuid() or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs root and namespaces, to keep the test's Slurm off the network")
    # Not under tmp_path: a socket's path must be short.
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH"))]:
            patch.delenv(name)
        daemons = subprocess.Popen([*ISOLATED, "sh", Path(__file__).with_name("one_node_slurm.sh"), directory])
        try:
            for client in CLIENTS:  # enters the cluster's network, unless it is in a job and so there already
                enter = f'[ -n "$SLURM_JOB_ID" ] || enter="nsenter --net --target {daemons.pid}"'
                Path(directory, client).write_text(f'#!/bin/sh\n{enter}\nexec $enter /usr/bin/{client} "$@"\n')
                Path(directory, client).chmod(0o755)
            patch.setenv("PATH", directory, prepend=os.pathsep)
            patch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
            patch.setattr(SlurmExecutor, "poll_interval_seconds", 0.3)
            wait_until(lambda: Path(directory, "slurmctld.pid").exists() or daemons.poll() is not None, 30)
            assert daemons.poll() is None, "Slurm did not start"
            wait_until(lambda: run_command("sinfo --noheader --format=%T --partition=normal") == "idle", 30)
            yield
        finally:
            daemons.kill()
            daemons.wait()


def create_training_task(trainer, output):
    (task,) = BenchmarkPlan(1, create_candidates([trainer], "2d"), output, BenchmarkOptions([0])).training_tasks[
        trainer
    ]
    return task


@pytest.mark.usefixtures("raw", "single_process", "no_figures")
def test_slurm_executor_resumes_training_after_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(BenchmarkDataset, "default_plans", None)  # Saves a run of the planner.
    trainer, output = "nnUNetTrainerFast_60steps", tmp_path / "my results"
    task = create_training_task(trainer, output)

    def send_time_limit_signal():
        wait_until(lambda: has_logged(task, "Epoch 0"), 600)
        run_command(f"scancel --signal=USR2 {run_command('squeue --noheader --format=%i')}")

    threading.Thread(target=send_time_limit_signal, daemon=True).start()
    command = f"benchmark -d 1 -c 2d -f 0 -tr {trainer} -device cpu --slurm --partition normal --cpus 1 --time 60"
    assert main([*command.split(), "--sbatch", "no-kill", "-o", str(output)]) == 0
    stopped_at = task.log_path.read_text().partition("Stopped by SIGTERM after step ")[2].partition(".")[0]
    assert has_logged(task, f"from step {stopped_at} of 60")
    assert "Restarts=1" in run_command("scontrol show job")
    assert read_results(output)[0]["models"][trainer]["cost"]["steps"] == 60


def test_slurm_executor_requeues_preempted_job_once(tmp_path):
    task, broken = ScriptTask("long", tmp_path, RESUMABLE_SCRIPT), ScriptTask("broken", tmp_path, "sys.exit('invalid')")
    slurm = SlurmExecutor(gpus=0, cpus=1, setup=["export FROM_SETUP=', set up'"])
    with ThreadPoolExecutor() as calls:
        first = calls.submit(list, slurm.run([task, broken]))
        wait_until(lambda: has_logged(task, "started"))
        second = calls.submit(list, slurm.run([task]))
        run_command(f"sbatch --partition=urgent --output={os.devnull} --wrap=true")
        assert (set(first.result()), second.result()) == ({task, broken}, [task])
    assert task.target.read_text() == "1, set up"
    assert task.log_path.read_text().count("Queued as") == 1
    assert broken.read_error() == "invalid"


def test_slurm_executor_reports_rejected_job(tmp_path):
    with pytest.raises(UserError, match="invalid partition"):
        list(SlurmExecutor("nowhere", gpus=0, cpus=1).run([ScriptTask("a", tmp_path, "")]))


def test_slurm_job_fails_without_requested_gpu(raw, tmp_path, monkeypatch):
    task = create_training_task("nnUNetTrainer", tmp_path / "out")
    with pytest.raises(UserError, match="Slurm rejected"):  # This cluster has no GPU, so the test runs the task.
        list(SlurmExecutor(cpus=1).run([task]))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match="finds no usable GPU"):
        pickle.loads(next(task.log_directory.glob(".*.task")).read_bytes()).run()
