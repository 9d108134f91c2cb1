import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from nnunet_ext.benchmark.local_executor import LocalExecutor, partition_gpus
from tests.benchmark.fake_tasks import RESUMABLE_SCRIPT, ScriptTask, TwoRankTask, has_logged, wait_until

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
# Locks its GPU briefly, and fails if another task has locked it.
EXCLUSIVE_GPU_SCRIPT = """
gpu = target.with_name(os.environ["CUDA_VISIBLE_DEVICES"])
gpu.mkdir(); time.sleep(0.3); gpu.rmdir(); target.write_text(gpu.name)
"""


def test_partition_gpus_respects_visible_devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (partition_gpus(2, 1), partition_gpus(5, 2)) == (["0", "1"], ["0,1", "2,3"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-8f")
    assert partition_gpus(2, 1) == ["3", "GPU-8f"]


def test_local_executor_distributes_tasks_and_isolates_failures(tmp_path):
    broken = ScriptTask("broken", tmp_path, "raise ValueError('invalid')")
    tasks = [ScriptTask(f"task {n}", tmp_path, EXCLUSIVE_GPU_SCRIPT) for n in range(4)]
    assert len(list(LocalExecutor(["4", "7"]).run([broken, *tasks]))) == 5
    assert {task.target.read_text() for task in tasks} == {"4", "7"}
    assert broken.read_error() == "ValueError: invalid"


@posix_only
def test_local_executor_logs_kill_signal(tmp_path):
    (task,) = LocalExecutor().run([ScriptTask("killed", tmp_path, "os.kill(os.getpid(), 9)")])
    assert "signal 9" in task.read_error()


@posix_only
def test_local_executor_waits_for_checkpoint_on_sigterm(tmp_path):
    task = ScriptTask("long", tmp_path, RESUMABLE_SCRIPT)

    def send_sigterm():
        wait_until(lambda: has_logged(task, "started"))
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=send_sigterm, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        list(LocalExecutor().run([task]))
    assert task.target.with_suffix(".checkpoint").exists()


@posix_only
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, getattr(signal, "SIGKILL", None)])
def test_worker_stops_ranks_when_benchmark_exits(tmp_path, signal_number):
    task = TwoRankTask("two", tmp_path)
    program = f"""from pathlib import Path
from nnunet_ext.benchmark.local_executor import LocalExecutor
from tests.benchmark.fake_tasks import TwoRankTask
list(LocalExecutor().run([TwoRankTask("two", Path({str(tmp_path)!r}))]))"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2]) as benchmark:
        wait_until(lambda: has_logged(task, "rank 0") and has_logged(task, "rank 1"))
        benchmark.send_signal(signal_number)
    if signal_number != signal.SIGTERM:  # A terminated benchmark has waited for them.
        wait_until(lambda: len(list(tmp_path.glob("saved.*"))) == 2, 30)
    assert len(list(tmp_path.glob("saved.*"))) == 2
