"""Real training, for a few steps on a tiny dataset."""

import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import SimpleITK as sitk

from nnunet_ext.benchmark.candidates import create_candidates
from nnunet_ext.benchmark.dataset import BenchmarkDataset
from nnunet_ext.benchmark.local_executor import LocalExecutor
from nnunet_ext.benchmark.resource_usage import read_costs
from nnunet_ext.benchmark.task_planner import BenchmarkOptions, BenchmarkPlan
from nnunet_ext.benchmark.training_task import TrainingTask
from nnunet_ext.cli import main
from nnunet_ext.inference.model.allowlist import UntrustedModelError
from nnunet_ext.utils.errors import UserError
from nnunet_ext.utils.files import read_json, write_json
from tests.benchmark.cohort import SHAPE, write_dataset
from tests.benchmark.fake_tasks import wait_until
from tests.evaluation.builders import read_results

BASELINE, TGU = "nnUNetTrainer_3steps", "nnUNetTrainerTGUNet_2steps"


@pytest.mark.upstream
@pytest.mark.usefixtures("single_process", "no_figures")
def test_benchmark_reuses_existing_fold_and_compares_it_with_new_one(raw, tmp_path, monkeypatch, capsys):
    from nnunet_ext.inference import model as models
    from nnunet_ext.inference.backends.network_builder import build_fold_ensemble

    write_dataset(raw, "Dataset002_Other", ("new 1", "new.2"), seed=1)
    assert main(["preprocess", "-d", "1", "-c", "3d_fullres", "-np", "1"]) == 0
    plans_path = BenchmarkDataset(1).preprocessed_directory / "nnUNetPlans.json"
    monkeypatch.setattr(BenchmarkDataset, "default_plans", read_json(plans_path))  # Saves a run of the planner.
    plans = read_json(plans_path)
    plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]["features_per_stage"] = [8, 16, 16]
    write_json(plans_path, plans)
    options = BenchmarkOptions([0], test=2, device="cpu", mirror=False, ensemble=True)
    plan = BenchmarkPlan(1, create_candidates([BASELINE, TGU], "3d_fullres"), tmp_path / "out", options)
    (baseline,), (tgu,) = plan.training_tasks.values()
    program = Path(sysconfig.get_path("scripts"), "nnUNetv2_train")
    arguments = f"1 3d_fullres 0 -tr {BASELINE} -device cpu --npz".split()
    with subprocess.Popen([program, *arguments]) as process, pytest.raises(UserError, match="is training"):
        wait_until(lambda: baseline.target.exists() or process.poll() is not None)
        baseline.run()
    assert process.returncode == 0

    (prediction,) = plan.prediction_tasks[BASELINE]
    with monkeypatch.context() as patch:
        patch.setattr(models, "load_model", Mock(side_effect=UserError("corrupt")))
        with pytest.raises(UserError, match="corrupt"):
            prediction.run()
        patch.setattr(models, "load_model", Mock(side_effect=UntrustedModelError("untrusted")))
        prediction.run()  # with nnU-Net's predictor
        assert [sitk.ReadImage(mask).GetSize()[::-1] for mask in prediction.find_masks().values()] == [SHAPE] * 2
    prediction.run()

    def run_only_training_in_workers(executor, tasks, run_in_workers=LocalExecutor.run):
        for task in tasks:
            yield from run_in_workers(executor, [task]) if isinstance(task, TrainingTask) else [task.run() or task]

    monkeypatch.setattr(LocalExecutor, "run", run_only_training_in_workers)
    command = f"benchmark -d 1 -c 3d_fullres -f 0 -tr {BASELINE} {TGU} -device cpu --test 2 --disable_tta --ensemble"
    capsys.readouterr()
    assert main([*command.split(), "-o", str(tmp_path / "out")]) == 0, tgu.log_path.read_text()
    assert f"{BASELINE}: fold 0 done, test done\n  {TGU}: fold 0 train, test\n" in capsys.readouterr().out
    assert read_results(tmp_path / "out")[0]["cases"] == 2

    summary, _ = read_results(tmp_path / "out" / "validation")
    assert any("Unequal training lengths" in note for note in summary["notes"])
    costs = {name: model["cost"] for name, model in summary["models"].items()}
    for name, task, steps in ((BASELINE, baseline, 3), (TGU, tgu, 2)):
        expected = read_json(task.target / "validation" / "summary.json")["foreground_mean"]["Dice"]
        assert summary["models"][name]["mean_dice"] == pytest.approx(expected)
        network = build_fold_ensemble(models.load_model(task.model_directory))
        assert costs[name]["parameters"] == sum(weight.numel() for weight in network.parameters())
        assert (costs[name]["steps"], costs[name]["device"]) == (steps, "cpu")
        assert min(costs[name]["training_seconds"], costs[name]["prediction_seconds_per_case"]) > 0
        assert max(read_costs([task.target])[1][0].training_loss) == steps
    assert costs["ensemble"]["parameters"] == costs[BASELINE]["parameters"] + costs[TGU]["parameters"]
    assert list(read_costs([tgu.target])[1][0].training_loss) == [1, 2]
    for fact in ("(6 cases of 6 patients), in fold 0 of 2", "8 x 16 x 16 voxels of 1 x 1 x 1 mm", "2 steps of SGD"):
        assert fact in summary["methods"]
    assert "Dice + cross-entropy" in summary["setup"]
    assert "default plans: features by stage 8/16/16 (default 32/64/128)." in summary["setup"]
    assert costs[BASELINE]["peak_memory_bytes"] is None
    assert costs[TGU]["peak_memory_bytes"] > 2**27
    assert read_json(tgu.target / "peak_memory.json")["peak_memory_bytes"] > 2**27

    def list_modification_times():
        return {path: path.stat().st_mtime_ns for path in plan.dataset.results_directory.rglob("*")}

    before = list_modification_times()
    assert main([*command.split(), "-o", str(tmp_path / "again")]) == 0
    assert list_modification_times() == before
    shutil.copyfile(*(raw / "Dataset002_Other" / "imagesTr" / f"{case}_0000.nii.gz" for case in ("new 1", "new.2")))
    assert list(prediction.find_masks()) == ["new 1"]

    plans["configurations"]["3d_fullres"]["batch_size"] += 1
    write_json(plans_path, plans)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    with pytest.raises(UserError, match="other plans"):  # nnU-Net would overwrite those of fold 0.
        replace(baseline, fold="1").run()

    masks = raw / "Dataset001_Toy" / "labelsTr"
    shutil.copyfile(masks / "toy_3.nii.gz", masks / "toy_1.nii.gz")
    assert main([*command.split(), "--dry-run", "-o", str(tmp_path / "again")]) == 1
    assert capsys.readouterr().out.count("masks (toy_1)") == 2
