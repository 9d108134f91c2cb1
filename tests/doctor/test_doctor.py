import pytest
import torch

from nnunet_ext.acceleration.ops.cpu import norm
from nnunet_ext.cli import main
from nnunet_ext.doctor import installation, run
from nnunet_ext.doctor.trainer_timing import time_trainer
from tests.trainers.cohort import make_cohort

pytestmark = pytest.mark.slow
ARGV = ["doctor", "-device", "cpu", "-tr", "nnUNetTrainerTGUNet_1000steps"]


@pytest.fixture
def in_process(nnunet_directories, monkeypatch):
    """Skip the new interpreters, each of which takes seconds to import torch."""
    monkeypatch.setattr(run, "_time_in_new_process", time_trainer)
    monkeypatch.setattr(installation, "_check_trainer_discovery", lambda: installation.Check("Trainers", "skipped"))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")


def test_doctor_runs_without_data_or_directories(monkeypatch, capsys, tmp_path):
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["doctor", "-device", "cpu", "-c", "2d", "--patch", "16", "16", "-tr", "nnUNetTrainer"]) == 0
    report = capsys.readouterr().out
    assert all(text in report for text in ("are found by nnU-Net", "Batches of 12, patches of 16 x 16", "No problem"))


@pytest.mark.usefixtures("in_process")
def test_doctor_times_loader_and_leaves_no_model(nnunet_directories, capsys, tmp_path):
    make_cohort(nnunet_directories)
    capsys.readouterr()
    assert main([*ARGV, "-d", "1"]) == 0
    report = capsys.readouterr().out
    assert all(text in report for text in ("nnU-Net's speed", "with the loader", "fold of 1,000 steps", "of 250,000"))
    assert str(tmp_path) not in report
    assert not list(nnunet_directories["nnUNet_results"].iterdir())


@pytest.mark.usefixtures("in_process")
def test_doctor_reports_subtly_wrong_norm(monkeypatch, capsys):
    normalize = norm.normalize_instances
    monkeypatch.setattr(norm, "normalize_instances", lambda x, weight, bias, eps: normalize(x, weight, bias, 0.1))
    assert main([*ARGV, "-c", "2d", "--patch", "16", "16"]) == 1
    assert "PROBLEM: nnUNetTrainerTGUNet_1000steps computes incorrectly" in capsys.readouterr().out


def test_check_installation_reports_missing_directory_and_foreign_nnunet(monkeypatch, tmp_path):
    (tmp_path / "nnUNetv2_train").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "absent"))
    failed = [check.topic for check in installation.check_installation(torch.device("cpu")) if not check.passed]
    assert failed[-2:] == ["nnUNet_results", "Trainers"]
